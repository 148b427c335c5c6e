//! Servers and jobs on Ray: finding their workers, and `hang` and `tensors` on them.

mod finding;
mod hang;
mod tensors;

use harness::{Host, Job, Tracer, settings};
use serde_json::Value;

const RAY_START: &str = "start --head --num-cpus 1 --include-dashboard false --disable-usage-stats \
    --object-store-memory 83886080 --node-ip-address 127.0.0.1";

/// A cluster of Ray that was started before its driver, ray_groups.py.
struct RayCluster {
    driver: Job,
    // The host is dropped last.
    host: Host,
}

impl RayCluster {
    fn start() -> Self {
        let host = Host::boot("node");
        for arguments in ["get-auth-token --generate", RAY_START] {
            let command = Job::program(settings::tool("ray/bin/ray"), arguments);
            command.offline(false).on_local_ray().inside(&host).spawn().wait();
        }
        let driver = Job::ray_driver("ray", "ray_groups.py").inside(&host).start();
        Self { driver, host }
    }
}

/// `pid` is that of a process that the test has started.
fn signal(pid: u32, signal: i32) {
    // SAFETY: `kill` touches no memory.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

/// The result of a command that puts no probe on the job.
#[track_caller]
fn result_of(command: &str, pid: u32) -> Value {
    Tracer::new(&format!("{command} --json --pid {pid}"))
        .run()
        .expect_status(0)
        .json()
}

/// Some fields of each entry of a list, with spaces between them.
fn rows(list: &Value, keys: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let row = |entry: &Value| {
        keys.iter()
            .map(|key| text(&entry[key]))
            .collect::<Vec<_>>()
            .join(" ")
    };
    list.as_array().unwrap().iter().map(row).collect()
}
