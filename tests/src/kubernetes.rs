//! Real Kubernetes on a [`Cluster`]: the control plane on `front`, and containerd and the kubelet on each node.
//!
//! tests/kubernetes/ has the scripts and the settings. No host has a route to a registry.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::{Cluster, Host, Process, Tracer, now, settings};

/// Where `front` has a copy of kubectl that any user may run, and the settings of the user `tester`.
const CLIENT: &str = "/run/client";

/// A running Kubernetes cluster. Dropping it ends its pods and removes their cgroups.
pub struct Kubernetes {
    _daemons: Vec<Process>,
    pub cluster: Cluster,
    // These can be removed only after the hosts have ended.
    _control_groups: Vec<ControlGroups>,
}

/// The cgroups of one node, one in each hierarchy, below which its kubelet makes its own.
struct ControlGroups {
    folders: Vec<String>,
    /// It removes them when its input closes. So it is not a [`Process`], which would be killed with the test.
    remover: Child,
}

fn file(name: &str) -> PathBuf {
    settings::repository().join("tests/kubernetes").join(name)
}

/// Lines of shell that make kubectl and the daemons the administrator.
fn as_administrator(script: &str) -> String {
    let settings = file("kubeconfig.yaml");
    format!(
        "export KUBECONFIG='{}' HOME=/run/administrator PATH={CLIENT}:$PATH\n{script}",
        settings.display()
    )
}

/// A node lays its own files over folders in which the tool's link may lie.
fn tool(name: &str) -> String {
    settings::tool(name).canonicalize().unwrap().display().to_string()
}

impl Kubernetes {
    /// The image that has npu-trace.
    pub const TRACER_IMAGE: &str = "localhost/npu-trace:test";
    /// The image that has the stand-in in `/stand-in`, and no npu-trace.
    pub const JOB_IMAGE: &str = "localhost/stand-in:test";

    /// Returns when this many nodes are ready, and have both images.
    pub fn boot(nodes: usize) -> Self {
        let control_groups: Vec<_> = (0..nodes).map(|_| ControlGroups::create()).collect();
        let cluster = Cluster::boot(nodes);
        let programs = tool("kubernetes/bin");
        cluster
            .front
            .run(&format!("mkdir {CLIENT}; install '{programs}/kubectl' {CLIENT}"));
        let settings = fs::read_to_string(file("kubeconfig.yaml")).unwrap();
        cluster.front.write(
            format!("{CLIENT}/config"),
            &settings.replace("token: admin", "token: tester"),
        );

        let control_plane = format!("exec sh '{}' '{programs}'", file("control_plane.sh").display());
        let mut daemons = vec![cluster.front.spawn(&as_administrator(&control_plane))];
        for ((node, groups), number) in cluster.nodes.iter().zip(&control_groups).zip(1..) {
            daemons.push(start_node(node, number, groups));
        }
        let kubernetes = Self {
            _daemons: daemons,
            cluster,
            _control_groups: control_groups,
        };
        kubernetes.wait_until("kubectl get serviceaccount default");
        kubernetes.wait_until(&format!("[ $(kubectl get nodes | grep -c ' Ready') = {nodes} ]"));
        kubernetes.kubectl(&format!("apply -f '{}'", file("rights.yaml").display()));
        kubernetes
    }

