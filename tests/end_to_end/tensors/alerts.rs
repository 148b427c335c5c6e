//! Planted faults, traced to their rank, step and module.

use harness::{Cluster, RunningTracer};

use super::*;

/// Plants a fault once the tracer samples, and returns the step in which it was planted.
fn plant(job: &Job, tracer: &RunningTracer, fault: &str) -> u64 {
    tracer.wait_for("sampled step");
    job.wait_for_steps(8);
    let planted = |text: &str| {
        text.lines()
            .filter_map(|line| line.strip_prefix("planted in ")?.parse().ok())
            .collect::<Vec<u64>>()
    };
    let known = planted(&job.process().text(Stream::Stdout)).len();
    fs::write(job.directory().join(fault), "").unwrap();
    job.process()
        .wait_for(Stream::Stdout, "that it was planted", |lines| {
            planted(&lines.join("\n")).get(known).copied()
        })
}

#[test]
fn a_spike_and_then_a_nan_are_traced_to_their_rank_step_and_module_under_ddp() {
    require!(Root, Torch);
    let host = Host::boot("node");
    let job = Job::tensors(3, "--like ddp").inside(&host).start();
    job.wait_for_steps(6);

    let running = tensors(&job, "--alert turbulence=30 --until-alert").start();
    let step = plant(&job, &running, "spike");
    let first = running.wait().expect_status(0).json()["anomalies"][0].take();
    let found = ["rule", "rank", "step", "name", "kind"].map(|key| first[key].clone());
    assert_eq!(
        json!(found),
        json!(["turbulence", 2, step, "layers.1.mlp.up.weight", "grad_unreduced"])
    );

    let running = Tracer::new(&format!(
        "tensors --pid {} --grads --activations --until-alert",
        job.pid()
    ))
    .start();
    let step = plant(&job, &running, "nan");
    let outcome = running.wait().expect_status(0);
    let expected = format!("first NaN: rank 2, step {step}, layers.1.mlp, forward");
    assert!(outcome.stdout.contains(&expected), "{}", outcome.stdout);
    let anomalies = outcome
        .directory()
        .join("monitor_output/anomaly_detected/rank2/anomaly.json");
    assert!(anomalies.exists());
}

#[test]
fn a_job_that_ends_itself_at_the_nan_still_gives_it() {
    require!(Root, Torch);
    let job = Job::tensors(1, "--assert-finite").start();
    let running = tensors(&job, "--activations --duration 1h").start();
    let step = plant(&job, &running, "nan");

    let first = running
        .wait()
        .expect_status(0)
        .expect_message("the job ended")
        .json()["first"]["NaN"]
        .take();
    assert_eq!(
        first,
        format!("first NaN: rank 0, step {step}, layers.1.mlp, forward (its output)")
    );
    assert_eq!(job.process().wait().code(), Some(1));
}

#[test]
fn ranks_on_two_hosts_that_keep_no_count_sample_the_same_steps() {
    require!(Root, Torch, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let start = |rank: usize| {
        let job = Job::tensors(1, "--like ddp --sgd")
            .inside(&cluster.nodes[rank])
            .as_rank(rank, 2, "run");
        // --hosts takes the processes that have CANN. torch's own C++ library must come before the system's.
        let library = harness::StandIn::shared().cann().join("lib64/libascendcl.so");
        let cann = format!(
            "{}:{}",
            harness::settings::tool("torch/lib/libstdc++.so.6").display(),
            library.display()
        );
        job.env("MASTER_ADDR", "node1")
            .env("GLOO_SOCKET_IFNAME", "eth0")
            .env("LD_PRELOAD", cann)
            .spawn()
    };
    let ranks = [start(0), start(1)];
    for rank in &ranks {
        rank.wait_until_steps(2);
    }
    let outcome = cluster
        .tracer("tensors --hosts node[1-2] --iterations 3 --interval 2 --json")
        .run()
        .expect_status(0);

    let reduced = |rank| {
        table_of(&outcome, rank)
            .into_iter()
            .filter(|(key, _)| key.kind == "grad_reduced")
            .collect::<Vec<_>>()
    };
    assert!(reduced(0).len() == 3 * 20);
    assert!(reduced(0) == reduced(1));
    assert_eq!(outcome.json()["numbering"], "attach");
}
