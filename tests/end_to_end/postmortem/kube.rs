//! The logs of pods that have failed, on real Kubernetes.

use std::path::Path;

use harness::{Kubernetes, require, scratch_directory, settings};
use serde_json::{Value, json};

use super::{verdict, write_logs};

const NODES: [&str; 2] = ["node1", "node2"];

fn boot() -> Kubernetes {
    let kubernetes = Kubernetes::boot(NODES.len());
    kubernetes.deploy(&format!("--image {}", Kubernetes::TRACER_IMAGE));
    kubernetes
}

/// Waits until the job `llama` has failed, and runs a command on it.
fn examine(kubernetes: &Kubernetes, command: &str) -> Value {
    for pod in ["llama-0", "llama-1"] {
        kubernetes.wait_for_phase(pod, "Failed");
    }
    let tracer = kubernetes.tracer(&format!("{command} --json --kube job=llama"));
    tracer.run().expect_status(0).json()
}

#[test]
#[ignore = "slow tier"]
fn the_rank_that_raised_is_found_in_the_consoles_that_containerd_wrote() {
    require!(Root, Cluster, Kubernetes, Torch);
    let kubernetes = boot();
    let torch = settings::tool("torch").canonicalize().unwrap();
    let torch = torch.to_str().unwrap();
    let jobs = settings::repository().join("tests/stacks");
    let start = |index: usize, master: &str| {
        let command = format!(
            "exec {torch}/bin/python -m torch.distributed.run --nnodes 2 --nproc-per-node 2 --node-rank {index} \
             --master-addr {master} /jobs/dying_job.py raise --rank 3"
        );
        let variables = json!({
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        });
        let mounts = [(torch, torch), (jobs.to_str().unwrap(), "/jobs")];
        kubernetes
            .apply(&Kubernetes::pod("llama", index, NODES[index], &command, variables, &mounts).to_string());
    };
    start(0, "`hostname -i`");
    kubernetes.wait_for_phase("llama-0", "Running");
    start(
        1,
        kubernetes
            .kubectl("get pod llama-0 -o jsonpath={.status.podIP}")
            .trim(),
    );

    let result = examine(&kubernetes, "postmortem");

    assert_eq!(verdict(&result), "found python_exception [3]", "{result}");
    assert_eq!(result["culprits"][0]["host"], "node2");
    assert_eq!(result["victims"], 3);
    let file = result["evidence"][0]["file"].as_str().unwrap();
    assert!(file.starts_with("node2:/var/log/pods/default_llama-1_"), "{file}");
}

/// Starts pods that fail at once, and whose volume has CANN's logs of a job that waited for rank 3.
///
/// Both nodes see all logs, as on a shared file system. So only the pods' addresses tell whose they are.
fn fail_with_logs_in(kubernetes: &Kubernetes, shared: &Path) {
    let folder = shared.to_str().unwrap();
    write_logs(&kubernetes.cluster.nodes[0], &format!("{folder}/log"), 0..4);
    for (index, node) in NODES.iter().enumerate() {
        let mut pod = Kubernetes::pod(
            "llama",
            index,
            node,
            "exit 1",
            json!({}),
            &[(folder, "/root/ascend")],
        );
        pod["spec"]["hostNetwork"] = true.into();
        kubernetes.apply(&pod.to_string());
    }
}

#[test]
#[ignore = "slow tier"]
fn canns_logs_are_read_from_the_volume_of_the_node() {
    require!(Root, Cluster, Kubernetes);
    let kubernetes = boot();
    let shared = scratch_directory();
    fail_with_logs_in(&kubernetes, shared.path());

    let result = examine(&kubernetes, "postmortem");

    assert_eq!(verdict(&result), "found never_arrived [3]", "{result}");
    assert_eq!(result["culprits"][0]["host"], "node2");
    assert_eq!(result["victims"], 3);
}

#[test]
#[ignore = "slow tier"]
fn diagnose_says_that_a_job_whose_pods_have_failed_is_dead() {
    require!(Root, Cluster, Kubernetes);
    let kubernetes = boot();
    let shared = scratch_directory();
    fail_with_logs_in(&kubernetes, shared.path());

    let result = examine(&kubernetes, "diagnose");

    assert_eq!(result["state"], "dead", "{result}");
    assert_eq!(result["culprits"], json!([3]), "{result}");
}
