//! The request that monitors a host.

use std::sync::mpsc::Receiver;

use anyhow::Result;
use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{Notice, NoticeKind};

use super::{MonitorCommand, MonitorSettings};
use crate::worker::{Replies, Request};

/// With this much waiting for the connection, activity records are dropped.
const MAX_BACKLOG_BYTES: usize = 32 << 20;
/// Other messages still find room for a while after that.
const RESERVE_BYTES: usize = 4 << 20;

impl Request for MonitorSettings {
    const NAME: &str = "monitor";
    type Command = MonitorCommand;
    type Reply = MonitorMessage;

    fn run(self, commands: Receiver<MonitorCommand>, replies: Replies<MonitorMessage>) -> Result<()> {
        let host = self.filter.host.clone().unwrap_or_default();
        let mut has_dropped = false;
        super::run(self, &commands, &mut |message| {
            let reserve = if matches!(message, MonitorMessage::Records(..)) {
                0
            } else {
                RESERVE_BYTES
            };
            if replies.backlog_bytes() <= MAX_BACKLOG_BYTES + reserve {
                replies.send(message);
            } else if !has_dropped {
                has_dropped = true;
                replies.send(MonitorMessage::Notice(connection_too_slow(&host)));
            }
        })
    }
}

fn connection_too_slow(host: &str) -> Notice {
    Notice::warning(
        NoticeKind::SinkFailed,
        format!("the connection to {host} is losing data: it is too slow"),
    )
    .with_advice("The job and the other outputs go on, and it is tried again.")
}
