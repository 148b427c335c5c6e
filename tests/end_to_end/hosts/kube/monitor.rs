//! The DaemonSet of `manifest --monitor`.

use harness::{Kubernetes, require};

use super::{MEMORY_LIMIT, PodJob, our_pod};
use crate::support::assert_same_steps;

/// Runs the monitor's npu-trace beside it.
fn control(kubernetes: &Kubernetes, arguments: &str) -> String {
    format!(
        "-n npu-trace exec {} -c monitor -- npu-trace monitor {arguments}",
        our_pod(kubernetes, "node1")
    )
}

/// Waits until another pod can read a metric that matches `pattern` from the monitor's port.
fn wait_for_metric(kubernetes: &Kubernetes, pattern: &str) {
    let address = kubernetes.kubectl("-n npu-trace get pods -o jsonpath={..podIP}");
    kubernetes.wait_until(&format!(
        "kubectl exec llama-0 -- wget -q -O - http://{}:9410/metrics | grep '{pattern}'",
        address.trim()
    ));
}

#[test]
#[ignore = "slow tier"]
fn the_monitor_of_our_image_follows_later_pods_under_the_nodes_name() {
    require!(Root, Cluster, Kubernetes);
    let kubernetes = Kubernetes::boot(1);
    kubernetes.deploy(&format!("--monitor --image {}", Kubernetes::TRACER_IMAGE));
    kubernetes.wait_until(&format!(
        "kubectl {}",
        control(&kubernetes, "--update --report-interval-s 1")
    ));
    let job = PodJob::start(&kubernetes, "llama", &["node1", "node1"], "");

    for rank in [0, 1] {
        wait_for_metric(
            &kubernetes,
            &format!(r#"^npu_trace_activity_total.*host="node1".*rank="{rank}".*kind="Kernel""#),
        );
    }
    wait_for_metric(
        &kubernetes,
        &format!("^npu_trace_memory_.*limit.* {MEMORY_LIMIT}$"),
    );
    // The capture runs in the pod's other container.
    let capture = kubernetes.tracer("attach --kube job=llama --iterations 2").run();
    let trace = capture.expect_status(0).trace();

    kubernetes.kubectl(&control(&kubernetes, "--dump"));
    kubernetes.cluster.nodes[0]
        .run("until ls /var/lib/npu-trace/npu-trace-dump-node1-*-demand.pftrace; do sleep 0.5; done");
    kubernetes.kubectl("-n npu-trace delete daemonset npu-trace --cascade=foreground");
    assert_same_steps(&trace, &job.finish(), &[0, 1]);
}

#[test]
#[ignore = "slow tier"]
fn with_another_image_the_monitor_is_the_nodes_and_captures_work_without_it() {
    require!(Root, Cluster, Kubernetes);
    let kubernetes = Kubernetes::boot(1);
    let node = &kubernetes.cluster.nodes[0];
    node.run("rm -f /usr/bin/npu-trace");
    let job = PodJob::start(&kubernetes, "llama", &["node1", "node1"], "");
    kubernetes.apply_manifest(&format!("--monitor --image {}", Kubernetes::JOB_IMAGE));
    kubernetes.wait_until("kubectl -n npu-trace describe pods | grep 'npu-trace.*not found'");
    kubernetes.wait_until("kubectl -n npu-trace get pods | grep 1/2");
    kubernetes.tracer("list --kube job=llama").run().expect_status(0);

    // The kubelet tries the container again by itself.
    node.run(&format!(
        "cp '{}' /usr/bin/draft; mv /usr/bin/draft /usr/bin/npu-trace",
        kubernetes.cluster.binary().display()
    ));
    kubernetes.wait_until(&format!(
        "kubectl {}",
        control(&kubernetes, "--update --report-interval-s 1")
    ));
    wait_for_metric(
        &kubernetes,
        r#"^npu_trace_activity_total.*rank="1".*kind="Kernel""#,
    );
    kubernetes.kubectl("-n npu-trace delete daemonset npu-trace --cascade=foreground");
    job.finish();
}
