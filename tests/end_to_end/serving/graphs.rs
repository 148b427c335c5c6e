//! A server like vllm-ascend, with real torch_npu and its graphs, on the stand-in.

use std::fs;

use harness::{Server, Time, Tracer, require, wait_until};

use super::*;
use crate::monitor::prometheus::Prometheus;

/// serving_graphs.py has this many layers, and this many steps in a wave of requests.
const LAYERS: usize = 40;
const WAVE_STEPS: usize = 24;

/// The batches that a rank has logged, with the time at which each was nearly over.
fn logged_batches(server: &Server, rank: u32) -> Vec<(String, Time)> {
    let parse = |line: &String| {
        let (batch, end) = line.split_once(" batch ")?.1.split_once(" end ")?;
        line.contains(&format!(" rank {rank} "))
            .then(|| (batch.into(), end.parse().unwrap()))
    };
    server.job.step_lines().iter().filter_map(parse).collect()
}

/// Asserts that each step has the batch that the job ran then, and exactly the kernels of one pass.
#[track_caller]
fn assert_true_steps(server: &Server, trace: &Trace, rank: u32) -> Vec<String> {
    let logged = logged_batches(server, rank);
    let one_pass = [
        ("Add", 1),
        ("Matmul", LAYERS),
        ("Muls", 1),
        ("ReduceSum", 1),
        ("Relu", LAYERS),
    ];
    let trace = trace.of_rank(rank);
    let steps = traced_steps(&trace);
    for step in &steps {
        let during = logged
            .iter()
            .filter(|(_, end)| (step.slice.start..=step.slice.end).contains(end));
        let batches: Vec<&String> = during.map(|(batch, _)| batch).collect();
        assert_eq!(batches, [&step.describe()]);
        assert_eq!(step.kernels, one_pass.into(), "{}", step.slice.name);
    }
    steps.iter().map(TracedStep::describe).collect()
}

/// Returns once the server has finished its wave, and has no request.
fn make_idle(server: &Server) {
    fs::write(server.job.directory().join("idle"), "").unwrap();
    server
        .job
        .process()
        .wait_for(Stream::Stdout, "that it is idle", |lines| {
            (lines.last()? == "idle").then_some(())
        });
}

fn make_busy(server: &Server) {
    fs::remove_file(server.job.directory().join("idle")).unwrap();
}

#[test]
fn steps_have_their_batches_and_the_kernels_of_their_graphs_and_an_idle_server_is_called_idle() {
    require!(Root, Torch, Setproctitle);
    let server = Server::with_graphs("--tp 2 --overlap");

    make_idle(&server);
    let idle = server.tracer("attach", "--json").run().expect_status(0).json();
    assert_eq!(idle["verdict"]["kind"], "idle");
    assert_eq!(finding_kinds(&idle), [""; 0]);
    assert!(
        idle["serving"]["recorded_us"].as_f64().unwrap() < 5e6,
        "it waited for the whole window"
    );

    let running = server
        .tracer("attach", &format!("--json --iterations {}", 2 * WAVE_STEPS))
        .start();
    running.wait_for("The server is idle");
    make_busy(&server);
    let outcome = running.wait().expect_status(0);
    let trace = outcome.trace();
    for rank in [0, 1] {
        let batches = assert_true_steps(&server, &trace, rank);
        assert_eq!(batches.len(), 2 * WAVE_STEPS);
        assert_eq!(
            [&batches[0], &batches[1], &batches[8]],
            ["prefill 4 80", "decode 4 4", "mixed 6 44"]
        );
    }
    assert_eq!(trace.named("waiting for work").len(), 2);

    let report = |options: &str| {
        Tracer::new(&format!("report {options}"))
            .arg(outcome.file())
            .run()
            .expect_status(0)
    };
    let stored = report("--json").json();
    assert_eq!(stored["serving"], outcome.json()["serving"]);
    let decode = steps_of_kind(&stored, "decode");
    assert_eq!(
        (&decode["steps"], &decode["graph_steps"]),
        (&44.into(), &34.into())
    );
    assert!(finding_kinds(&stored).contains(&"graph_fallback"));
    let text = report("--html page.html");
    assert!(
        text.stdout
            .contains("10 of 44 decode steps fell out of graph mode"),
        "{}",
        text.stdout
    );
    for word in ["optimizer", "data loader", "backward", "TASK_QUEUE_ENABLE=2"] {
        assert!(!text.stdout.contains(word), "{}", text.stdout);
    }
    let page = fs::read_to_string(text.directory().join("page.html")).unwrap();
    assert!(page.contains("Steps over time") && page.contains("<path class=\"decode\" d=\"M"));
}

#[test]
fn dummy_batches_are_marked_and_the_replica_with_all_requests_is_named() {
    require!(Root, Torch, Setproctitle);
    let server = Server::with_graphs("--dp 2");

    let outcome = server
        .tracer("attach", "--json --iterations 30")
        .run()
        .expect_status(0);

    assert_eq!(assert_true_steps(&server, &outcome.trace(), 1), ["dummy 0 0"; 30]);
    let result = outcome.json();
    assert_eq!(result["verdict"]["kind"], "imbalance");
    assert_eq!(result["findings"][0]["kind"], "uneven_replicas");
    assert_eq!(result["findings"][0]["rank"], 0);
    assert_eq!(result["serving"]["replicas"][1]["dummy_steps"], 30);
}

