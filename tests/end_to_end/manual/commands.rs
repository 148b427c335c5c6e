//! Runs the examples that have no sample of output, in their order, and checks their exit statuses.
//!
//! An example for other hosts finds none here, so these tests show only that its options are accepted.

use harness::{Job, Process, require};

use super::pages::{Example, examples};
use super::terminal::{Terminal, wait_until_working};
use crate::support::light_trainer;

/// Makes the captures that the examples read.
const MAKE_CAPTURES: &str = "npu-trace attach --all --start-step 10 --iterations 2 -o job.pftrace
    cp job.pftrace yesterday.pftrace
    cp job.pftrace today.pftrace
    npu-trace convert job.pftrace --ranks 0-3 -o node1.pftrace
    npu-trace convert job.pftrace --ranks 4-7 -o node2.pftrace
    npu-trace convert job.pftrace --to text -o profiling/
    cp -r $(ls -d profiling/*_ascend_pt | head -1) rank0_ascend_pt
    mkdir -p monitor_output/Dec03_21-34-40-rank0-0
    printf 'vpp_stage,name,step,norm\\n0,a,1,2\\n' >monitor_output/Dec03_21-34-40-rank0-0/grad_reduced_1-1.csv
    mkdir perfetto-ui; touch perfetto-ui/index.html
    gzip -c rank0_ascend_pt/*/trace_view.json >gpu.pt.trace.json.gz";

fn needs_torch(example: &Example) -> bool {
    example.page == "inside" || example.subcommand() == "tensors"
}

fn examples_without_sample(is_wanted: impl Fn(&Example) -> bool) -> Vec<Example> {
    let mut examples = examples();
    examples.retain(|example| example.sample.is_none() && is_wanted(example));
    examples
}

/// A command that does not end by itself keeps running for as long as the next examples control it.
fn run_in_order(terminal: &Terminal, job: &Job, examples: &[Example]) {
    let mut running: Option<Process> = None;
    for example in examples {
        let controls_monitor = example.contains_any(&["--status", "--update", "--stop"]);
        if !controls_monitor && let Some(process) = running.take() {
            interrupt(&process);
        }

        let process = terminal.start(example, job);
        if example.contains_any(&[
            "monitor --pid",
            "monitor --all",
            "--until-alert",
            "npu-trace open",
        ]) {
            wait_until_working(&process);
            running = Some(process);
            continue;
        }

        let is_remote = example.contains_any(&["--hosts", "--slurm-job", "--kube"]);
        let allowed: &[i32] = if is_remote { &[1] } else { &[0, 3] };
        let status = process.wait().code().unwrap();
        assert!(
            allowed.contains(&status),
            "{}: `{}` exited with {status}",
            example.page,
            example.command
        );
        if example.command.ends_with("--stop") {
            assert!(running.take().unwrap().wait().success());
        }
    }
    if let Some(process) = running {
        interrupt(&process);
    }
}

fn interrupt(process: &Process) {
    process.signal_child(libc::SIGINT);
    assert!(matches!(process.wait().code(), Some(0 | 3)));
}

#[test]
fn the_commands_for_any_job_work() {
    require!(Root, Cluster);
    let terminal = Terminal::open();
    let job = light_trainer("--ranks 8").inside(&terminal.host).start();
    terminal.install_launchers(&job);
    terminal.prepare_files(MAKE_CAPTURES);
    terminal.prepare_logs();

    let examples = examples_without_sample(|example| !needs_torch(example));
    assert!(examples.len() > 40, "only {} examples were found", examples.len());
    run_in_order(&terminal, &job, &examples);
    job.stop();
}

#[test]
fn the_commands_for_torch_work() {
    require!(Root, Torch);
    let terminal = Terminal::open();
    let job = Job::torch("--step-ms 15").inside(&terminal.host).start();
    let config = r#"{"wg_distribution": true, "collect_times": 2}"#;
    terminal.host.write("/run/files/monitor_config.json", config);

    let examples = examples_without_sample(needs_torch);
    assert!(examples.len() > 8, "only {} examples were found", examples.len());
    run_in_order(&terminal, &job, &examples);
    job.stop();
}
