//! The work of the tracer, which is the forked child that records the job.

use anyhow::Result;
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{CaptureOutcome, RangeSet};

use super::follower::{CaptureThreads, Follower};
use super::gate::Gate;
use super::outcome::outcome;
use super::pipe::ParentSignals;
use crate::capture::group::CaptureObserver;
use crate::capture::{CaptureOptions, Recorder};

/// What is to be captured of the new job.
pub struct Run<'a> {
    pub options: &'a CaptureOptions,
    /// `None` is all ranks.
    pub ranks: Option<&'a RangeSet>,
}

/// A capture whose steps have all been written.
pub struct Traced {
    /// The caller finishes the trace, with the outcome.
    pub writer: TraceWriter,
    pub outcome: CaptureOutcome,
    pub threads: CaptureThreads,
}

impl Run<'_> {
    /// Traces until every window is over or the job has ended. If it fails, the writer's file is removed.
    pub fn trace(
        &self,
        writer: TraceWriter,
        gate: Gate,
        mut parent: ParentSignals,
        observer: &mut dyn CaptureObserver,
    ) -> Result<Traced> {
        let mut recorder = Recorder::start(writer)?;
        let followed =
            Follower::new(gate, self.options, self.ranks, &mut recorder).run(&mut parent, observer);
        let writer = recorder.stop()?;
        let result = followed.and_then(|followed| {
            let outcome = outcome(&followed.group, self.options, self.ranks)?;
            Ok((outcome, followed.threads))
        });
        match result {
            Ok((outcome, threads)) => Ok(Traced {
                writer,
                outcome,
                threads,
            }),
            Err(error) => {
                writer.discard();
                Err(error)
            }
        }
    }
}
