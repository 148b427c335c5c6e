//! HCCL's rank table: a JSON file that gives each device of each server its rank.

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::environment::Environment;
use super::process::Process;

/// The variables that name a rank table.
pub const VARIABLES: [&str; 2] = ["RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH"];
const MAX_BYTES: u64 = 32 << 20;

/// The rank that the process's rank table gives to its device. Returns `None` if the process has no table.
pub fn rank_of(process: &Process, environment: &Environment, device: Option<u32>) -> Result<Option<u32>> {
    let Some(name) = VARIABLES.iter().find_map(|variable| environment.get(variable)) else {
        return Ok(None);
    };
    let path = fs::read_link(process.path("cwd")).unwrap_or_default().join(name);
    let rank = read_rank(process, &path, device)
        .with_context(|| format!("the rank table {} gives no rank", path.display()))?;
    Ok(Some(rank))
}

fn read_rank(process: &Process, path: &Path, device: Option<u32>) -> Result<u32> {
    let file = process.open_file(path).context("there is no such file")?;
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "it is larger than {} MiB",
        MAX_BYTES >> 20
    );
    let table = parse(&bytes)?;
    let routes = fs::read_to_string(process.path("net/fib_trie")).unwrap_or_default();
    let device = device.context("the process's device is not known")?;
    find_rank(&table, &own_addresses(&routes), device)
}

fn parse(bytes: &[u8]) -> Result<Value> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!text.trim().is_empty(), "it is empty");
    serde_json::from_str(&text).context("it is not JSON, which allows no comments and no trailing commas")
}

/// In the kernel's list of routes, each address is followed by a line that says what it is.
fn own_addresses(routes: &str) -> Vec<&str> {
    let pairs = routes
        .lines()
        .zip(routes.lines().skip(1))
        .filter(|(_, next)| next.contains("/32 host LOCAL"));
    pairs
        .filter_map(|(line, _)| line.split_whitespace().next_back())
        .collect()
}

fn find_rank(table: &Value, addresses: &[&str], device: u32) -> Result<u32> {
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.trim().parse().ok());
    let servers = table["server_list"]
        .as_array()
        .filter(|servers| !servers.is_empty())
        .context("it has no server_list")?;
    let is_ours = |server: &&Value| {
        let names = ["container_ip", "host_ip", "server_id"].map(|key| server[key].as_str());
        servers.len() == 1
            || names
                .iter()
                .flatten()
                .any(|name| addresses.contains(&name.trim()))
    };
    ensure!(
        servers.iter().any(|server| is_ours(&server)),
        "none of its servers has an address of this host"
    );
    let devices = servers
        .iter()
        .filter(is_ours)
        .filter_map(|server| server["device"].as_array())
        .flatten();
    let mut entries = devices.filter(|entry| number(&entry["device_id"]) == Some(device.into()));
    let entry = entries
        .next()
        .with_context(|| format!("this host's server has no device_id {device}"))?;
    ensure!(
        entries.next().is_none(),
        "this host has device_id {device} more than once"
    );
    let rank = number(&entry["rank_id"]).and_then(|rank| rank.try_into().ok());
    rank.with_context(|| format!("the rank_id of device {device} is no whole number"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_server_is_the_one_with_an_address_of_ours() {
        let server = |address, rank| json!({ "server_id": address, "device": [{ "device_id": "1", "rank_id": rank }] });
        let table = json!({ "server_list": [server("10.0.0.1", "1"), server("10.0.0.2", "9")] });
        let routes = "  |-- 10.0.0.1\n   /24 link UNICAST\n  |-- 10.0.0.2\n   /32 host LOCAL\n";

        assert_eq!(find_rank(&table, &own_addresses(routes), 1).unwrap(), 9);
        assert!(
            find_rank(&table, &own_addresses(routes), 2)
                .unwrap_err()
                .to_string()
                .contains("no device_id 2")
        );
        assert!(
            find_rank(&table, &[], 1)
                .unwrap_err()
                .to_string()
                .contains("none of its servers")
        );
    }
}
