//! What a launch costs on aarch64 with Linux 5.10, as most Ascend hosts are, in instructions.
//!
//! QEMU's speed says nothing about a real processor. But it can make its clock count instructions, those of the Linux
//! kernel included. tests/bench/count_instructions.sh runs in the VM.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::context::Bench;
use super::job::{REAL_SHAPED, Step};
use super::results::{COUNT, Target};
use crate::arch::Arch;
use crate::shell::{Run, command};
use crate::vm::{MACHINES, image};
use crate::{debian, paths};

const FLOOR: &str = "libmspti_floor.so";
const INSTRUCTIONS_PER_MILLISECOND: f64 = 1e6;

/// The instructions for each launch in one phase.
struct PhaseCost {
    /// Those of all the job's threads, with the agent's and libmspti's.
    job: f64,
    tracer: f64,
}

fn directory() -> PathBuf {
    paths::target().join("vm/instructions")
}

/// Builds the VM's initramfs.
pub fn prepare() -> Result<()> {
    let root = directory().join("root");
    image::fill_root(Arch::Aarch64, &root)?;
    command("make", "--silent --directory tests/bench")
        .arg(format!("CC={}", Arch::Aarch64.tool("gcc")))
        .arg(format!("OUT={}", root.join("lib").display()))
        .arg(root.join("lib").join(FLOOR))
        .run()?;
    let script = fs::read_to_string(paths::repository().join("tests/bench/count_instructions.sh"))?;
    fs::write(
        root.join("run-tests.sh"),
        format!("KERNELS={}\n{script}", REAL_SHAPED.kernels),
    )?;
    image::pack(&root)?;
    Ok(())
}

pub fn for_each_launch(bench: &mut Bench) -> Result<()> {
    let machine = &MACHINES[0];
    let kernel = debian::kernel(machine.arch, machine.release)?;
    let console = machine.boot_counting_instructions(
        debian::qemu(machine.arch)?,
        &kernel,
        &directory().join("initramfs"),
    )?;
    let cost_in = |phase| phase_cost(&console, phase).with_context(|| format!("in the phase {phase}"));

    let results = &mut bench.results;
    results.section(&format!(
        "Instructions for each launch of the real-shaped job, on {}",
        machine.name
    ));
    let untraced = cost_in("untraced")?.job;
    results.add("the job, untraced", [untraced], COUNT, Target::None);
    results.add(
        "added to the job by the floor",
        [cost_in("floor")?.job - untraced],
        COUNT,
        Target::None,
    );
    for (phase, level) in [("level-0", 0), ("level-1", 1)] {
        let cost = cost_in(phase)?;
        results.add(
            &format!("added to the job at level {level}"),
            [cost.job - untraced],
            COUNT,
            Target::None,
        );
        results.add(
            &format!("npu-trace's own at level {level}"),
            [cost.tracer],
            COUNT,
            Target::None,
        );
    }
    Ok(())
}

fn phase_cost(console: &str, phase: &str) -> Result<PhaseCost> {
    let (_, rest) = console
        .split_once(&format!("begin {phase} "))
        .context("it did not begin")?;
    let (lines, rest) = rest
        .split_once(&format!("end {phase} "))
        .context("it did not end")?;
    let first_number =
        |text: &str| -> Result<f64> { Ok(text.lines().next().unwrap_or_default().trim().parse()?) };
    let tracer_instructions = first_number(rest)? - first_number(lines)?;

    let steps: Vec<Step> = lines
        .lines()
        .filter_map(|line| Step::parse(line.trim_end()))
        .collect();
    ensure!(steps.len() > 2, "the job made too few steps");
    let job_milliseconds = steps[steps.len() - 1].cost.process_cpu - steps[0].cost.process_cpu;
    let launches = |step_count: usize| step_count as f64 * f64::from(REAL_SHAPED.kernels);
    Ok(PhaseCost {
        job: job_milliseconds * INSTRUCTIONS_PER_MILLISECOND / launches(steps.len() - 1),
        tracer: tracer_instructions / launches(steps.len()),
    })
}
