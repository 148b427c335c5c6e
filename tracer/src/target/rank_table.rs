//! HCCL's rank table: a JSON file that gives each device of each server its rank.

use std::fs;
use std::io::Read;
use std::path::Path;

use serde_json::Value;

use super::{Environment, Process};

pub const VARIABLES: [&str; 2] = ["RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH"];
const MAX_BYTES: u64 = 32 << 20;

pub fn rank_of(process: &Process, environment: &Environment, device: u32) -> Option<u32> {
    let name = VARIABLES.iter().find_map(|variable| environment.get(variable))?;
    let path = fs::read_link(process.path("cwd")).ok()?.join(Path::new(name));
    let mut bytes = Vec::new();
    process.open_file(&path)?.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    let routes = fs::read_to_string(process.path("net/fib_trie")).unwrap_or_default();
    look_up(&serde_json::from_slice(&bytes).ok()?, &own_addresses(&routes), device)
}

/// In the kernel's list of routes, each address is followed by a line that says what it is.
fn own_addresses(routes: &str) -> Vec<&str> {
    let pairs =
        routes.lines().zip(routes.lines().skip(1)).filter(|(_, next)| next.contains("/32 host LOCAL"));
    pairs.filter_map(|(line, _)| line.split_whitespace().next_back()).collect()
}

fn look_up(table: &Value, addresses: &[&str], device: u32) -> Option<u32> {
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
    let servers = table["server_list"].as_array()?;
    let is_ours = |server: &&Value| {
        let names = ["container_ip", "host_ip", "server_id"].map(|key| server[key].as_str());
        servers.len() == 1 || names.iter().flatten().any(|name| addresses.contains(name))
    };
    let devices = servers.iter().filter(is_ours).filter_map(|server| server["device"].as_array()).flatten();
    let mut entries = devices.filter(|entry| number(&entry["device_id"]) == Some(device.into()));
    let entry = entries.next().filter(|_| entries.next().is_none())?;
    number(&entry["rank_id"])?.try_into().ok()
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

        assert_eq!(look_up(&table, &own_addresses(routes), 1), Some(9));
        assert_eq!(look_up(&table, &own_addresses(routes), 2), None);
        assert_eq!(look_up(&table, &[], 1), None);
    }
}
