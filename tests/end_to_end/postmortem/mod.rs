//! `postmortem`, and what `monitor` and `hang` take from the same logs.

mod command;
mod hosts;
mod kube;
mod live_logs;
mod torch;

use serde_json::Value;

const WORLD: &str = "10.77.0.1%eth0_60000_0_1780000000000000";

/// The verdict, the cause and the culprits' ranks in one line, such as `found signal [1]`.
fn verdict(result: &Value) -> String {
    let culprits = result["culprits"].as_array().unwrap().iter();
    let ranks = Value::from_iter(culprits.map(|culprit| culprit["rank"].clone()));
    format!("{} {} {ranks}", result["verdict"], result["cause"]).replace('"', "")
}

/// A line of CANN's log, at this host's present time.
fn cann_line(level: &str, pid: u32, message: &str) -> String {
    let time = harness::Process::output_of(std::process::Command::new("date").arg("+%F-%T"));
    format!(
        "[{level}] HCCL({pid},python3):{}.000.000 [source.cc:1] [{pid}]{message}\n",
        time.trim()
    )
}

/// The line in which a rank of a job with two ranks on each node says who it is.
fn set_up_line(rank: u32, size: u32, pid: u32) -> String {
    let (node, device) = (1 + rank / 2, rank % 2);
    let message = format!(
        "SetupAgent rankNum[{size}], rank[{rank}], rootInfo identifier[{WORLD}], server[10.77.0.{node}%eth0], \
         logicDevId[{device}], phydevId[{device}], deviceIp[198.51.100.{rank}]"
    );
    cann_line("INFO", pid, &message)
}

/// The name and the text of a rank's plog, in a job of four ranks in a ring that waits for rank 3.
fn plog_of_ring(rank: u32) -> (String, String) {
    let pid = 100 + rank;
    let mut text = set_up_line(rank, 4, pid);
    if rank != 3 {
        text += &cann_line(
            "ERROR",
            pid,
            &format!("Task run failed, base information is tag[AllReduce_{WORLD}], index[7]."),
        );
        text += &cann_line(
            "ERROR",
            pid,
            &format!("Task run failed, para information is remote rank:[{}].", rank + 1),
        );
    }
    (format!("plog-{pid}_20260101000000000.log"), text)
}

/// Puts these ranks' logs into a folder of a host.
pub fn write_logs(host: &harness::Host, folder: &str, ranks: impl Iterator<Item = u32>) {
    host.run(&format!("mkdir -p {folder}/debug/plog"));
    for (name, text) in ranks.map(plog_of_ring) {
        host.write(format!("{folder}/debug/plog/{name}"), &text);
    }
}
