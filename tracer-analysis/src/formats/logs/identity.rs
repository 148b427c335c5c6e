//! The lines in which CANN says who a process is.

use super::fields::{address, number, rank, value};
use crate::model::Names;
use crate::model::logs::{LogTime, Membership, ProcessLog};

const GROUP_SIZE: [&str; 5] = ["rankNum[", "ranks[", "totalRanks[", "nRanks[", "rankSize["];
const PHYSICAL_ID: [&str; 3] = ["phydevId[", "devPhyId[", "devicePhyId["];
const LOGICAL_ID: [&str; 3] = ["logicDevId[", "deviceLogicId[", "devLogicId["];
/// The communicator of a job that a rank table sets up.
const WORLD_GROUP: &str = "hccl_world_group";

/// Reads the lines about one process. The current wording spreads a communicator over two lines.
#[derive(Default)]
pub struct IdentityReader {
    announced: Option<Membership>,
}

impl IdentityReader {
    /// What the message says about its process, if it says anything.
    pub fn read(&mut self, message: &str, time: LogTime, names: &mut Names) -> Option<ProcessLog> {
        let mut process = ProcessLog::default();
        if message.contains("Listen on ip") {
            if !message.contains("[HostNet") {
                process.add_address(address(message, &["ip["])?);
            }
            read_device(message, &mut process);
        } else if message.contains("HCCL_CONNECT_TIMEOUT") {
            process.connect_timeout = timeout(message);
            process.started_at = Some(time);
        } else if message.contains("HCCL_EXEC_TIMEOUT") {
            process.exec_timeout = timeout(message);
        } else if message.contains("HcclCommResume") && message.contains("success") {
            process.recovered_at = Some(time);
        } else if message.contains("TLS SWITCH") {
            process.uses_tls = number::<u32>(message, &["TLS SWITCH ("]).map(|switch| switch != 0);
        } else if message.contains("Communicator Key Info") {
            self.announced = Some(Membership {
                group: names.get(value(message, &["identifier["])?),
                rank: 0,
                size: rank(message, &GROUP_SIZE),
                set_up_at: Some(time),
            });
        } else if message.contains("LocalRank Key Info") {
            let rank = rank(message, &["userRank["])?;
            let membership = self.announced.take().map(|group| Membership { rank, ..group });
            process.groups.extend(membership);
            process.server = address(message, &["server[", "hostIp["]).map(|server| names.get(server));
            read_device(message, &mut process);
        } else {
            read_communicator(message, time, names, &mut process)?;
        }
        Some(process)
    }
}

fn timeout(message: &str) -> Option<LogTime> {
    number::<u32>(message, &["to [", "timeOut["]).map(LogTime::from)
}

fn read_device(message: &str, process: &mut ProcessLog) {
    process.device = rank(message, &PHYSICAL_ID);
    process.logical_device = rank(message, &LOGICAL_ID);
    if let Some(address) = address(message, &["deviceIp[", "eid["]) {
        process.add_address(address);
    }
}

/// `host ip[]` is the root's address, and not that of the process.
fn read_communicator(
    message: &str,
    time: LogTime,
    names: &mut Names,
    process: &mut ProcessLog,
) -> Option<()> {
    let size = rank(message, &GROUP_SIZE).filter(|size| *size > 0)?;
    let own_rank = rank(message, &["rank[", "rankId["]).filter(|rank| *rank < size)?;
    let is_from_rank_table = message.contains("hcom init by");
    let group = value(message, &["identifier["]).or(is_from_rank_table.then_some(WORLD_GROUP))?;
    let has_met_the_others = message.contains("SetupAgent") || message.contains(" success");
    process.groups.push(Membership {
        group: names.get(group),
        rank: own_rank,
        size: Some(size),
        set_up_at: has_met_the_others.then_some(time),
    });
    process.server = address(message, &["server[", "serverId["]).map(|server| names.get(server));
    read_device(message, process);
    if is_from_rank_table {
        process.device = rank(message, &["device["]);
    }
    Some(())
}
