//! A monitor on many hosts. Each runs its own, keeps its own dumps, and sends its messages here.

use std::sync::mpsc::Receiver;
use std::thread;

use anyhow::{Result, bail};

use super::protocol::{Reply, Request};
use super::{Fleet, Host, server};
use crate::error::describe;
use crate::monitor::{self, Choice, Command, Settings};
use crate::outlets::{Message, Outlet, Outlets};
use crate::timeline::Notice;

impl Fleet {
    /// As [`monitor::run`].
    pub fn monitor(
        mut self,
        settings: &Settings,
        commands: Receiver<Command>,
        emit: &(dyn Fn(Message) + Sync),
    ) -> Result<()> {
        let hosts = std::mem::take(&mut self.hosts);
        for host in &hosts {
            let trainers = settings.choice.trainers.iter().filter(|it| host.runs(it)).cloned().collect();
            let choice = Choice {
                trainers,
                scope: host.scope.clone(),
                host: Some(host.identity.0.clone()),
                ..settings.choice.clone()
            };
            host.connection.send(&Request::Monitor(Box::new(Settings { choice, ..settings.clone() })));
        }
        let outboxes: Vec<_> = hosts.iter().map(|host| host.connection.outbox()).collect();
        thread::Builder::new().spawn(move || {
            for command in commands {
                outboxes.iter().for_each(|outbox| outbox.send(&Request::Steer(command.clone())));
            }
        })?;
        thread::scope(|scope| {
            hosts.into_iter().try_for_each(|host| {
                thread::Builder::new().spawn_scoped(scope, move || follow(&host, emit)).map(drop)
            })
        })?;
        Ok(())
    }
}

fn follow(host: &Host, emit: &dyn Fn(Message)) {
    let mut present = std::collections::BTreeSet::new();
    let mut receive = || loop {
        let message = match host.connection.receive()?.0 {
            Reply::Message(text) => serde_json::from_str(text.get())?,
            Reply::Done => return Ok(()),
            _ => bail!("it answered out of turn"),
        };
        match &message {
            Message::Joined(who) => _ = present.insert(who.clone()),
            Message::Left(who) => _ = present.remove(who),
            _ => {}
        }
        emit(message);
    };
    if let Err(error) = receive() {
        let error =
            error.context(format!("lost {}\nIts monitor has ended, and the job is not affected.", host.name));
        emit(Message::Notice(Notice::of_error("host_failed", &describe(&error))));
        present.into_iter().map(Message::Left).for_each(emit);
    }
}

/// The far end.
pub(super) fn serve(settings: Settings, commands: &Receiver<Command>) -> Result<()> {
    let mut outlets = Outlets::default();
    outlets
        .add(format!("the connection to {}", settings.choice.host.as_deref().unwrap_or_default()), Uplink)?;
    let outcome = monitor::run(settings, commands, &mut |message| {
        outlets.send(message);
        outlets.complaints().into_iter().for_each(|notice| outlets.send(Message::Notice(notice)));
    });
    outlets.finish().into_iter().try_for_each(|notice| Uplink.take(&Message::Notice(notice)))?;
    outcome
}

struct Uplink;

impl Outlet for Uplink {
    fn take(&mut self, message: &Message) -> Result<()> {
        Ok(server::send(&Reply::Message(serde_json::value::to_raw_value(message)?))?)
    }

    fn wants_records(&self) -> bool {
        true
    }
}
