//! The commands that reach a job through the DaemonSet.

use harness::{Kubernetes, require, settings};
use serde_json::json;

use super::{PodJob, our_pod};
use crate::support::assert_same_steps;

const FIND_COPIES: &str = "find /var/tmp -name 'npu-trace-*'";

#[test]
#[ignore = "slow tier"]
fn two_pods_of_one_node_are_traced_from_our_image_with_the_nodes_counters() {
    require!(Root, Cluster, Kubernetes);
    let kubernetes = Kubernetes::boot(1);
    kubernetes.cluster.nodes[0].run(&format!(
        "mkdir -p /usr/local/driver/lib64; cp -r '{}/Ascend/driver/lib64' /usr/local/driver/lib64/driver",
        settings::stand_in().display()
    ));
    let job = PodJob::start(&kubernetes, "llama", &["node1", "node1"], "");
    let neighbour = PodJob::start(&kubernetes, "other", &["node1"], "");
    let tracer = |arguments: &str| kubernetes.tracer(arguments).run();
    tracer("attach --kube job=llama")
        .expect_status(1)
        .expect_message("npu-trace manifest");

    kubernetes.deploy(&format!(
        "--image {} --driver-dir /usr/local/driver",
        Kubernetes::TRACER_IMAGE
    ));
    tracer("attach --kube job=llama -n npu-trace")
        .expect_status(1)
        .expect_message("no running pod matches");
    tracer("attach --kube job=llama -n kube-system")
        .expect_status(1)
        .expect_message("forbidden");
    tracer("doctor --kube job=llama").expect_status(0);
    let outcome = tracer("attach --kube job=llama --iterations 8 --host-sys cpu,mem --npu-sys");

    let trace = outcome.expect_status(0).trace();
    assert_eq!(assert_same_steps(&trace, &job.finish(), &[0, 1]).len(), 8);
    assert!(neighbour.finish().mspti_loads.is_empty());
    for counter in ["NPU temperature", "cgroup throttled"] {
        let mut names = trace.counters.keys();
        assert!(
            names.any(|name| name.contains(counter)),
            "{:?}",
            trace.counters.keys()
        );
    }
    let copies = kubernetes.kubectl(&format!("-n npu-trace exec daemonset/npu-trace -- {FIND_COPIES}"));
    assert_eq!(copies, "", "the image's own binary was not used");
    tracer("attach --kube job=llama")
        .expect_status(1)
        .expect_message("llama-0 is Succeeded");
}

#[test]
#[ignore = "slow tier"]
fn two_nodes_are_traced_from_any_image_and_a_lost_pod_of_ours_harms_no_job() {
    require!(Root, Cluster, Kubernetes);
    let kubernetes = Kubernetes::boot(2);
    let job = PodJob::start(&kubernetes, "llama", &["node1", "node2"], "");
    let tracer = |arguments: &str| kubernetes.tracer(&format!("{arguments} --kube job=llama"));

    // The node's own loopback has no registry.
    kubernetes.apply_manifest("--image localhost/absent:1");
    kubernetes.wait_until("[ $(kubectl -n npu-trace get pods | grep -c Image) = 2 ]");
    tracer("list")
        .run()
        .expect_status(1)
        .expect_message("manifest --image");

    kubernetes.deploy(&format!("--image {}", Kubernetes::JOB_IMAGE));
    let trace = tracer("attach --iterations 2").run().expect_status(0).trace();
    let copies = kubernetes.kubectl(&format!("-n npu-trace exec daemonset/npu-trace -- {FIND_COPIES}"));
    assert_eq!(copies.lines().count(), 1, "{copies}");

    let capture = tracer("attach --iterations 100000").start();
    capture.wait_for("recording step");
    let only_node1 = json!({ "spec": { "updateStrategy": { "type": "OnDelete" }, "template": { "spec": {
        "nodeSelector": { "kubernetes.io/hostname": "node1" },
    } } } });
    let lost_pod = our_pod(&kubernetes, "node2");
    kubernetes.kubectl(&format!(
        "-n npu-trace patch daemonset npu-trace -p '{only_node1}'"
    ));
    kubernetes.kubectl(&format!(
        "-n npu-trace wait --for delete --timeout 1h pod/{lost_pod}"
    ));
    capture.wait_for("lost node2");
    capture.process().signal_child(libc::SIGINT);
    assert!(capture.wait().expect_status(3).trace().ranks().contains(&0));
    tracer("list")
        .run()
        .expect_status(3)
        .expect_message("node2: no pod of npu-trace's DaemonSet");

    assert_eq!(assert_same_steps(&trace, &job.finish(), &[0, 1]), [1, 2]);
}

#[test]
#[ignore = "slow tier"]
fn diagnose_names_the_pod_that_is_slow_and_the_one_that_hangs() {
    require!(Root, Cluster, Kubernetes);
    let kubernetes = Kubernetes::boot(1);
    kubernetes.deploy(&format!("--image {}", Kubernetes::TRACER_IMAGE));
    let assert_state = |job: &str, state: &str| {
        let outcome = kubernetes
            .tracer(&format!("diagnose --json --kube job={job}"))
            .run();
        let result = outcome.expect_status(0).json();
        assert_eq!(
            (&result["state"], &result["culprits"]),
            (&json!(state), &json!([1])),
            "{result}"
        );
    };

    let nodes = ["node1", "node1"];
    let slow = PodJob::start(&kubernetes, "slow", &nodes, "--slow-rank 1 --slow-percent 100");
    assert_state("slow", "slow");
    slow.finish();

    let _hung = PodJob::start(&kubernetes, "hung", &nodes, "--hang-rank 1");
    assert_state("hung", "hung");
}
