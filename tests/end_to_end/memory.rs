//! `attach --profile-memory` names the lines whose allocations stay from step to step.

use std::fs;

use harness::{Job, Stream, Tracer, require, settings};
use serde_json::Value;

/// The number of the first line in a function of the job.
fn first_line_of(function: &str) -> usize {
    let source = fs::read_to_string(settings::repository().join("tests/stand-in/memory_job.py")).unwrap();
    let is_definition = |line: &str| line.contains(&format!("def {function}("));
    source.lines().position(is_definition).unwrap() + 2
}

/// Each line that is named, as its function, its number and its KiB a step.
fn kept_lines(report: &Value) -> Vec<(&str, usize, u64)> {
    let kept = report["ranks"][0]["memory"]["kept"].as_array().unwrap();
    kept.iter()
        .map(|line| {
            let number = line["line"].as_u64().unwrap() as usize;
            let kibibytes = line["bytes_per_step"].as_u64().unwrap() >> 10;
            (line["function"].as_str().unwrap(), number, kibibytes)
        })
        .collect()
}

/// Ends the job, and returns whether the allocator's history was still on.
fn finish_with_history(job: Job) -> bool {
    job.wait_for_steps(5);
    job.process().signal(libc::SIGUSR1);
    let is_on = job.process().wait_for(Stream::Stdout, "its last line", |lines| {
        Some(lines.last()?.strip_prefix("history ")? == "True")
    });
    job.wait();
    is_on
}

#[test]
fn the_lines_that_leak_are_named_everywhere_and_those_that_replace_tensors_are_not() {
    require!(Root, Torch);
    let job = Job::memory("--leak-kib 1024 --grow-kib 4").start();
    // In the second capture, some blocks still have the stacks of the first.
    let outcomes = [(); 2].map(|()| {
        Tracer::attach(&job, "--iterations 5 --profile-memory")
            .run()
            .expect_status(0)
    });
    assert!(!finish_with_history(job));

    let leak = first_line_of("leak");
    let name = format!("leak (stand-in/memory_job.py:{leak})");
    for outcome in outcomes {
        let report = |arguments: &str| Tracer::new(arguments).arg(outcome.file()).run().expect_status(0);
        let json = report("report --json").json();
        assert_eq!(
            kept_lines(&json),
            [("leak", leak, 1024), ("grow", first_line_of("grow"), 4)]
        );
        let findings = json["findings"].as_array().unwrap();
        assert!(findings.iter().any(|finding| finding["kind"] == "memory_growth"));
        for text in [&outcome.stdout, &report("report").stdout] {
            assert!(text.contains(&format!("1.0 MiB a step  {name}")), "{text}");
        }
        let page =
            fs::read_to_string(report("report --html page.html").directory().join("page.html")).unwrap();
        assert!(page.contains(&format!("<td>{name}</td><td>1.0 MiB</td>")));
    }
}

#[test]
#[ignore = "slow tier"]
fn a_healthy_job_has_no_such_line_and_keeps_a_history_of_its_own() {
    require!(Root, Torch);
    // The job starts its history before the capture, or during it.
    for (step, iterations) in [(0, 3), (150, 200)] {
        let job = Job::memory(&format!("--own-history {step}")).start();
        let summary = Tracer::attach(
            &job,
            &format!("--iterations {iterations} --profile-memory --json"),
        )
        .run()
        .expect_status(0)
        .json();
        assert!(finish_with_history(job));

        assert_eq!(kept_lines(&summary), []);
    }
}
