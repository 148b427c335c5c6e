//! Hosts whose workers are scripts in memory. They speak the real protocol, so commands can be tested on them.

use std::time::Duration;

use serde::Serialize;
use serde_json::value::to_raw_value;
use tokio::io::{self, AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tracer_analysis::model::{Rank, Time};

use super::connection::Connection;
use super::destination::Destination;
use super::{Host, Hosts};
use crate::os::Clock;
use crate::target::{Scope, Trainer};
use crate::worker::Request;
use crate::worker::discover::{Discover, Discovered};
use crate::worker::protocol::{self, FromWorker, ToWorker};

/// What a host's worker does.
pub struct Script {
    /// How far its clock is ahead of ours.
    pub skew: Time,
    /// Its answer to any request but `Discover`. With `None` it stays silent from then on.
    pub replies: Option<Vec<FromWorker>>,
}

impl Script {
    /// Answers each request with these replies, and is done.
    pub fn replying(replies: &[impl Serialize]) -> Self {
        let replies = replies
            .iter()
            .map(|reply| FromWorker::Reply(to_raw_value(reply).unwrap()));
        Self {
            skew: 0,
            replies: Some(replies.chain([FromWorker::Done]).collect()),
        }
    }
}

/// The one trainer of host `nodeN`, which is rank N.
pub fn trainer(index: usize) -> Trainer {
    let rank = Rank {
        rank: index as u32,
        host: format!("node{index}"),
        pid: 100,
        ..Rank::default()
    };
    Trainer::for_tests(rank)
}

/// Connects to a host for each script. A silent one is lost after a fifth of a second.
pub fn hosts(scripts: Vec<Script>) -> Hosts {
    let connect = |index: usize, script: Script| {
        let to = destination(index);
        async move {
            let timeout = Duration::from_secs(60);
            let silence_timeout = if script.replies.is_some() {
                timeout
            } else {
                Duration::from_millis(200)
            };
            let (ours, theirs) = io::duplex(1 << 16);
            tokio::spawn(serve(theirs, index, script));
            let (stdout, stdin) = io::split(ours);
            let mut host = Host::remote(
                &to,
                Connection::over(stdin, stdout, io::empty()),
                timeout,
                timeout,
            )
            .await?;
            host.silence_timeout = silence_timeout;
            Ok(host)
        }
    };
    let connecting = scripts
        .into_iter()
        .enumerate()
        .map(|(index, script)| (destination(index).name, connect(index, script)));
    Hosts::gather(connecting, |_| {}).unwrap()
}

fn destination(index: usize) -> Destination {
    Destination {
        name: format!("node{index}"),
        command: Vec::new(),
        scope: Scope::Host,
        host_name: None,
        advice: String::new(),
        is_ssh: false,
    }
}

async fn serve(stream: DuplexStream, index: usize, script: Script) -> io::Result<()> {
    let (input, mut output) = io::split(stream);
    let mut lines = BufReader::new(input).lines();
    let encode = |messages: &[FromWorker]| messages.iter().flat_map(protocol::line).collect::<Vec<u8>>();
    while let Some(line) = lines.next_line().await? {
        let answer = match serde_json::from_str(&line)? {
            ToWorker::Ping => encode(&[FromWorker::Time(Clock::start().now() + script.skew)]),
            ToWorker::Start { name, .. } if name == Discover::NAME => {
                let host_name = format!("node{index}");
                let discovered = Discovered {
                    host_name,
                    boot_id: String::new(),
                    trainers: vec![trainer(index)],
                };
                encode(&[FromWorker::Reply(to_raw_value(&discovered)?), FromWorker::Done])
            }
            ToWorker::Start { .. } => encode(script.replies.as_deref().unwrap_or_default()),
            ToWorker::Heartbeat | ToWorker::Command(_) => continue,
        };
        output.write_all(&answer).await?;
    }
    Ok(())
}
