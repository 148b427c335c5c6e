//! Opens a connection to the agent, and makes the first request on it.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::Diagnostic;
use tracer_common::control::{self, Hello, Reply, Request};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::channel::{Channel, Received};
use super::replies::text_before_nul;
use super::{exit, inject};
use crate::target::{Maps, Process};

const REPLY_TIMEOUT: Duration = Duration::from_secs(15);
/// The first message is the agent's hello, or this many bytes of the dynamic loader's error.
const FIRST_MESSAGE_BYTES: usize = 512;

/// Nothing may be loaded into a job that has begun to exit.
pub fn ensure_not_exiting(process: &Process, maps: &Maps) -> Result<()> {
    ensure!(
        !exit::is_under_way(process, maps),
        Diagnostic::new("the job is exiting").with_advice("Attach to a job that is under way.")
    );
    Ok(())
}

/// Returns a channel to an agent that has said hello in our version of the protocol.
pub fn connect(process: &Process, maps: &Maps) -> Result<Channel> {
    ensure_not_exiting(process, maps)?;
    let channel = inject::connect_agent(process, maps)?;
    let mut message = [0; FIRST_MESSAGE_BYTES];
    let length = match channel.receive(&mut message) {
        Received::Message(length) => length,
        Received::Nothing => {
            bail!(
                Diagnostic::new("the job's dynamic loader stayed busy")
                    .with_advice("Attach again once the job has finished importing.")
            )
        }
        Received::End => bail!("the job could not load the agent"),
    };
    let Some((hello, _)) = Hello::read_from_prefix(&message[..length])
        .ok()
        .filter(|(hello, _)| hello.magic == control::MAGIC)
    else {
        // The loader's message begins with the descriptor's path, which tells a user nothing.
        let text = text_before_nul(&message);
        bail!(
            "the job could not load the agent: {}",
            text.split_once(": ").map_or(&*text, |(_, cause)| cause)
        );
    };
    ensure!(
        hello.version == control::VERSION,
        "the agent in the job speaks protocol {}, and this npu-trace {}",
        hello.version,
        control::VERSION
    );
    Ok(channel)
}

/// Sends a request with a file descriptor, and waits for the reply.
pub fn exchange(channel: &Channel, request: &Request, file: &impl AsFd) -> Result<Reply> {
    channel
        .send(request.as_bytes(), Some(file.as_fd()))
        .context("the agent has gone")?;
    channel.wait(REPLY_TIMEOUT);
    let mut reply = Reply::new_zeroed();
    channel.receive(reply.as_mut_bytes());
    ensure!(
        reply.outcome != 0,
        Diagnostic::new("the agent in the job does not answer")
            .with_advice("MSPTI may be stuck in an earlier capture. Try again later.")
    );
    Ok(reply)
}
