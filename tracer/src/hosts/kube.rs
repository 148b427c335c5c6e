//! Kubernetes: the job's pods show which nodes to trace, and the pods of our DaemonSet give access to those nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_analysis::model::{Diagnostic, NotRunning};

use super::destination::{Destination, Destinations, HostFailure, output_of, words};
use crate::os::Caller;
use crate::target::Scope;

const NAMESPACE: &str = "npu-trace";
/// The container that sleeps. A pod may also have the monitor's.
const CONTAINER: &str = "npu-trace";
const LABEL: &str = "app.kubernetes.io/name=npu-trace";
const DEPLOY_ADVICE: &str = "Deploy it with: npu-trace manifest | kubectl apply -f -";

/// A pod, as `kubectl get pods` describes it.
struct Pod {
    name: String,
    uid: String,
    /// Empty until the pod is scheduled.
    node: String,
    /// Why the pod is not running, or `None` if it is.
    problem: Option<String>,
}

/// A way onto each node that runs a pod that matches `selector`.
pub(super) fn destinations(
    selector: &str,
    namespace: Option<&str>,
    caller: &Caller,
    timeout: Duration,
) -> Result<Destinations> {
    let items = query_pods(selector, namespace, caller, timeout).context("cannot list the job's pods")?;
    let (job_pods, other_pods): (Vec<Pod>, Vec<Pod>) = items
        .iter()
        .filter_map(parse_pod)
        .partition(|pod| pod.problem.is_none());
    ensure!(
        !job_pods.is_empty(),
        NotRunning(why_none_runs(selector, &other_pods))
    );
    let mut uids_by_node: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for pod in job_pods {
        uids_by_node.entry(pod.node).or_default().push(pod.uid);
    }
    through_daemon_set(uids_by_node, caller, timeout)
}

/// A way onto each of these nodes, to the pods with these uids.
pub(super) fn through_daemon_set(
    uids_by_node: BTreeMap<String, Vec<String>>,
    caller: &Caller,
    timeout: Duration,
) -> Result<Destinations> {
    let items = query_pods(LABEL, Some(NAMESPACE), caller, timeout)
        .context("cannot list the pods of npu-trace's DaemonSet")?;
    let our_pods: Vec<Pod> = items.iter().filter_map(parse_our_pod).collect();
    ensure!(
        !our_pods.is_empty(),
        Diagnostic::new("npu-trace's DaemonSet is not running in this cluster").with_advice(DEPLOY_ADVICE)
    );

    let mut reachable = Vec::new();
    let mut failures = Vec::new();
    for (node, uids) in uids_by_node {
        // A running pod is preferred to one that has a problem.
        let our_pod = our_pods
            .iter()
            .filter(|pod| pod.node == node)
            .min_by_key(|pod| pod.problem.is_some());
        match our_pod {
            Some(pod) if pod.problem.is_none() => reachable.push(destination_through(pod, uids)),
            _ => failures.push(HostFailure {
                name: node,
                diagnostic: why_absent(our_pod.and_then(|pod| pod.problem.as_deref())),
            }),
        }
    }
    Ok(Destinations { reachable, failures })
}

/// The pods as `kubectl get pods` describes them.
pub(super) fn query_pods(
    selector: &str,
    namespace: Option<&str>,
    caller: &Caller,
    timeout: Duration,
) -> Result<Vec<Value>> {
    let mut command = words("kubectl get pods --output=json");
    command.push(format!("--selector={selector}"));
    command.extend(namespace.map(|namespace| format!("--namespace={namespace}")));
    let list: Value = serde_json::from_str(&output_of(&command, caller, timeout)?)?;
    Ok(list["items"].as_array().cloned().unwrap_or_default())
}

/// The way through one of our pods to the job's pods on the same node.
fn destination_through(our_pod: &Pod, job_uids: Vec<String>) -> Destination {
    let name = &our_pod.name;
    Destination {
        name: our_pod.node.clone(),
        command: words(&format!(
            "kubectl exec --stdin --namespace={NAMESPACE} --container={CONTAINER} {name} -- sh"
        )),
        scope: Scope::Pods(job_uids),
        host_name: Some(our_pod.node.clone()),
        advice: format!("Check that `kubectl -n {NAMESPACE} exec {name} -- true` works."),
        is_ssh: false,
    }
}

/// The diagnostic for a selector that matches only these pods, which do not run.
fn why_none_runs(selector: &str, pods: &[Pod]) -> Diagnostic {
    let text = format!("no running pod matches {selector}");
    match pods
        .iter()
        .find_map(|pod| Some((&pod.name, pod.problem.as_ref()?)))
    {
        Some((name, problem)) => Diagnostic::new(format!("{text} ({name} is {problem})"))
            .with_advice("If the job has failed, `npu-trace postmortem` with the same --kube says why."),
        None => Diagnostic::new(text)
            .with_advice("`kubectl get pods --show-labels` shows the labels. Is --namespace right?"),
    }
}

/// The diagnostic for a node on which our pod is missing, or has this problem.
fn why_absent(problem: Option<&str>) -> Diagnostic {
    let advice = if problem.is_some_and(|problem| problem.contains("Image")) {
        "Name an image that the nodes can pull: npu-trace manifest --image IMAGE | kubectl apply -f -\n\
         If its registry needs a login, add --image-pull-secret."
            .into()
    } else {
        format!("See why with: kubectl -n {NAMESPACE} describe pods")
    };
    let cause = problem.map(|problem| format!(" ({problem})")).unwrap_or_default();
    Diagnostic::new(format!("no pod of npu-trace's DaemonSet runs on it{cause}")).with_advice(advice)
}

fn parse_pod(item: &Value) -> Option<Pod> {
    let text = |pointer| item.pointer(pointer)?.as_str().map(String::from);
    Some(Pod {
        name: text("/metadata/name")?,
        uid: text("/metadata/uid")?,
        node: text("/spec/nodeName").unwrap_or_default(),
        problem: (item["status"]["phase"] != "Running").then(|| describe(&item["status"])),
    })
}

/// A pod's phase does not say whether one can exec into one of its containers, so that container's own state decides.
fn parse_our_pod(item: &Value) -> Option<Pod> {
    let mut pod = parse_pod(item)?;
    let status = &item["status"];
    if item["metadata"]["deletionTimestamp"].is_string() {
        pod.problem = Some("Terminating".into());
    } else if let Some(container) = containers(status).find(|container| container["name"] == CONTAINER) {
        pod.problem = container["state"]["running"].is_null().then(|| describe(status));
    }
    Some(pod)
}

fn containers(status: &Value) -> impl Iterator<Item = &Value> {
    status["containerStatuses"].as_array().into_iter().flatten()
}

/// The phase and its reason, which comes from a container that does not run, and otherwise from the pod's own status.
fn describe(status: &Value) -> String {
    let phase = status["phase"].as_str().unwrap_or("Unknown");
    let mut states = containers(status)
        .flat_map(|container| [&container["state"]["waiting"], &container["state"]["terminated"]])
        .chain([status]);
    let state = states
        .find(|state| state["reason"].is_string())
        .unwrap_or(&Value::Null);
    let parts = [Some(phase), state["reason"].as_str(), state["message"].as_str()];
    let parts: Vec<&str> = parts.into_iter().flatten().collect();
    parts.join(": ").replace('\n', " ")
}
