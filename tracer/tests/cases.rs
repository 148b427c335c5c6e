//! Checks `report --json` on the made-up captures of `tests/cases`, whose right answers are known by construction.
//!
//! It needs `python3`, 3.10 or later. `NPU_TRACE_BIN` names another binary to test.

use std::env;
use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use tempfile::TempDir;

const COST_TOLERANCE: f64 = 0.15;
const REPLAY_TOLERANCE: f64 = 0.02;
/// The findings that blame a rank, a stage or a link.
const BLAMING_KINDS: [&str; 5] = [
    "slow_rank",
    "uneven_stages",
    "moving_straggler",
    "slow_collective",
    "slow_link",
];

/// The right answer, as the script prints it.
#[derive(Deserialize)]
struct Truth {
    text: String,
    verdict: String,
    finding: Option<String>,
    ranks: Vec<u32>,
    cause: Option<String>,
    cost_us: f64,
}

/// The parts of `report --json` that are checked.
#[derive(Debug, Deserialize)]
struct Report {
    verdict: Verdict,
    findings: Vec<Finding>,
    replay: Option<Replay>,
}

#[derive(Debug, Deserialize)]
struct Verdict {
    kind: String,
}

#[derive(Debug, Deserialize)]
struct Finding {
    kind: String,
    ranks: Vec<u32>,
    cause: Option<String>,
    cost_us: Option<f64>,
    text: String,
}

#[derive(Debug, Deserialize)]
struct Replay {
    step_us: f64,
    replayed_us: f64,
}

/// Runs a command that must succeed, and returns what it prints.
fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?} did not start: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    // A report on a capture that is cut off has status 3.
    assert!(
        matches!(output.status.code(), Some(0 | 3)),
        "{command:?}: {}\n{stderr}",
        output.status
    );
    String::from_utf8(output.stdout).unwrap()
}

fn script() -> Command {
    let mut command = Command::new("python3");
    command
        .args(["-B", "-m", "cases"])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests"));
    command
}

fn report_on(folder: &Path) -> Report {
    let binary = env::var_os("NPU_TRACE_BIN").filter(|path| !path.is_empty());
    let binary = binary.unwrap_or(env!("CARGO_BIN_EXE_npu-trace").into());
    serde_json::from_str(&output_of(
        Command::new(binary).args(["report", "--json"]).arg(folder),
    ))
    .unwrap()
}

fn is_within(actual: f64, expected: f64, tolerance: f64) -> bool {
    (actual - expected).abs() <= tolerance * expected
}

/// Writes a case, checks the report on it against its truth, and returns that report.
fn check(case: &str) -> Report {
    let folder = TempDir::new().unwrap();
    let truth: Truth = serde_json::from_str(&output_of(script().arg(case).arg(folder.path()))).unwrap();
    let report = report_on(folder.path());
    let context = format!("{}, at a cost of {} us: {report:#?}", truth.text, truth.cost_us);

    assert_eq!(report.verdict.kind, truth.verdict, "{context}");
    if let Some(kind) = &truth.finding {
        let first = report.findings.first().expect(&context);
        assert_eq!(&first.kind, kind, "{context}");
        assert_eq!(first.ranks, truth.ranks, "{context}");
        assert!(truth.cause.is_none() || first.cause == truth.cause, "{context}");
        let has_right_cost = |cost| is_within(cost, truth.cost_us, COST_TOLERANCE);
        assert!(first.cost_us.is_some_and(has_right_cost), "{context}");
    }
    if truth.verdict == "nobody" {
        let is_false_alarm =
            |finding: &Finding| finding.kind == "host_bound" || BLAMING_KINDS.contains(&&*finding.kind);
        assert!(!report.findings.iter().any(is_false_alarm), "{context}");
    }
    let is_faithful = |replay: &Replay| is_within(replay.replayed_us, replay.step_us, REPLAY_TOLERANCE);
    assert!(report.replay.as_ref().is_some_and(is_faithful), "{context}");
    report
}

/// Makes a test of each case, and one that no case is left out.
macro_rules! cases {
    ($($case:ident),* ; with tests of their own: $($other:ident),*) => {
        $(
            #[test]
            fn $case() {
                check(&stringify!($case).replace('_', "-"));
            }
        )*

        #[test]
        fn every_case_is_checked() {
            let checked = [$(stringify!($case),)* $(stringify!($other),)*];
            for case in output_of(&mut script()).lines() {
                assert!(checked.contains(&&*case.replace('-', "_")), "{case} has no test");
            }
        }
    };
}

cases!(
    healthy_data_parallel, healthy_pipeline, fused_matmul_collective, heavy_last_stage, uneven_sequences, roaming_gc,
    tp_then_dp, tp_then_dp_custom_kernel, launched_early, all_to_all, one_slow_collective, graph_replay,
    graph_replay_stall, two_captures, trailing_comma, no_closing_bracket, late_trace_events;
    with tests of their own: start_up
);

/// Start-up is in no typical step, so its finding gives the time in its text, and not as a cost.
#[test]
fn start_up() {
    let report = check("start-up");
    let first = report.findings.first().expect("there is a finding");
    assert_eq!(first.kind, "start_up", "{report:#?}");
    assert_eq!(first.ranks, [0, 1, 2, 3]);
    let (before_unit, _) = first.text.split_once(" ms").expect(&first.text);
    let milliseconds = before_unit.rsplit(' ').next().and_then(|word| word.parse().ok());
    assert!(
        milliseconds.is_some_and(|time| is_within(time, 400.0, COST_TOLERANCE)),
        "{}",
        first.text
    );
}