#[test]
fn a_monitor_dumps_a_slow_decode_step_and_a_stuck_one_but_not_an_idle_server() {
    require!(Root, Torch, Setproctitle);
    let server = Server::with_graphs("--tp 2");
    let arguments = "--json --report-interval-s 0.5 --on-slow-step 1500ms --on-hang 3s --dump-dir dumps";
    let monitor = server.tracer("monitor", arguments).start();
    let has_all_kinds = |event: &Value| {
        (0..2).all(|index| {
            event["ranks"][index]["serving"]["batches"]["decode"]["graph_steps"].as_u64() > Some(4)
        })
    };
    await_event(&monitor, has_all_kinds);

    make_idle(&server);
    let first_idle = await_event(&monitor, is_idle)["end_ns"].as_i64().unwrap();
    await_event(&monitor, |event| {
        is_idle(event) && event["end_ns"].as_i64() > Some(first_idle + 3_000_000_000)
    });
    make_busy(&server);
    await_event(&monitor, has_all_kinds);
    assert_eq!(dumps(&monitor), [Value::Null; 0]);

    fs::write(server.job.directory().join("stall"), "1 2").unwrap();
    let slow = wait_until("the slow step is dumped", || dumps(&monitor).pop());
    let text = slow["text"].as_str().unwrap();
    assert!(
        text.starts_with("decode step") && text.ends_with("because of preparing inputs on rank 1"),
        "{text}"
    );

    server.plant("stuck 1");
    let hang = wait_until("the hang is dumped", || dumps(&monitor).into_iter().nth(1));
    assert_eq!(hang["reason"], "hang");
    server.remove_fault();
    monitor.signal(libc::SIGTERM);
    assert!(matches!(monitor.wait().status.code(), Some(0 | 3)));
}

#[test]
#[ignore = "slow tier"]
fn a_worker_whose_scheduler_is_stuck_is_not_called_idle() {
    require!(Root, Torch, Setproctitle);
    let server = Server::with_graphs("--tp 2");
    fs::write(server.job.directory().join("stuck_scheduler"), "").unwrap();
    server
        .job
        .process()
        .wait_for(Stream::Stdout, "that it is stuck", |lines| {
            (lines.last()? == "stuck").then_some(())
        });

    let outcome = server.tracer("attach", "--json").run();

    assert!(!outcome.stderr.contains("is idle"), "{}", outcome.stderr);
    let verdict = &outcome.json()["verdict"];
    assert!(
        verdict["text"].as_str().unwrap().contains("finished no step"),
        "{verdict}"
    );
}

#[test]
#[ignore = "slow tier"]
fn a_real_prometheus_scrapes_a_servers_steps_by_kind() {
    require!(Root, Torch, Setproctitle, Prometheus, TensorBoard);
    let server = Server::with_graphs("--tp 2");
    let monitor =
        Tracer::new("monitor --all --report-interval-s 1 --prometheus 9410 --sqlite m.db --tensorboard tb")
            .under(&server.host.command_prefix())
            .start();
    monitor.wait_for("http://127.0.0.1:9410/metrics");
    let prometheus = Prometheus::start(&server.host);

    let query = "query?query=npu_trace_batch_tokens_total/npu_trace_batch_step_seconds_count";
    let tokens_per_step = |kind: &str| {
        let samples = prometheus.query(query)["result"].take();
        let sample = samples
            .as_array()?
            .iter()
            .find(|sample| sample["metric"]["batch"] == kind)?;
        Some(sample["value"][1].as_str()?.to_owned())
    };
    assert_eq!(
        wait_until("prefill is exported", || tokens_per_step("prefill")),
        "80"
    );
    assert_eq!(
        wait_until("mixed steps are exported", || tokens_per_step("mixed")),
        "44"
    );
    let rules = prometheus.query("rules");
    assert!(
        rules["groups"][0]["rules"]
            .as_array()
            .unwrap()
            .iter()
            .all(|rule| rule["health"] != "err")
    );
    monitor.process().signal_child(libc::SIGTERM);
    let outcome = monitor.wait();
    assert!(
        !outcome.stderr.contains("m.db") && !outcome.stderr.contains("tb"),
        "{}",
        outcome.stderr
    );
}

#[test]
#[ignore = "slow tier"]
fn the_vendors_profile_is_copied_out_of_the_container_of_an_engine_whose_classes_have_moved() {
    require!(Root, Torch, Setproctitle);
    let server = Server::with_graphs("--layers 4");

    let outcome = server
        .tracer("attach", "--iterations 3 --l2-cache --timeout 20s")
        .run()
        .expect_message("kernels and counters are in");

    assert_eq!(outcome.trace().whole_steps().len(), 3);
}
