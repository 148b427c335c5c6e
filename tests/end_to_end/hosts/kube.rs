//! Against a real kube-apiserver, through the real kubectl.
//!
//! There is no kubelet. The test makes the pods' records itself, puts the ranks into control groups that are named as
//! a kubelet names them, and turns `kubectl exec` into a shell on the pod's node.

use std::fs;
use std::path::PathBuf;

use harness::{Cluster, Host, Job, Process, Tracer, require, settings, wait_until};
use serde_json::json;

use crate::support::{LIGHT, assert_same_steps};

const KUBECTL: &str =
    "kubectl --server https://127.0.0.1:6443 --insecure-skip-tls-verify --token secret --cache-dir /run/kube";

fn start_api_server(front: &Host) -> [Process; 2] {
    let tools = settings::tool("kubernetes/bin").display().to_string();
    front.write("/run/tokens", "secret,admin,1,system:masters\n");
    let servers = [
        format!("exec {tools}/etcd --data-dir /run/etcd --log-level error"),
        format!(
            "ssh-keygen -q -m PEM -t rsa -N '' -f /run/accounts; exec {tools}/kube-apiserver --allow-privileged \
             --etcd-servers http://127.0.0.1:2379 --cert-dir /run/certificates --token-auth-file /run/tokens \
             --service-account-key-file /run/accounts --service-account-signing-key-file /run/accounts \
             --service-account-issuer https://front --advertise-address 10.77.0.100 \
             --disable-admission-plugins ServiceAccount"
        ),
    ];
    let servers = servers.map(|script| front.spawn(&script));
    let is_ready = || {
        front
            .run(&format!("{tools}/{KUBECTL} get namespace default 2>&1 || true"))
            .contains("Active")
    };
    wait_until("the API server answers", || is_ready().then_some(()));
    servers
}

/// A control group of the test's own, in a hierarchy with no controller.
struct ControlGroup {
    path: PathBuf,
}

impl Drop for ControlGroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

#[test]
#[ignore = "slow tier"]
fn the_manifest_is_accepted_and_pods_are_traced_through_its_daemonset() {
    require!(Root, Cluster, Kubernetes);
    let cluster = Cluster::boot(2);
    let front = &cluster.front;
    let binary = cluster.binary().display().to_string();
    let _servers = start_api_server(front);
    let real_kubectl = format!("{}/{KUBECTL}", settings::tool("kubernetes/bin").display());
    let kubectl = |arguments: &str| front.run(&format!("{real_kubectl} {arguments}"));
    let create_pod = |namespace: &str, name: &str, node: &str, mut pod: serde_json::Value| {
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["name"] = name.into();
        pod["spec"]["nodeName"] = node.into();
        front.write("/run/pod.json", &pod.to_string());
        kubectl(&format!("create -n {namespace} -f /run/pod.json"));
        let running = r#"--subresource status --type merge -p '{"status":{"phase":"Running"}}'"#;
        kubectl(&format!(
            "patch -n {namespace} pod {name} {running} -o jsonpath={{.metadata.uid}}"
        ))
    };

    let mut groups = Vec::new();
    let ranks = cluster.start_job(1, LIGHT);
    for (node, rank) in cluster.nodes.iter().zip(&ranks) {
        let pod = json!({ "metadata": { "labels": { "job": "llama" } }, "spec": { "containers": [{ "name": "a", "image": "a" }] } });
        let uid = create_pod("default", &format!("llama-{}", node.name), &node.name, pod)
            .trim()
            .replace('-', "_");
        node.run("mkdir /run/groups; mount -t cgroup -o none,name=npu-trace-test groups /run/groups");
        let path = format!(
            "/proc/{}/root/run/groups/kubepods-pod{uid}.slice",
            node.first_pid()
        );
        let group = ControlGroup { path: path.into() };
        fs::create_dir(&group.path).unwrap();
        fs::write(
            group.path.join("cgroup.procs"),
            rank.process().child().to_string(),
        )
        .unwrap();
        groups.push(group);
    }
    let neighbour = Job::trainer(LIGHT).inside(&cluster.nodes[0]).start();

    let exec_case = |node: &Host| {
        format!(
            "*\"exec --stdin --namespace=npu-trace on-{} -- sh\") exec nsenter -t {} -a sh;;",
            node.name,
            node.first_pid()
        )
    };
    let exec_cases: String = cluster.nodes.iter().map(exec_case).collect();
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in {exec_cases} esac\nexec nsenter -t {} -a {real_kubectl} \"$@\"\n",
        front.first_pid()
    );
    let tracer = |arguments: &str| {
        let on_path = [
            "sh",
            "-c",
            r#"chmod +x kubectl; PATH="$PWD:$PATH" exec "$@""#,
            "sh",
        ];
        Tracer::new(arguments)
            .with_file("kubectl", &script)
            .under(&on_path)
            .run()
    };
    tracer("attach --kube job=llama")
        .expect_status(1)
        .expect_message("npu-trace manifest");

    front.run(&format!(
        "{binary} manifest --monitor | {real_kubectl} apply --validate=strict --warnings-as-errors -f -"
    ));
    front.run(&format!(
        "{binary} manifest | {real_kubectl} apply --validate=strict --warnings-as-errors -f -"
    ));
    let template = kubectl("get -n npu-trace daemonset npu-trace -o jsonpath={.spec.template}");
    create_pod(
        "npu-trace",
        "on-node1",
        "node1",
        serde_json::from_str(&template).unwrap(),
    );
    tracer("list --kube job=llama")
        .expect_status(3)
        .expect_message("node2: no pod of npu-trace's DaemonSet");
    create_pod(
        "npu-trace",
        "on-node2",
        "node2",
        serde_json::from_str(&template).unwrap(),
    );
    tracer("attach --kube job=llama -n npu-trace")
        .expect_status(1)
        .expect_message("no running pod matches");
    let trace = tracer("attach --kube job=llama --iterations 2")
        .expect_status(0)
        .trace();

    assert_eq!(
        assert_same_steps(&trace, &Job::finish_all(ranks), &[0, 1]),
        [1, 2]
    );
    assert!(neighbour.finish().mspti_loads.is_empty());
}
