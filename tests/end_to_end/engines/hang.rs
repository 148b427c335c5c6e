//! `hang` on a server and on Ray.

use std::fs;

use harness::{Server, require, wait_until};
use serde_json::{Value, json};

use super::{RayCluster, result_of, rows, signal};

/// Waits for this verdict, because a job makes progress for a moment after a fault has been planted.
#[track_caller]
fn await_verdict(pid: u32, verdict: &str) -> Value {
    wait_until(&format!("the verdict is {verdict}"), || {
        let result = result_of("hang", pid);
        println!("{}: {}", result["verdict"], result["text"]);
        // Any hang that is found on the way would be a wrong one.
        assert!(verdict == "hung" || result["verdict"] != "hung");
        (result["verdict"] == verdict).then_some(result)
    })
}

#[track_caller]
fn assert_stuck_at_the_gate(result: &Value, rank: usize) {
    assert_eq!(result["culprits"], json!([rank]));
    assert_eq!(result["ranks"][rank]["source"], "time.sleep(0.5)");
}

fn controller<'a>(result: &'a Value, role: &str) -> &'a Value {
    let controllers = result["controllers"].as_array().unwrap();
    controllers
        .iter()
        .find(|controller| controller["role"] == role)
        .unwrap()
}

#[track_caller]
fn assert_core_waits_for_workers(result: &Value) {
    let doing = controller(result, "engine_core")["doing"].as_str().unwrap();
    assert!(
        doing.starts_with("waits for another process") && doing.contains("get_response"),
        "{doing}"
    );
}

#[test]
fn a_server_is_idle_without_requests_and_hung_with_a_stuck_worker() {
    require!(Root, Torch, Setproctitle);
    let server = Server::tree(&[]);

    let idle = server.job.directory().join("idle");
    fs::write(&idle, "").unwrap();
    await_verdict(server.pid(), "idle");
    fs::remove_file(idle).unwrap();

    server.plant("stuck 1");
    let result = await_verdict(server.pid(), "hung");
    assert_stuck_at_the_gate(&result, 1);
    assert_eq!(
        rows(&result["ranks"], &["role", "title"])[0],
        "victim VLLM::Worker_TP0"
    );
    assert_core_waits_for_workers(&result);
}

#[test]
#[ignore = "slow tier"]
fn real_vllm_is_idle_or_progressing_and_a_stuck_or_stopped_process_is_named() {
    require!(Root, Vllm);
    let server = Server::vllm("-tp 2");
    let answers = server.answers(2);

    let idle = result_of("hang", server.pid());
    assert_eq!(idle["verdict"], "idle");
    let groups = idle["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| rows(&rank["process_groups"], &["pending"]));
    assert!(
        groups
            .flatten()
            .all(|pending| pending == "[]" || pending == "null")
    );

    let core = server.pid_of("VLLM::EngineCore");
    signal(core, libc::SIGSTOP);
    assert_eq!(await_verdict(server.pid(), "hung")["reason"], "controller");
    signal(core, libc::SIGCONT);

    let client = server.client("");
    await_verdict(core, "progressing");

    server.plant("stuck 1");
    let stuck = await_verdict(server.pid(), "hung");
    assert_stuck_at_the_gate(&stuck, 1);
    assert_core_waits_for_workers(&stuck);
    server.remove_fault();
    await_verdict(server.pid(), "progressing");

    let worker = server.pid_of("VLLM::Worker_TP0");
    signal(worker, libc::SIGSTOP);
    assert_eq!(await_verdict(server.pid(), "hung")["culprits"], json!([0]));
    signal(worker, libc::SIGCONT);

    drop(client);
    assert_eq!(server.answers(2), answers);
}

#[test]
#[ignore = "slow tier"]
fn on_ray_the_driver_is_shown_and_only_the_stuck_actor_is_blamed() {
    require!(Root, Cluster, Ray);
    let cluster = RayCluster::start();
    let driver = cluster.driver.process().child();
    let file = |name| cluster.driver.directory().join(name);

    fs::write(file("reward"), "").unwrap();
    let idle = await_verdict(driver, "idle");
    assert!(
        controller(&idle, "driver")["doing"]
            .as_str()
            .unwrap()
            .contains("ray_groups.py")
    );
    fs::remove_file(file("reward")).unwrap();

    fs::write(file("judge"), "").unwrap();
    let judging = await_verdict(driver, "undecided");
    assert_eq!(judging["reason"], "controller");
    assert!(
        controller(&judging, "Judge")["source"]
            .as_str()
            .unwrap()
            .starts_with("time.sleep(0.1)")
    );
    fs::remove_file(file("judge")).unwrap();

    // The critic's rank 1 comes after the policy's two ranks.
    fs::write(file("faults"), "stuck 1").unwrap();
    assert_stuck_at_the_gate(&await_verdict(driver, "hung"), 3);
}

#[test]
#[ignore = "slow tier"]
fn an_actor_that_is_stuck_while_the_others_are_idle_is_blamed() {
    require!(Root, Cluster, Ray);
    let stack = crate::stacks::Stack::on_ray("--late-rank");
    fs::write(stack.job.directory().join("faults"), "stuck 1").unwrap();

    let result = await_verdict(stack.job.process().child(), "hung");

    assert_stuck_at_the_gate(&result, 1);
    assert!(
        result["ranks"][0]["doing"]
            .as_str()
            .unwrap()
            .starts_with("waits for work")
    );
}
