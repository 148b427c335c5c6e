//! Kubernetes: the job's pods say which nodes, and the pods of our DaemonSet are the way onto them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::engine::{Destination, Destinations, output_of, words};
use crate::caller::Caller;
use crate::target::Scope;

const NAMESPACE: &str = "npu-trace";
const LABEL: &str = "app.kubernetes.io/name=npu-trace";
const DEPLOY: &str = "Deploy it with: npu-trace manifest | kubectl apply -f -";

struct Pod {
    name: String,
    uid: String,
    node: String,
}

pub fn manifest(with_monitor: bool) -> String {
    let monitor = if with_monitor { include_str!("../../../deploy/monitor-container.yaml") } else { "" };
    format!("{}{monitor}", include_str!("../../../deploy/daemonset.yaml"))
}

pub fn destinations(
    selector: &str,
    namespace: Option<&str>,
    caller: &Caller,
    timeout: Duration,
) -> Result<Destinations> {
    let running = |selector: &str, namespace: Option<&str>| {
        let mut command = words("kubectl get pods --output=json --field-selector=status.phase=Running");
        command.push(format!("--selector={selector}"));
        command.extend(namespace.map(|namespace| format!("--namespace={namespace}")));
        let list: Value = serde_json::from_str(&output_of(&command, caller, timeout)?)?;
        anyhow::Ok(list["items"].as_array().into_iter().flatten().filter_map(pod).collect::<Vec<_>>())
    };
    let pods = running(selector, namespace).context("cannot list the job's pods")?;
    ensure!(
        !pods.is_empty(),
        "no running pod matches {selector}\n`kubectl get pods --show-labels` shows the labels. Is --namespace right?"
    );
    let ours = running(LABEL, Some(NAMESPACE)).context("cannot list the pods of npu-trace's DaemonSet")?;
    ensure!(!ours.is_empty(), "npu-trace's DaemonSet is not running in this cluster\n{DEPLOY}");

    let mut by_node: BTreeMap<String, Vec<String>> = BTreeMap::new();
    pods.into_iter().for_each(|pod| by_node.entry(pod.node).or_default().push(pod.uid));
    let (mut destinations, mut failures) = (Vec::new(), Vec::new());
    for (node, uids) in by_node {
        let Some(Pod { name, .. }) = ours.iter().find(|pod| pod.node == node) else {
            let remedy = format!("See why with: kubectl -n {NAMESPACE} get pods -o wide");
            failures.push((node, format!("no pod of npu-trace's DaemonSet runs on it\n{remedy}")));
            continue;
        };
        destinations.push(Destination {
            command: words(&format!("kubectl exec --stdin --namespace={NAMESPACE} {name} -- sh")),
            scope: Scope::Pods(uids),
            host_name: Some(node.clone()),
            remedy: format!("Check that `kubectl -n {NAMESPACE} exec {name} -- true` works."),
            name: node,
        });
    }
    Ok((destinations, failures))
}

fn pod(item: &Value) -> Option<Pod> {
    let text = |pointer| item.pointer(pointer)?.as_str().map(String::from);
    Some(Pod { name: text("/metadata/name")?, uid: text("/metadata/uid")?, node: text("/spec/nodeName")? })
}
