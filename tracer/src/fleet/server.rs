//! The far end of a connection. It exits as soon as the near end is gone or silent, which leaves the job as it was.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::protocol::{self, BEAT, Reply, Request, SILENCE};
use crate::capture::{Options, Order, Report};
use crate::error::describe;
use crate::monitor::Command;
use crate::recording::{Desk, Recorder};
use crate::sources::Clock;
use crate::target::{Scope, Trainer, discovery, identity};
use crate::team::{Observer, Team, local};
use crate::tensors::relay;
use crate::timeline::{Ending, Notice, Provenance};
use crate::{doctor, hang};

const DATA_BYTES: usize = 48 << 10;

/// Nothing on this thread waits for the connection to take output, so that silence is always noticed.
pub fn serve() -> Result<()> {
    let (replies, outbox) = mpsc::channel();
    thread::spawn(move || {
        send(&Reply::Beat)?;
        loop {
            match outbox.recv_timeout(BEAT) {
                Ok(reply) => send(&reply)?,
                Err(RecvTimeoutError::Timeout) => send(&Reply::Beat)?,
                Err(RecvTimeoutError::Disconnected) => return io::Result::Ok(()),
            }
        }
    });
    let (lines, inbox) = mpsc::channel();
    thread::spawn(move || io::stdin().lines().map_while(Result::ok).try_for_each(|line| lines.send(line)));

    let (mut orders, mut steering): (Vec<Sender<Order>>, Option<Sender<Command>>) = Default::default();
    let mut relays = Vec::new();
    while let Ok(line) = inbox.recv_timeout(SILENCE) {
        match serde_json::from_str(&line).context("this command is for another npu-trace to call")? {
            Request::Beat => {}
            Request::Time => _ = replies.send(Reply::Time(Clock::start().now())),
            Request::Survey { scope, host_name } => answer(&replies, move || survey(&scope, host_name)),
            Request::Examine { trainers, options, capture } => answer(&replies, move || {
                Ok(Reply::Checks(doctor::examine(&trainers, &options, capture.then_some(&mut Unobserved))))
            }),
            Request::Look(trainers) => answer(&replies, move || Ok(Reply::Look(hang::look(&trainers)))),
            Request::Capture { trainers, options, provenance, max_bytes } => {
                match capture(&trainers, &options, &provenance, max_bytes, &replies) {
                    Ok(senders) => orders = senders,
                    Err(error) => _ = replies.send(Reply::Error(describe(&error))),
                }
            }
            Request::Order(member, order) => _ = orders.get(member).map(|sender| sender.send(order)),
            Request::Monitor(settings) => {
                let (sender, commands) = mpsc::channel();
                steering = Some(sender);
                answer(&replies, move || super::monitor::serve(*settings, &commands).map(|()| Reply::Done));
            }
            Request::Tensors(trainers) => {
                for (member, trainer) in trainers.iter().enumerate() {
                    let replies = replies.clone();
                    relays.push(relay::start(trainer, move |word| {
                        drop(replies.send(Reply::Word(member, word)))
                    })?);
                }
            }
            Request::TensorOrder(member, order) => _ = relays.get(member).map(|sender| sender.send(order)),
            Request::Steer(command) => _ = steering.as_ref().map(|sender| sender.send(command)),
        }
    }
    Ok(())
}

pub(super) fn send(reply: &Reply) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(&protocol::line(reply)).and_then(|()| out.flush())
}

fn answer(replies: &Sender<Reply>, work: impl FnOnce() -> Result<Reply> + Send + 'static) {
    let replies = replies.clone();
    thread::spawn(move || _ = replies.send(work().unwrap_or_else(|error| Reply::Error(describe(&error)))));
}

fn survey(scope: &Scope, host_name: Option<String>) -> Result<Reply> {
    let (host, mut trainers) = (host_name.unwrap_or_else(identity::host_name), discovery::find(scope)?);
    trainers.iter_mut().for_each(|trainer| trainer.rank.host.clone_from(&host));
    Ok(Reply::Trainers { identity: (host, identity::boot_id()), trainers })
}

fn capture(
    trainers: &[Trainer],
    options: &Options,
    provenance: &Provenance,
    max_bytes: u64,
    replies: &Sender<Reply>,
) -> Result<Vec<Sender<Order>>> {
    let mut recorder = Recorder::start(Desk::sending(Box::new(Uplink), max_bytes, provenance)?)?;
    let (ends, ended) = mpsc::channel();
    let start = |(member, trainer)| {
        let (replies, ends) = (replies.clone(), ends.clone());
        let report = move |report: Report| {
            let is_last = report.is_last();
            let _ = replies.send(Reply::Report(member, report));
            is_last.then(|| ends.send(()));
        };
        local::start(trainer, options, recorder.sink(0), report).map(|(orders, _)| orders)
    };
    let orders = trainers.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    let count = orders.len();
    answer(replies, move || {
        ended.iter().take(count).for_each(drop);
        recorder.stop()?.finish(Ending::default()).map(|_| Reply::Done)
    });
    Ok(orders)
}

/// Sends a trace, as fast as the connection takes it.
struct Uplink;

impl Write for Uplink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(DATA_BYTES)];
        send(&Reply::Data(BASE64_STANDARD.encode(bytes))).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Unobserved;

impl Observer for Unobserved {
    fn progress(&mut self, _: &Team) {}

    fn notice(&mut self, _: &Notice) {}

    fn interruptions(&self) -> usize {
        0
    }
}
