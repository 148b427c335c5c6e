//! The DaemonSet's pods, with a script in the place of kubectl. The manifest is read by PyYAML.

use std::process::Command;

use harness::{Process, Tracer, require, settings};
use serde_json::{Value, json};

fn pod_template(tracer: Tracer) -> Value {
    let script = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(sys.argv[1]))[1]))";
    let manifest = tracer.run().expect_status(0).stdout;
    let daemon_set = Process::output_of(Command::new(settings::python()).args(["-c", script, &manifest]));
    serde_json::from_str::<Value>(&daemon_set).unwrap()["spec"]["template"]["spec"].take()
}

/// The job has one pod, with the uid `job`, on node1.
fn with_kubectl(arguments: &str, our_status: Value) -> Tracer {
    let list = |name: &str, status: Value| json!({ "items": [{ "metadata": { "name": name, "uid": name }, "spec": { "nodeName": "node1" }, "status": status }] });
    let script = "#!/bin/sh\ncase \"$*\" in exec*) exit 1;; *name=npu-trace*) cat ours;; *) cat job;; esac\n";
    Tracer::new(arguments)
        .with_file("job", &list("job", json!({ "phase": "Running" })).to_string())
        .with_file("ours", &list("ours", our_status).to_string())
        .with_file("kubectl", script)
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
    assert_eq!(pod["volumes"].as_array().unwrap().len(), 4);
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
    let outcome = with_kubectl("list --kube job=a", status).run().expect_status(1);
    outcome
        .expect_message("Pending: ImagePullBackOff: Back-off pulling image")
        .expect_message("manifest --image");
}

#[test]
fn a_running_pod_whose_container_does_not_run_is_named_with_the_reason() {
    let container = json!({ "name": "npu-trace", "state": { "waiting": { "reason": "CrashLoopBackOff" } } });
    let status = json!({ "phase": "Running", "containerStatuses": [container] });
    with_kubectl("list --kube job=a", status)
        .run()
        .expect_status(1)
        .expect_message("runs on it (Running: CrashLoopBackOff)");
}
