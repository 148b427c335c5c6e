//! A monitor follows the memory of real torch_npu, and reports what grows.

use harness::Host;

use super::prometheus::Prometheus;
use super::*;

const GIB: f64 = (1_u64 << 30) as f64;

fn with_driver(tracer: Tracer, job: &Job) -> Tracer {
    tracer.env(
        "LD_LIBRARY_PATH",
        job.stand_in().root().join("Ascend/driver/lib64"),
    )
}

fn growth_notices(text: &str) -> Vec<Value> {
    let mut notices = events(text, "notice");
    notices.retain(|notice| notice["kind"] == "memory_grows");
    notices
}

/// Waits for an interval in which rank 0's memory grows, and returns that memory.
#[track_caller]
fn await_growth(monitor: &RunningTracer) -> Value {
    let find = |lines: &[String]| {
        let newest = rank_metrics(lines.last()?, 0).pop()?;
        newest["memory"]["growth"]
            .get(0)
            .map(|_| newest["memory"].clone())
    };
    monitor
        .process()
        .wait_for(Stream::Stdout, "a growth of memory", find)
}

fn number(object: &Value, key: &str) -> f64 {
    object[key]
        .as_f64()
        .unwrap_or_else(|| panic!("no {key} in {object}"))
}

/// Asserts that a growth has the rate at which the job makes steps, if each leaks this much.
#[track_caller]
fn assert_rate(growth: &Value, text: &str, mebibytes_per_step: f64) {
    let intervals = rank_metrics(text, 0);
    let seconds: f64 = intervals
        .iter()
        .map(|metrics| number(metrics, "steps_total_us") / 1e6)
        .sum();
    let true_rate = mebibytes_per_step * GIB / 1024.0 * sum(&intervals, "/steps") as f64 / seconds;
    let ratio = number(growth, "bytes_per_second") / true_rate;
    assert!((0.7..1.4).contains(&ratio), "{growth}, {true_rate}");
}

#[test]
#[ignore = "slow tier"]
fn a_leak_on_the_device_is_reported_with_the_time_left_and_a_saw_is_not() {
    require!(Root, Torch);
    // The stand-in's device memory costs nothing until it is written to.
    let leak = "--step-ms 250 --leak-kib 131072";
    let jobs = [leak, &format!("{leak} --clear-s 7")]
        .map(|arguments| Job::memory(arguments).env("LOCAL_RANK", "0").spawn());
    let [leaking, sawing] = jobs.each_ref().map(|job| {
        job.wait_until_steps(1);
        with_driver(monitor(job, "--no-agent"), job).start()
    });
    let memory = await_growth(&leaking);
    await_intervals(&sawing, 4);
    let [leaking, sawing] = [leaking, sawing].map(|monitor| stop(monitor, 0).stdout);
    for job in jobs {
        assert!(!job.has_agent());
        job.finish();
    }

    let growth = &memory["growth"][0];
    assert_eq!(growth["kind"], "tensors");
    assert_rate(growth, &leaking, 128.0);
    // The stand-in's driver always says that 30,000 of 65,536 MiB are used.
    assert_eq!(number(&memory, "device_total_bytes"), 64.0 * GIB);
    let free = number(growth, "seconds_left") * number(growth, "bytes_per_second");
    assert!((34.0..36.0).contains(&(free / GIB)), "{memory}");
    assert!((2.0 * GIB..=number(&memory, "reserved_bytes")).contains(&number(&memory, "allocated_bytes")));
    let notices = growth_notices(&leaking);
    assert_eq!(notices.len(), 1);
    assert!(
        notices[0]["advice"]
            .as_str()
            .unwrap()
            .ends_with("--profile-memory")
    );

    let allocated = |metrics: &Value| metrics["memory"]["allocated_bytes"].as_u64();
    let teeth: Vec<u64> = rank_metrics(&sawing, 0).iter().filter_map(allocated).collect();
    assert!(teeth.windows(2).any(|pair| pair[1] < pair[0] / 2), "{teeth:?}");
    assert_eq!(growth_notices(&sawing), [] as [Value; 0]);
}

#[test]
#[ignore = "slow tier"]
fn leaks_of_a_rank_and_of_its_worker_are_measured_against_the_limit_of_the_cgroup() {
    require!(Root, Torch);
    // The monitor alone sees these files, of both versions, in place of the machine's groups.
    let limit_of_2_gib = r#"cd /sys/fs && mount -t tmpfs none cgroup && mkdir cgroup/memory &&
        echo 2147483648 | tee cgroup/memory.max > cgroup/memory/memory.limit_in_bytes &&
        printf '%s 0\n' {,total_}{active_anon,inactive_anon,unevictable} |
            tee cgroup/memory.stat > cgroup/memory/memory.stat &&
        cd "$OLDPWD" && exec "$0" "$@""#;
    for (option, kind) in [("--host-leak-kib", "host"), ("--worker-leak-kib", "workers")] {
        let job = Job::memory(&format!("--step-ms 100 {option} 1024")).start();
        let running = monitor(&job, "")
            .under(&["unshare", "--mount", "bash", "-c", limit_of_2_gib])
            .start();
        let memory = await_growth(&running);
        let outcome = stop(running, 0);
        job.finish();

        let growth = &memory["growth"][0];
        assert_eq!(growth["kind"], kind);
        assert_rate(growth, &outcome.stdout, 1.0);
        assert_eq!(number(&memory, "host_limit_bytes"), 2.0 * GIB);
        assert!(
            growth["text"]
                .as_str()
                .unwrap()
                .contains("the cgroup's 2.00 GiB are full in")
        );
        assert_eq!(growth_notices(&outcome.stdout).len(), 1);
    }
}

#[test]
#[ignore = "slow tier"]
fn the_example_rules_of_a_real_prometheus_find_a_leak() {
    require!(Root, Torch, Prometheus, TensorBoard);
    let host = Host::boot("node");
    let job = Job::memory("--step-ms 250 --leak-kib 131072")
        .inside(&host)
        .start();
    let running = with_driver(
        Tracer::new("monitor --all --report-interval-s 1 --prometheus 9410"),
        &job,
    )
    .under(&host.command_prefix())
    .start();
    running.wait_for("http://127.0.0.1:9410/metrics");
    let prometheus = Prometheus::start(&host);

    for name in ["MemoryGrows", "MemoryRunsOut"] {
        assert_eq!(prometheus.await_alert(name)["labels"]["kind"], "tensors");
    }
    running.process().signal_child(libc::SIGTERM);
    let outcome = running
        .wait()
        .expect_status(0)
        .expect_message("the device's 64.00 GiB are full in");
    assert!(
        outcome
            .stdout
            .contains("; MEMORY: the memory of its tensors has grown by")
    );
    job.finish();
}
