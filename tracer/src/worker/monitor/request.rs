//! The request that monitors a host.

use std::sync::mpsc::Receiver;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{Notice, NoticeKind};

use super::host_monitor;
use super::settings::{MonitorCommand, MonitorSettings};
use crate::worker::{Replies, Request};

/// With this much waiting for the connection, activity records are dropped.
const MAX_BACKLOG_BYTES_FOR_RECORDS: usize = 32 << 20;
/// Other messages still find room for a while after that.
const MAX_BACKLOG_BYTES: usize = 36 << 20;

/// The request to monitor a host's trainers until it is stopped.
#[derive(Deserialize, Serialize)]
pub struct MonitorHost {
    pub settings: MonitorSettings,
}

impl Request for MonitorHost {
    const NAME: &str = "monitor";
    type Command = MonitorCommand;
    type Reply = MonitorMessage;

    fn run(self, commands: Receiver<MonitorCommand>, replies: Replies<MonitorMessage>) -> Result<()> {
        let host = self.settings.filter.host.clone().unwrap_or_default();
        let mut has_dropped = false;
        host_monitor::run(self.settings, &commands, &mut |message| {
            let max_backlog = match message {
                MonitorMessage::Records(..) => MAX_BACKLOG_BYTES_FOR_RECORDS,
                _ => MAX_BACKLOG_BYTES,
            };
            if replies.backlog_bytes() <= max_backlog {
                replies.send(message);
            } else if !has_dropped {
                has_dropped = true;
                replies.send(MonitorMessage::Notice(connection_too_slow(&host)));
            }
        })
    }
}

fn connection_too_slow(host: &str) -> Notice {
    let text = format!("the connection to {host} is losing data: it is too slow");
    Notice::warning(NoticeKind::SinkFailed, text)
        .with_advice("The job and the other outputs go on, and it is tried again.")
}
