//! The flight recorder.

use std::fs;
use std::path::PathBuf;

use harness::Trace;

use super::*;
use crate::support::assert_same_steps;

/// The path of the dump's file whose name ends like this.
pub fn dump_file(monitor: &RunningTracer, dump: &Value, suffix: &str) -> PathBuf {
    let mut files = dump["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| file.as_str().unwrap());
    monitor
        .directory()
        .join(files.find(|name| name.ends_with(suffix)).unwrap())
}

pub fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn a_slow_step_is_dumped_once_with_those_before_it_for_all_ranks_and_its_culprit() {
    require!(Root);
    let job = Job::trainer("--ranks 3 --step-ms 100 --kernels 40 --stall-every 25").start();
    let running = monitor(&job, "--on-slow-step 4x --keep-steps 4 --dump-dir dumps").start();
    let dump = await_output(&running, |text| events(text, "dump").pop());
    job.wait_for_steps(3 * 25);
    await_intervals(&running, 3);
    let trace = Trace::load(&dump_file(&running, &dump, ".pftrace"));
    let result = read_json(dump_file(&running, &dump, ".json"));
    let outcome = stop(running, 0);

    let steps = assert_same_steps(&trace, &job.finish(), &[0, 1, 2]);
    assert_eq!(steps.len(), 4);
    assert!(
        trace
            .whole_steps()
            .iter()
            .any(|step| step.duration() > 500_000_000)
    );
    let text = dump["text"].as_str().unwrap();
    assert!(text.starts_with(&format!("step {} took", steps[3])), "{dump}");
    assert_eq!(result["findings"][0]["rank"], 0);
    assert_eq!(result["findings"][0]["cause"], "host");
    assert_eq!(events(&outcome.stdout, "dump").len(), 1);
    assert_eq!(
        fs::read_dir(outcome.directory().join("dumps")).unwrap().count(),
        3
    );
}

#[test]
fn a_hang_is_dumped_once_with_its_culprit_and_the_last_collectives() {
    require!(Root);
    let job = light_trainer("--ranks 3 --hang-rank 1 --hang-at-step 60 --hang-how io").start();
    let running = monitor(&job, "--on-hang 2s --dump-interval 1ms").start();
    let dump = await_output(&running, |text| events(text, "dump").pop());
    let intervals = events(&running.process().text(Stream::Stdout), "interval").len();
    await_output(&running, |text| {
        events(text, "interval").get(intervals + 8).map(drop)
    });

    let result = read_json(dump_file(&running, &dump, ".json"));
    assert_eq!(result["hang"]["verdict"], "hung");
    assert_eq!(result["hang"]["culprits"], json!([1]));
    assert_eq!(result["hang"]["ranks"][1]["last_collective"]["sequence"], 240);
    assert_eq!(result["last_collectives"][1]["collectives"][7]["sequence"], 240);
    let text = fs::read_to_string(dump_file(&running, &dump, ".txt")).unwrap();
    assert!(text.contains("HUNG. Culprit: rank 1."));
    assert_eq!(
        Trace::load(&dump_file(&running, &dump, ".pftrace")).ranks(),
        [0, 1, 2]
    );
    running.signal(libc::SIGTERM);
    assert_eq!(events(&running.wait().stdout, "dump").len(), 1);
}

#[test]
fn a_signal_or_a_command_dumps_and_the_oldest_dumps_make_room() {
    require!(Root);
    let job = Job::trainer("--step-ms 50 --kernels 400").start();
    let old = "npu-trace-dump-elsewhere-20200101-000000000-hang.txt";
    let running = monitor(&job, "--max-size 200K --keep-steps 8")
        .with_file(old, "x")
        .with_file("notes.txt", "x")
        .start();
    await_intervals(&running, 2);
    running.signal(libc::SIGUSR1);
    let dump = await_output(&running, |text| events(text, "dump").pop());
    let first = dump_file(&running, &dump, ".pftrace");
    assert_eq!(Trace::load(&first).whole_steps().len(), 8);

    let size = || {
        fs::read_dir(running.directory())
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().len())
            .sum::<u64>()
    };
    // Dumps differ a little in size.
    for _ in 0..(220 << 10) / size() + 1 {
        let named = Tracer::new(&format!("monitor --dump --pid {}", job.pid()))
            .run()
            .expect_status(0)
            .stdout;
        assert!(named.lines().count() == 3);
        assert!(named.lines().all(|name| running.directory().join(name).exists()));
        assert!(size() <= (200 << 10) + 2);
    }
    assert!(!first.exists());
    assert!(
        [old, "notes.txt"]
            .iter()
            .all(|name| running.directory().join(name).exists())
    );
    stop(running, 0);
    job.finish();
}
