//! The checks of one trainer. They read `/proc` and the trainer's files, and never touch the process.

use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, StepRule};

use super::check::Check;
use crate::capture::{CaptureOptions, CapturePlan, OLD_MSPTI_COST, TracedProcess, advice_naming_trainers};
use crate::plan::Plan;
use crate::sources::agent::check_can_load_agent;
use crate::sources::system::device::read_chip;
use crate::sources::vendor_profiler_is_running;

const STEP_MARKER_CHECK: &str = "step marker";
/// The notices of a plan that mean that steps may not be found.
const STEP_NOTICES: [NoticeKind; 3] = [
    NoticeKind::NoSteps,
    NoticeKind::NoRangeEnds,
    NoticeKind::NoBackward,
];

pub(super) fn checks(trainer: &TracedProcess, options: &CaptureOptions) -> Vec<Check> {
    let mut checks = vec![
        identity(trainer),
        cann(trainer),
        mspti(trainer, options),
        agent(trainer),
    ];
    checks.extend(chip(trainer));
    match CapturePlan::new(trainer, options) {
        Ok(plan) => {
            checks.push(step_marker(&plan.probes, &plan.step_rule, &plan.notices));
            for names in plan.probes.catalogued_libraries() {
                checks.push(library(&plan.probes, names));
            }
        }
        Err(error) => checks.push(Check::failed(STEP_MARKER_CHECK, Diagnostic::of(&error))),
    }
    checks
}

/// Names the process and the versions of its frameworks. CANN has a check of its own.
fn identity(trainer: &TracedProcess) -> Check {
    let mut text = trainer.rank.title();
    for (name, version) in &trainer.rank.versions {
        if name != "CANN" {
            text += &format!(", {name} {version}");
        }
    }
    Check::ok("job", text)
}

fn cann(trainer: &TracedProcess) -> Check {
    const NAME: &str = "CANN";
    let Some(install) = &trainer.install else {
        let advice =
            advice_naming_trainers().unwrap_or_else(|| "Only its steps and ranges can be traced.".into());
        return Check::failed(NAME, "not loaded in this process").with_advice(advice);
    };
    let version = install.version.as_deref().unwrap_or("unknown version");
    Check::ok(NAME, format!("{version} in {}", install.directory().display()))
}

fn mspti(trainer: &TracedProcess, options: &CaptureOptions) -> Check {
    const NAME: &str = "MSPTI";
    if trainer.install.is_none() {
        return Check::skipped(NAME, "no CANN");
    }
    let mspti = match trainer.usable_mspti(true) {
        Ok(mspti) => mspti,
        Err(notice) => return Check::failed(NAME, cause_of(&notice)),
    };
    if vendor_profiler_is_running(&trainer.process) {
        Check::failed(NAME, "the job's own profiler is recording").with_advice("Attach when it has finished.")
    } else if !trainer.needs_consent() {
        let state = if mspti.is_loaded { " (loaded)" } else { "" };
        Check::ok(NAME, format!("{}{state}", mspti.library.display()))
    } else if options.allow_old_mspti {
        Check::warning(NAME, OLD_MSPTI_COST)
    } else {
        Check::warning(NAME, OLD_MSPTI_COST).with_advice("Accept that with --allow-old-mspti.")
    }
}

/// There is a check only if the driver names a chip for which MSPTI has no records.
fn chip(trainer: &TracedProcess) -> Option<Check> {
    trainer.install.as_ref()?;
    let name = read_chip(&trainer.rank)
        .ok()?
        .name
        .filter(|name| lacks_device_records(name))?;
    let check = Check::warning("chip", format!("MSPTI gives no kernels or collectives on {name}"));
    Some(check.with_advice("A trace will have the host's side only. msprof records this chip's kernels."))
}

/// These are the first 910 and the inference chips other than the 310B. The 910B family has a digit after the B.
fn lacks_device_records(chip_name: &str) -> bool {
    let model = chip_name.trim_start_matches("Ascend");
    matches!(model, "310" | "910" | "910B")
        || ["310P", "910A", "910Pr"]
            .iter()
            .any(|start| model.starts_with(start))
}

/// A notice's diagnostic, without the words on what a capture would lack.
fn cause_of(notice: &Notice) -> Diagnostic {
    Diagnostic {
        text: notice
            .diagnostic
            .text
            .trim_start_matches("no device data: ")
            .into(),
        advice: notice.diagnostic.advice.clone(),
    }
}

fn agent(trainer: &TracedProcess) -> Check {
    const NAME: &str = "agent";
    let status = trainer.process.status().ok();
    let nonzero_field = |name| status.as_ref()?.number(name).filter(|value| *value != 0);
    if let Err(error) = check_can_load_agent(&trainer.process, &trainer.maps) {
        Check::failed(NAME, Diagnostic::of(&error))
    } else if let Some(debugger) = nonzero_field("TracerPid") {
        Check::failed(
            NAME,
            format!("process {debugger}, a debugger or tracer, holds the job"),
        )
        .with_advice("Detach it first.")
    } else if nonzero_field("Seccomp").is_some() {
        Check::warning(NAME, "the job has a seccomp filter")
            .with_advice("It is read at the attach, and the agent is not loaded if it could kill.")
    } else {
        Check::ok(NAME, "can be loaded")
    }
}

fn step_marker(plan: &Plan, rule: &StepRule, notices: &[Notice]) -> Check {
    if let Some(notice) = notices.iter().find(|notice| STEP_NOTICES.contains(&notice.kind)) {
        return Check::warning(STEP_MARKER_CHECK, cause_of(notice));
    }
    if !plan.finds_steps() {
        return Check::warning(STEP_MARKER_CHECK, "none found");
    }
    let text = match rule {
        StepRule::Optimizer => "torch's Optimizer.step and backward pass".into(),
        StepRule::Range(name) => format!("ranges are visible; looking for {name}"),
        StepRule::Engine(_) => "the loop of an inference engine".into(),
        StepRule::Function => "the function can be probed".into(),
    };
    Check::ok(STEP_MARKER_CHECK, text)
}

/// `names` are the names that one library has in different releases. The check is called by the first.
fn library(plan: &Plan, names: &[String]) -> Check {
    let name = &names[0];
    let is_this_library = |file_index: usize| names.iter().any(|name| plan.files[file_index].is_named(name));
    if !(0..plan.files.len()).any(is_this_library) {
        return Check::skipped(name, "not loaded");
    }
    match plan
        .probes
        .iter()
        .filter(|probe| is_this_library(probe.file))
        .count()
    {
        0 => Check::warning(
            name,
            "none of its functions can be probed, so its calls will be missing",
        )
        .with_advice("-vv lists them."),
        1 => Check::ok(name, "1 function can be probed"),
        count => Check::ok(name, format!("{count} functions can be probed")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_older_chips_lack_device_records() {
        let names = [
            "Ascend310P3",
            "Ascend910ProB",
            "Ascend910B",
            "Ascend910B3",
            "Ascend910_9391",
            "Ascend310B1",
        ];
        assert_eq!(
            names.map(lacks_device_records),
            [true, true, true, false, false, false]
        );
    }
}
