//! The DaemonSet's pods, with a script in the place of kubectl. The manifest is read by PyYAML.

use std::fs;
use std::process::Command;

use harness::{Host, Process, Tracer, require, settings};
use serde_json::{Value, json};

use crate::support::light_trainer;

fn pod_template(tracer: Tracer) -> Value {
    let script = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(sys.argv[1]))[1]))";
    let manifest = tracer.run().expect_status(0).stdout;
    let daemon_set = Process::output_of(Command::new(settings::python()).args(["-c", script, &manifest]));
    serde_json::from_str::<Value>(&daemon_set).unwrap()["spec"]["template"]["spec"].take()
}

/// The job has one pod, with the uid `job`, on node1. `exec` is the script for `kubectl exec`.
fn with_kubectl(arguments: &str, our_status: Value, exec: &str) -> Tracer {
    let list = |name: &str, status: Value| json!({ "items": [{ "metadata": { "name": name, "uid": name }, "spec": { "nodeName": "node1" }, "status": status }] });
    let script =
        format!("#!/bin/sh\ncase \"$*\" in exec*) {exec};; *name=npu-trace*) cat ours;; *) cat job;; esac\n");
    Tracer::new(arguments)
        .with_file("job", &list("job", json!({ "phase": "Running" })).to_string())
        .with_file("ours", &list("ours", our_status).to_string())
        .with_file("kubectl", &script)
        .under(&[
            "sh",
            "-c",
            r#"chmod +x kubectl; PATH="$PWD:$PATH" exec "$@""#,
            "sh",
        ])
}

#[test]
fn the_image_and_its_secrets_reach_every_container_as_text() {
    require!(Torch);
    let options =
        "--monitor --image 10.0.0.1:5000/os:1.10 --image-pull-secret 007 --image-pull-secret no --driver-dir";
    let pod = pod_template(Tracer::new(&format!("manifest {options}")).arg("/opt/a, b: #c"));

    let images: Vec<&Value> = pod["containers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|container| &container["image"])
        .collect();
    assert_eq!(images, ["10.0.0.1:5000/os:1.10"; 2]);
    assert_eq!(
        pod["imagePullSecrets"],
        json!([{ "name": "007" }, { "name": "no" }])
    );
    assert_eq!(pod["volumes"][0]["hostPath"]["path"], "/opt/a, b: #c");
    assert_eq!(pod["volumes"].as_array().unwrap().len(), 3);
    for wrong in [
        "--image=a\n  b",
        "--image=https://a/b",
        "--image=",
        "--image-pull-secret=A",
        "--driver-dir=a",
    ] {
        Tracer::new("manifest")
            .arg(wrong)
            .run()
            .expect_status(2)
            .expect_message("expected a");
    }
}

#[test]
fn a_pod_that_cannot_pull_its_image_is_named_with_the_reason_and_the_option() {
    let waiting = json!({ "reason": "ImagePullBackOff", "message": "Back-off pulling image" });
    let status = json!({ "phase": "Pending", "containerStatuses": [{ "state": { "waiting": waiting } }] });
    let outcome = with_kubectl("list --kube job=a", status, "exit 1")
        .run()
        .expect_status(1);
    outcome
        .expect_message("Pending: ImagePullBackOff: Back-off pulling image")
        .expect_message("manifest --image");
}

/// The node has the driver in its usual place. The pod's root lacks it, but for what the manifest mounts.
#[test]
fn a_pod_reads_the_devices_counters_through_the_nodes_driver() {
    require!(Root, Torch, Cluster);
    let node = Host::boot("node1");
    let job = light_trainer("").env("LOCAL_RANK", "0").inside(&node).start();
    let group = format!("/run/groups/{}/podjob", harness::now());
    node.run(&format!(
        "mkdir /run/groups /run/node; mount -t cgroup -o none,name=npu-trace-test groups /run/groups; mkdir -p {group}
         mkdir -p /run/node/usr/local/Ascend/driver/lib64
         cp -r '{}/Ascend/driver/lib64' /run/node/usr/local/Ascend/driver/lib64/driver",
        job.stand_in().root().display()
    ));
    fs::write(
        format!("/proc/{}/root{group}/cgroup.procs", node.first_pid()),
        job.process().child().to_string(),
    )
    .unwrap();

    let pod = pod_template(Tracer::new("manifest"));
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut start = String::from("set -e; mount -t tmpfs image /usr/local\n");
    for mount in items(&pod["containers"][0]["volumeMounts"]) {
        let volume = items(&pod["volumes"])
            .into_iter()
            .find(|volume| volume["name"] == mount["name"])
            .unwrap();
        let from = text(&volume["hostPath"]["path"]);
        let to = text(&mount["mountPath"]);
        assert_eq!(mount["readOnly"], true);
        start += &format!("mkdir -p {to}; mount --bind -r /run/node{from} {to}\n");
    }
    for variable in items(&pod["containers"][0]["env"]) {
        start += &format!(
            "export {}={}\n",
            text(&variable["name"]),
            text(&variable["value"])
        );
    }
    node.write("/run/pod", &format!("{start}exec sh\n"));
    let exec = format!(
        "exec nsenter -t {} -a unshare --mount sh /run/pod",
        node.first_pid()
    );
    let outcome = with_kubectl(
        "attach --kube job=a --npu-sys --iterations 6",
        json!({ "phase": "Running" }),
        &exec,
    )
    .run();
    job.finish();
    node.run(&format!("rmdir {group} $(dirname {group})"));

    let trace = outcome.expect_status(0).trace();
    assert!(
        trace.counters.keys().any(|name| name.contains("NPU temperature")),
        "{:?}",
        trace.counters.keys()
    );
}
