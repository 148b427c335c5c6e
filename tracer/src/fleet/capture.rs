//! A capture on many hosts. Each streams a trace of its own ranks, and those are merged when all have ended.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::mpsc::Sender;
use std::thread;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::protocol::{Reply, Request};
use super::{Fleet, Host};
use crate::capture::{Options, Order, Report};
use crate::error::describe;
use crate::recording::{Desk, Part};
use crate::target::Trainer;
use crate::team::{Observer, Team};
use crate::timeline::{Notice, Provenance, Time};

impl Fleet {
    /// `team` must have no members yet. The parts lie, with no names, on the disk that `desk` writes to.
    pub fn capture(
        mut self,
        trainers: &[Trainer],
        (options, provenance): (&Options, &Provenance),
        desk: &Desk,
        team: &mut Team,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Part>> {
        let own =
            |host: &Host| trainers.iter().filter(|trainer| host.runs(trainer)).cloned().collect::<Vec<_>>();
        let needed = self.hosts.extract_if(.., |host| trainers.iter().any(|trainer| host.runs(trainer)));
        let mut hosts: Vec<(Vec<Trainer>, Host)> = needed.map(|host| (own(&host), host)).collect();
        self.hosts.iter().for_each(|host| host.connection.close());
        // The trace is on the clock of the lowest rank's host.
        hosts.sort_by_key(|(own, _)| own[0].rank.rank);

        let mut followers = Vec::new();
        for (own, host) in hosts {
            let spool = desk.scratch_file().context("cannot make a temporary file beside the trace")?;
            let (offset, members) = (host.clock.0, team.members.len()..team.members.len() + own.len());
            for (member, trainer) in own.iter().enumerate() {
                let outbox = host.connection.outbox();
                team.add(trainer.rank.clone(), move |mut order| {
                    if let Order::Open { not_before: Some(time), .. } = &mut order {
                        *time -= offset;
                    }
                    outbox.send(&Request::Order(member, order));
                });
            }
            let max_bytes = desk.max_bytes() / trainers.len() as u64 * own.len() as u64;
            let mut options =
                Options { start_time: options.start_time.map(|time| time - offset), ..options.clone() };
            options.inside.profiler.iter_mut().for_each(|it| it.destination = None);
            host.connection.send(&Request::Capture {
                trainers: own,
                options,
                provenance: provenance.clone(),
                max_bytes,
            });
            let (reports, theirs) = (team.reports(), members.clone());
            followers.push((
                members,
                thread::Builder::new().spawn(move || follow(host, spool, theirs, &reports))?,
            ));
        }

        team.run(observer);
        let mut parts = Vec::new();
        for (members, follower) in followers {
            let Ok((mut part, failure)) = follower.join() else { continue };
            let own = team.ending(|member| members.contains(&member))?;
            part.ending.absorb(own);
            // Ranks that had all ended have not been told of as failed.
            if let Some(error) =
                failure.filter(|_| part.ending.notices.iter().all(|it| it.kind != "rank_failed"))
            {
                let ranks = team.members[members].iter().map(|member| member.rank.rank);
                part.ending.notices.push(Notice::of_error("rank_failed", &error).concerning(ranks));
            }
            // The head is sent in one piece, before anything else.
            if part.file.metadata()?.len() == 0 {
                Desk::sending(Box::new(part.file.try_clone()?), u64::MAX, provenance)?;
            }
            parts.push(part);
        }
        Ok(parts)
    }

    /// How far two hosts' times may be apart, once each has been put on our clock.
    pub fn clock_error(&self) -> Time {
        2 * self.hosts.iter().map(|host| host.clock.1).max().unwrap_or(0)
    }
}

/// Passes on a host's reports and stores its trace. Returns that, and why it is not whole.
fn follow(
    host: Host,
    mut spool: File,
    members: Range<usize>,
    reports: &Sender<(usize, Report)>,
) -> (Part, Option<String>) {
    let mut receive = || loop {
        match host.connection.receive()?.0 {
            Reply::Report(member, mut report) if member < members.len() => {
                report.shift(host.clock.0);
                let _ = reports.send((members.start + member, report));
            }
            Reply::Data(text) => {
                spool.write_all(&BASE64_STANDARD.decode(text)?).context("cannot store its trace")?
            }
            Reply::Done => return Ok(()),
            _ => bail!("it answered out of turn"),
        }
    };
    let failure = receive().err().map(|error| {
        describe(&error.context(format!(
            "lost {} during the capture\nThe trace has what had arrived. The job is not affected.",
            host.name
        )))
    });
    for member in members {
        let _ = reports
            .send((member, Report::Failed(failure.clone().unwrap_or_else(|| "it never ended".into()))));
    }
    let part = Part { clock: Some(host.clock), is_agreed: true, ..Part::new(host.name.clone(), spool) };
    (part, failure)
}
