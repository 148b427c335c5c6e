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

/// An API server on the cluster's front host.
pub struct ApiServer<'a> {
    cluster: &'a Cluster,
    /// The command that reaches it from there.
    kubectl: String,
    _servers: [Process; 2],
}

impl<'a> ApiServer<'a> {
    pub fn start(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            kubectl: format!("{}/{KUBECTL}", settings::tool("kubernetes/bin").display()),
            _servers: start_api_server(&cluster.front),
        }
    }

    fn kubectl(&self, arguments: &str) -> String {
        self.cluster.front.run(&format!("{} {arguments}", self.kubectl))
    }

    /// Returns the pod's uid.
    pub fn create_pod(
        &self,
        namespace: &str,
        name: &str,
        node: &str,
        phase: &str,
        mut pod: serde_json::Value,
    ) -> String {
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["name"] = name.into();
        pod["spec"]["nodeName"] = node.into();
        self.cluster.front.write("/run/pod.json", &pod.to_string());
        self.kubectl(&format!("create -n {namespace} -f /run/pod.json"));
        let status = format!(
            "--subresource status --type merge -p '{}'",
            json!({ "status": { "phase": phase } })
        );
        self.kubectl(&format!(
            "patch -n {namespace} pod {name} {status} -o jsonpath={{.metadata.uid}}"
        ))
    }

    pub fn apply_manifest(&self, arguments: &str) {
        self.cluster.front.run(&format!(
            "{} manifest {arguments} | {} apply --validate=strict --warnings-as-errors -f -",
            self.cluster.binary().display(),
            self.kubectl
        ));
    }

    /// Makes the record of the DaemonSet's pod on a node.
    pub fn start_our_pod(&self, node: &str) {
        let template = self.kubectl("get -n npu-trace daemonset npu-trace -o jsonpath={.spec.template}");
        self.create_pod(
            "npu-trace",
            &format!("on-{node}"),
            node,
            "Running",
            serde_json::from_str(&template).unwrap(),
        );
    }

    /// Gives the command a kubectl that reaches this server.
    pub fn tracer(&self, tracer: Tracer) -> Tracer {
        let exec_case = |node: &Host| {
            format!(
                "*\"exec --stdin --namespace=npu-trace on-{} -- sh\") exec nsenter -t {} -a sh;;",
                node.name,
                node.first_pid()
            )
        };
        let exec_cases: String = self.cluster.nodes.iter().map(exec_case).collect();
        let script = format!(
            "#!/bin/sh\ncase \"$*\" in {exec_cases} esac\nexec nsenter -t {} -a {} \"$@\"\n",
            self.cluster.front.first_pid(),
            self.kubectl
        );
        let on_path = [
            "sh",
            "-c",
            r#"chmod +x kubectl; PATH="$PWD:$PATH" exec "$@""#,
            "sh",
        ];
        tracer.with_file("kubectl", &script).under(&on_path)
    }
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
    let api = ApiServer::start(&cluster);

    let mut groups = Vec::new();
    let ranks = cluster.start_job(1, LIGHT);
    for (node, rank) in cluster.nodes.iter().zip(&ranks) {
        let pod = json!({ "metadata": { "labels": { "job": "llama" } }, "spec": { "containers": [{ "name": "a", "image": "a" }] } });
        let uid = api
            .create_pod(
                "default",
                &format!("llama-{}", node.name),
                &node.name,
                "Running",
                pod,
            )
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

    let tracer = |arguments: &str| api.tracer(Tracer::new(arguments)).run();
    tracer("attach --kube job=llama")
        .expect_status(1)
        .expect_message("npu-trace manifest");

    api.apply_manifest("--monitor");
    api.apply_manifest("");
    api.start_our_pod("node1");
    tracer("list --kube job=llama")
        .expect_status(3)
        .expect_message("node2: no pod of npu-trace's DaemonSet");
    api.start_our_pod("node2");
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
