//! The findings and the critical path as tracks of a trace.

use harness::{Slice, Trace};

use super::*;

fn on_track<'a>(trace: &'a Trace, track: &str) -> Vec<&'a Slice> {
    trace
        .overlay
        .iter()
        .filter(|slice| slice.track == track)
        .collect()
}

fn report_on(trace: PathBuf) -> Value {
    Tracer::new("report --json")
        .arg(trace)
        .run()
        .expect_status(0)
        .json()
}

#[test]
fn each_finding_is_drawn_over_a_step_of_its_rank_and_changes_no_report() {
    let outcome = converted("");
    let report = report_on(released_trace());
    assert_eq!(report_on(outcome.file()), report);

    let trace = outcome.trace();
    let mut drawn = on_track(&trace, "Other: Findings");
    drawn.sort_by_key(|slice| slice.number("finding"));
    let findings = report["findings"].as_array().unwrap();
    assert_eq!(drawn.len(), findings.len());
    for ((slice, finding), number) in drawn.iter().zip(findings).zip(1..) {
        assert_eq!(
            slice.name,
            format!("{number}. {}", finding["text"].as_str().unwrap())
        );
        for key in ["kind", "rank", "evidence", "advice"] {
            assert_eq!(slice.args[key], finding[key]);
        }
        let of_rank = trace.of_rank(finding["rank"].as_u64().unwrap() as u32);
        assert!(of_rank.whole_steps().iter().any(|step| step.start == slice.start));
    }
}

#[test]
fn the_critical_path_covers_the_steps_and_is_mostly_on_the_slow_rank() {
    let trace = converted("").trace();
    let path = on_track(&trace, "Other: Critical path");
    let time_in = |suffix: &str| -> i64 {
        let named = path.iter().filter(|slice| slice.name.ends_with(suffix));
        named.map(|slice| slice.duration()).sum()
    };
    let steps: i64 = trace
        .of_rank(2)
        .whole_steps()
        .iter()
        .map(|step| step.duration())
        .sum();

    assert!(path.is_sorted_by(|earlier, later| earlier.end <= later.start));
    assert!(
        (time_in("") - steps).abs() < steps / 20,
        "{} of {steps}",
        time_in("")
    );
    assert!(time_in("rank 2: own work") > time_in("own work") / 2);
}

#[test]
fn convert_draws_them_anew_for_its_selection() {
    let whole = converted("");
    let cut = |selection: &str| {
        let convert = Tracer::new(&format!("convert -o part.pftrace {selection}"));
        convert.arg(whole.file()).run().expect_status(0).trace()
    };
    let has_slow_rank = |trace: &Trace| {
        trace
            .overlay
            .iter()
            .any(|slice| slice.args.get("kind") == Some(&"slow_rank".into()))
    };

    assert_eq!(cut("").overlay.len(), whole.trace().overlay.len());
    assert!(has_slow_rank(&cut("--ranks 1-3")));
    let alone = cut("--ranks 2 --steps 2");
    assert!(!has_slow_rank(&alone));
    assert!(on_track(&alone, "Other: Critical path").is_empty());
}
