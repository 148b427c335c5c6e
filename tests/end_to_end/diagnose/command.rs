//! On one host, and on files.

use std::fs;

use harness::{Job, Tracer, require, wait_until};

use super::*;
use crate::support::light_trainer;

const SECRET: &str = "s3cr3t-of-the-job";

fn assert_has_no_secret(outcome: &Outcome, folder: &str) {
    assert!(!outcome.stdout.contains(SECRET), "{}", outcome.stdout);
    for name in ["report.html", "diagnosis.json"] {
        let text = fs::read_to_string(outcome.directory().join(folder).join(name)).unwrap();
        assert!(!text.contains(SECRET), "{name}");
    }
}

#[test]
fn a_slow_device_is_named_and_the_folder_has_its_trace_and_no_secret() {
    require!(Root);
    let job = Job::trainer(
        "--ranks 4 --step-ms 100 --kernels 40 --slow-rank 2 --slow-cause device --slow-percent 100",
    )
    .env("HF_TOKEN", SECRET)
    .args(&["--truth", SECRET])
    .start();

    let outcome = Tracer::on(job.pid(), "diagnose", "--json -o out")
        .run()
        .expect_status(0);

    assert_eq!(answer(&outcome), "slow [2] device");
    assert_eq!(outcome.json()["next"], "npu-trace open out/trace.pftrace");
    assert_eq!(traced_ranks(&trace_of(&outcome)), [0, 1, 2, 3]);
    assert_has_no_secret(&outcome, "out");
    let trace = outcome.directory().join("out/trace.pftrace");
    let exported = Tracer::new("convert --to chrome -o all.json").arg(&trace).run();
    assert!(
        !fs::read_to_string(exported.directory().join("all.json"))
            .unwrap()
            .contains(SECRET)
    );

    let again = Tracer::new("diagnose --fail-on-finding")
        .arg(&trace)
        .run()
        .expect_status(4);
    let screen: Vec<&str> = again.stdout.lines().collect();
    assert!(
        screen.len() <= 24 && screen.contains(&"state   SLOW"),
        "{}",
        again.stdout
    );
    assert!(
        again.stdout.contains("culprit rank 2 · npu:2"),
        "{}",
        again.stdout
    );
    assert!(
        screen
            .last()
            .unwrap()
            .starts_with("next    npu-trace open npu-trace-diagnosis-")
    );
}

#[test]
#[ignore = "slow tier"]
fn a_hung_job_is_only_looked_at() {
    require!(Root);
    let job = light_trainer("--ranks 3 --hang-rank 1 --hang-how lock --hang-at-step 2").start();
    wait_until("the job is hung", || {
        let result = Tracer::new(&format!("hang --json --pid {}", job.pid()))
            .run()
            .json();
        (result["verdict"] == "hung").then_some(())
    });

    let outcome = Tracer::on(job.pid(), "diagnose", "--json").run();

    assert_eq!(answer(&outcome), "hung [1] held_up");
    assert!(
        outcome.json()["next"]
            .as_str()
            .unwrap()
            .ends_with("--ranks 1 --threads")
    );
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.pid_of_rank(0))).unwrap();
    assert!(!maps.contains("mspti"));
}

#[test]
fn a_console_shows_a_death_or_a_nan_and_its_secrets_stay_out_of_the_folder() {
    let diagnose = |console: &str| {
        Tracer::new("diagnose --json -o out train.log")
            .with_file("train.log", console)
            .run()
    };
    let died = diagnose(&format!(
        "[rank3]: Traceback (most recent call last):\n[rank3]:   File \"train.py\", line 7, in main\n\
         [rank3]: OSError: <b>cannot</b> open https://me:{SECRET}@store/data with --api-key {SECRET}\n"
    ));
    assert_eq!(answer(&died), "dead [3] python_exception");
    assert_has_no_secret(&died, "out");
    assert!(
        !fs::read_to_string(died.directory().join("out/report.html"))
            .unwrap()
            .contains("<b>cannot")
    );

    assert_eq!(
        answer(&diagnose("step 1 loss 2.0\nstep 2 loss nan\n")),
        "diverging [] not_finite"
    );
    assert_eq!(
        answer(&diagnose("step 1 loss 2.0\nstep 2 loss 1.9\n")),
        "undecided [] null"
    );
}

#[test]
fn bad_input_is_refused_and_leaves_no_folder() {
    let refused = |arguments: &str, status: i32, message: &str| {
        let tracer = Tracer::new(&format!("diagnose {arguments}")).with_file("a.pftrace", "no trace");
        let outcome = tracer
            .env("HOME", "/nowhere")
            .run()
            .expect_status(status)
            .expect_message(message);
        assert_eq!(
            fs::read_dir(outcome.directory()).unwrap().count(),
            1,
            "{arguments}"
        );
    };
    refused("absent.log", 1, "cannot read absent.log");
    refused("a.pftrace", 1, "a.pftrace");
    refused("a.pftrace --tensors", 2, "--tensors needs a running job");
    refused("a.pftrace -o .", 2, "is not empty");
    require!(Root);
    refused("--pid 4194000", 1, "there is no process 4194000");
}
