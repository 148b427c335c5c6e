//! What Kubernetes remembers of a job's pods, also of those that have ended.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_analysis::model::Diagnostic;

use super::kube;
use crate::os::Caller;

/// A pod that has been given to a node.
pub struct JobPod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub node: String,
    /// Its IP addresses, which are the node's if it uses the node's network.
    pub addresses: Vec<String>,
    pub containers: Vec<Container>,
}

/// One container of a pod.
pub struct Container {
    /// The variables that have plain values.
    pub variables: HashMap<String, String>,
    /// The node's folders in it: the path inside, and the path on the node. Outer ones come first.
    pub host_mounts: Vec<(PathBuf, PathBuf)>,
}

/// The pods that match `selector`.
pub fn list(selector: &str, namespace: Option<&str>, timeout: Duration) -> Result<Vec<JobPod>> {
    let items = kube::query_pods(selector, namespace, &Caller::find(), timeout)
        .context("cannot list the job's pods")?;
    let pods: Vec<JobPod> = items.iter().filter_map(parse_pod).collect();
    ensure!(
        !pods.is_empty(),
        Diagnostic::new(format!("no pod on a node matches {selector}")).with_advice(
            "The logs of a pod that was deleted are gone. `kubectl get pods --show-labels` shows the labels. \
             Is --namespace right?"
        )
    );
    Ok(pods)
}

fn text(item: &Value, pointer: &str) -> Option<String> {
    item.pointer(pointer)?.as_str().map(String::from)
}

fn items<'a>(item: &'a Value, pointer: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    item.pointer(pointer)
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
}

fn parse_pod(pod: &Value) -> Option<JobPod> {
    let host_mount = |mount: &Value| {
        let volume = items(pod, "/spec/volumes").find(|volume| volume["name"] == mount["name"])?;
        let outside =
            PathBuf::from(text(volume, "/hostPath/path")?).join(text(mount, "/subPath").unwrap_or_default());
        Some((PathBuf::from(text(mount, "/mountPath")?), outside))
    };
    let parse_container = |container: &Value| {
        let variables = items(container, "/env")
            .filter_map(|variable| text(variable, "/name").zip(text(variable, "/value")));
        let mut host_mounts: Vec<_> = items(container, "/volumeMounts").filter_map(host_mount).collect();
        host_mounts.sort();
        Container {
            variables: variables.collect(),
            host_mounts,
        }
    };
    Some(JobPod {
        namespace: text(pod, "/metadata/namespace")?,
        name: text(pod, "/metadata/name")?,
        uid: text(pod, "/metadata/uid")?,
        node: text(pod, "/spec/nodeName")?,
        addresses: items(pod, "/status/podIPs")
            .filter_map(|entry| text(entry, "/ip"))
            .collect(),
        containers: items(pod, "/spec/containers").map(parse_container).collect(),
    })
}
