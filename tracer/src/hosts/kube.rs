//! Kubernetes: the job's pods say which nodes, and the pods of our DaemonSet are the way onto them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_analysis::model::Diagnostic;

use super::destination::{Destination, Destinations, HostFailure, output_of, words};
use crate::os::Caller;
use crate::target::Scope;

const NAMESPACE: &str = "npu-trace";
const LABEL: &str = "app.kubernetes.io/name=npu-trace";
const DEPLOY: &str = "Deploy it with: npu-trace manifest | kubectl apply -f -";

struct Pod {
    name: String,
    uid: String,
    /// Empty until it is scheduled.
    node: String,
    /// Why it is not running.
    trouble: Option<String>,
}

pub fn destinations(
    selector: &str,
    namespace: Option<&str>,
    caller: &Caller,
    timeout: Duration,
) -> Result<Destinations> {
    let list = |selector: &str, namespace: Option<&str>| {
        let mut command = words("kubectl get pods --output=json");
        command.push(format!("--selector={selector}"));
        command.extend(namespace.map(|namespace| format!("--namespace={namespace}")));
        let list: Value = serde_json::from_str(&output_of(&command, caller, timeout)?)?;
        anyhow::Ok(
            list["items"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(pod)
                .collect::<Vec<_>>(),
        )
    };
    let mut pods = list(selector, namespace).context("cannot list the job's pods")?;
    pods.retain(|pod| pod.trouble.is_none());
    ensure!(
        !pods.is_empty(),
        Diagnostic::new(format!("no running pod matches {selector}"))
            .with_advice("`kubectl get pods --show-labels` shows the labels. Is --namespace right?")
    );
    let ours = list(LABEL, Some(NAMESPACE)).context("cannot list the pods of npu-trace's DaemonSet")?;
    ensure!(
        !ours.is_empty(),
        Diagnostic::new("npu-trace's DaemonSet is not running in this cluster").with_advice(DEPLOY)
    );

    let mut by_node: BTreeMap<String, Vec<String>> = BTreeMap::new();
    pods.into_iter()
        .for_each(|pod| by_node.entry(pod.node).or_default().push(pod.uid));
    let (mut destinations, mut failures) = (Vec::new(), Vec::new());
    for (node, uids) in by_node {
        let ours_there = ours
            .iter()
            .filter(|pod| pod.node == node)
            .min_by_key(|pod| pod.trouble.is_some());
        let Some(Pod {
            name, trouble: None, ..
        }) = ours_there
        else {
            let diagnostic = why_absent(ours_there.and_then(|pod| pod.trouble.as_deref()));
            failures.push(HostFailure {
                name: node,
                diagnostic,
            });
            continue;
        };
        destinations.push(Destination {
            command: words(&format!(
                "kubectl exec --stdin --namespace={NAMESPACE} {name} -- sh"
            )),
            scope: Scope::Pods(uids),
            host_name: Some(node.clone()),
            remedy: format!("Check that `kubectl -n {NAMESPACE} exec {name} -- true` works."),
            is_ssh: false,
            name: node,
        });
    }
    Ok(Destinations {
        reachable: destinations,
        failures,
    })
}

fn why_absent(trouble: Option<&str>) -> Diagnostic {
    let remedy = if trouble.is_some_and(|trouble| trouble.contains("Image")) {
        "Name an image that the nodes can pull: npu-trace manifest --image IMAGE | kubectl apply -f -\n\
         If its registry needs a login, add --image-pull-secret."
            .into()
    } else {
        format!("See why with: kubectl -n {NAMESPACE} describe pods")
    };
    let cause = trouble.map(|trouble| format!(" ({trouble})")).unwrap_or_default();
    Diagnostic::new(format!("no pod of npu-trace's DaemonSet runs on it{cause}")).with_advice(remedy)
}

fn pod(item: &Value) -> Option<Pod> {
    let text = |pointer| item.pointer(pointer)?.as_str().map(String::from);
    Some(Pod {
        name: text("/metadata/name")?,
        uid: text("/metadata/uid")?,
        node: text("/spec/nodeName").unwrap_or_default(),
        trouble: trouble(&item["status"]),
    })
}

/// A container that waits says most, and then the pod's own status.
fn trouble(status: &Value) -> Option<String> {
    let phase = status["phase"].as_str().unwrap_or("Unknown");
    let containers = status["containerStatuses"].as_array().into_iter().flatten();
    let mut states = containers
        .map(|container| &container["state"]["waiting"])
        .chain([status]);
    let state = states
        .find(|state| state["reason"].is_string())
        .unwrap_or(&Value::Null);
    let parts = [Some(phase), state["reason"].as_str(), state["message"].as_str()];
    (phase != "Running").then(|| {
        parts
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(": ")
            .replace('\n', " ")
    })
}
