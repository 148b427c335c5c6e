//! On real Kubernetes, with containerd and the kubelet. The job's pods have the restrictions that clusters usually ask for.

mod daemon_set;
mod monitor;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use harness::host::USER_ID;
use harness::{Kubernetes, Truth, scratch_directory, wait_until};
use serde_json::json;
use tempfile::TempDir;

use crate::support::LIGHT;

const MEMORY_LIMIT: u64 = 1 << 30;

/// A job of the native trainer, with one rank in each pod. The pods are called `NAME-RANK`, and have the label `job=NAME`.
struct PodJob<'a> {
    kubernetes: &'a Kubernetes,
    name: &'a str,
    size: usize,
    /// The pods' `/dev/shm`, through which the stand-in's ranks communicate. It also has their truth logs.
    shared: TempDir,
}

impl<'a> PodJob<'a> {
    /// Starts a pod on each of `nodes`, and returns when all have made a step.
    fn start(kubernetes: &'a Kubernetes, name: &'a str, nodes: &[&str], arguments: &str) -> Self {
        let shared = scratch_directory();
        fs::set_permissions(&shared, Permissions::from_mode(0o777)).unwrap();
        for (rank, node) in nodes.iter().enumerate() {
            let variables = json!({
                "RANK": rank.to_string(),
                "LOCAL_RANK": "0",
                "WORLD_SIZE": nodes.len().to_string(),
                "MASTER_ADDR": format!("{name}-0"),
                "MASTER_PORT": "29500",
                "STAND_IN_TRUTH": format!("/dev/shm/truth-{rank}"),
            });
            let command = format!("exec /stand-in/bin/trainer {LIGHT} {arguments}");
            let mounts = [(shared.path().to_str().unwrap(), "/dev/shm")];
            let mut pod = Kubernetes::pod(name, rank, node, &command, variables, &mounts);
            let container = &mut pod["spec"]["containers"][0];
            container["resources"] =
                json!({ "requests": { "cpu": "200m" }, "limits": { "cpu": 1, "memory": MEMORY_LIMIT } });
            container["securityContext"] = json!({
                "runAsUser": USER_ID,
                "readOnlyRootFilesystem": true,
                "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] },
                "seccompProfile": { "type": "RuntimeDefault" },
            });
            kubernetes.apply(&pod.to_string());
        }
        let job = Self {
            kubernetes,
            name,
            size: nodes.len(),
            shared,
        };
        for pod in job.pods() {
            kubernetes.wait_for_phase(&pod, "Running");
            kubernetes.wait_until(&format!("kubectl logs --tail 1 {pod} | grep ^step"));
        }
        job
    }

    fn pods(&self) -> impl Iterator<Item = String> {
        (0..self.size).map(|rank| format!("{}-{rank}", self.name))
    }

    /// Asserts that the job still makes steps and is not left profiling, and that it ends well when it is asked to.
    fn finish(self) -> Truth {
        let log = |rank| self.shared.path().join(format!("truth-{rank}"));
        let logs: Vec<PathBuf> = (0..self.size).map(log).collect();
        // Every rank has the pid 1, so each log is checked alone.
        for log in &logs {
            let steps = Truth::read(log).steps.len();
            wait_until("the rank goes on with profiling off", || {
                let truth = Truth::read(log);
                (truth.steps.len() > steps + 1 && !truth.is_profiling()).then_some(())
            });
        }
        // The pod may end, and take this command with it, before the command has returned.
        self.kubernetes
            .kubectl(&format!("exec {}-0 -- kill -USR1 1 || true", self.name));
        for pod in self.pods() {
            self.kubernetes.wait_for_phase(&pod, "Succeeded");
        }
        Truth::read_all(&logs)
    }
}

/// The name of the DaemonSet's pod on a node.
fn our_pod(kubernetes: &Kubernetes, node: &str) -> String {
    let arguments = format!(
        "-n npu-trace get pods --field-selector spec.nodeName={node} -o jsonpath={{..metadata.name}}"
    );
    kubernetes.kubectl(&arguments).trim().into()
}