    /// Runs kubectl as the administrator, in a shell. It must succeed.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.cluster
            .front
            .run(&as_administrator(&format!("kubectl {arguments}")))
    }

    /// Repeats a line of shell, which may use kubectl, until it succeeds.
    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        let script = format!("until {condition}; do sleep 0.5; done");
        self.cluster.front.run(&as_administrator(&script));
    }

    #[track_caller]
    pub fn wait_for_phase(&self, pod: &str, phase: &str) {
        self.wait_until(&format!(
            "kubectl get pod {pod} -o jsonpath={{.status.phase}} | grep {phase}"
        ));
    }

    /// Applies what `npu-trace manifest` prints with these arguments, and does not wait for the pods.
    #[track_caller]
    pub fn apply_manifest(&self, arguments: &str) {
        let manifest = Tracer::new(&format!("manifest {arguments}"))
            .run()
            .expect_status(0);
        self.apply(&manifest.stdout);
    }

    /// Like [`Self::apply_manifest`], but returns when every node's pod is ready.
    #[track_caller]
    pub fn deploy(&self, arguments: &str) {
        self.apply_manifest(arguments);
        self.kubectl("-n npu-trace rollout status daemonset npu-trace");
    }

    /// A pod of [`Self::JOB_IMAGE`] with the label `job`. `mounts` has folders of the node, and their paths inside.
    pub fn pod(
        job: &str,
        index: usize,
        node: &str,
        command: &str,
        variables: Value,
        mounts: &[(&str, &str)],
    ) -> Value {
        let variables = variables.as_object().unwrap().iter();
        let variables: Vec<Value> = variables
            .map(|(name, value)| json!({ "name": name, "value": value }))
            .collect();
        let volume = |(number, (outside, inside)): (usize, &(&str, &str))| {
            let name = format!("folder-{number}");
            (
                json!({ "name": name, "hostPath": { "path": outside } }),
                json!({ "name": name, "mountPath": inside }),
            )
        };
        let (volumes, mounts): (Vec<Value>, Vec<Value>) = mounts.iter().enumerate().map(volume).unzip();
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": format!("{job}-{index}"), "labels": { "job": job } },
            "spec": {
                "nodeName": node,
                "restartPolicy": "Never",
                "volumes": volumes,
                "containers": [{
                    "name": "main",
                    "image": Self::JOB_IMAGE,
                    "command": ["sh", "-c", command],
                    "env": variables,
                    "volumeMounts": mounts,
                }],
            },
        })
    }

    /// Applies YAML or JSON, which must cause no warning.
    #[track_caller]
    pub fn apply(&self, objects: &str) {
        self.cluster.front.write("/run/objects", objects);
        self.kubectl("apply --validate=strict --warnings-as-errors -f /run/objects");
    }

    /// npu-trace, run on `front` by a user who is not root, and who has only the rights of rights.yaml.
    pub fn tracer(&self, arguments: &str) -> Tracer {
        self.cluster
            .tracer(arguments)
            .env("KUBECONFIG", format!("{CLIENT}/config"))
            .env("PATH", format!("{CLIENT}:/usr/bin:/bin"))
    }
}

impl Drop for Kubernetes {
    fn drop(&mut self) {
        if thread::panicking() {
            // A finished process shows its output, and the events say why a pod did not start.
            self.kubectl("get events,pods --all-namespaces --request-timeout 10s || true");
        }
    }
}

fn start_node(node: &Host, number: u32, groups: &ControlGroups) -> Process {
    let join: String = groups
        .folders
        .iter()
        .map(|folder| format!("echo $$ >'{folder}/cgroup.procs'\n"))
        .collect();
    node.spawn(&as_administrator(&format!(
        "{join}exec unshare --cgroup sh '{}' '{}' '{}' {number} '{}' '{}'",
        file("node.sh").display(),
        tool("kubernetes/bin"),
        tool("containerd"),
        settings::image("stand-in").display(),
        settings::image("npu-trace").display(),
    )))
}

impl ControlGroups {
    fn create() -> Self {
        let mut remover = Command::new("sh")
            .arg(file("control_groups.sh"))
            .arg(format!("npu-trace-test-{}", now()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let lines = BufReader::new(remover.stdout.take().unwrap()).lines();
        let folders: Vec<String> = lines
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        assert!(!folders.is_empty(), "no cgroup hierarchy is mounted");
        Self { folders, remover }
    }
}

impl Drop for ControlGroups {
    fn drop(&mut self) {
        // This closes its input first.
        self.remover.wait().unwrap();
        let is_left = self.folders.iter().any(|folder| fs::exists(folder).unwrap());
        assert!(
            !is_left || thread::panicking(),
            "cgroups are left: {:?}",
            self.folders
        );
    }
}
