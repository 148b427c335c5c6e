//! Captures of this host's ranks, each on a thread of its own.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use anyhow::Result;

use super::Team;
use crate::capture::{Capture, Job, Link, Options, Order, Report};
use crate::error::describe;
use crate::recording::Sink;
use crate::target::Trainer;

/// Returns where it takes orders, and its thread, which gives the sink back once the last probe is out of the job.
pub fn start<S: Sink + Send + 'static>(
    trainer: &Trainer,
    options: &Options,
    mut sink: S,
    report: impl Fn(Report) + Send + 'static,
) -> Result<(Sender<Order>, JoinHandle<S>)> {
    let ((sender, orders), trainer, options) = (mpsc::channel(), trainer.clone(), options.clone());
    let thread = thread::Builder::new().name(format!("rank {}", trainer.rank.rank)).spawn(move || {
        let link = Link { report: Box::new(report), orders };
        match Job::of(&trainer).and_then(|job| Capture::attach(job, &options)) {
            Ok(mut capture) => capture.run(&mut sink, &link),
            Err(error) => (link.report)(Report::Failed(describe(&error))),
        }
        sink
    })?;
    Ok((sender, thread))
}

impl Team {
    pub fn add_local<S: Sink + Send + 'static>(
        &mut self,
        trainer: &Trainer,
        options: &Options,
        sink: S,
    ) -> Result<JoinHandle<S>> {
        let (index, reports) = (self.members.len(), self.reports());
        let (orders, thread) =
            start(trainer, options, sink, move |report| drop(reports.send((index, report))))?;
        self.add(trainer.rank.clone(), move |order| _ = orders.send(order));
        Ok(thread)
    }
}
