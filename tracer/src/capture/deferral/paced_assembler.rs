//! An assembler that may fall behind its sources, and still knows where the job is now.
//!
//! While it is behind, a [follower](Assembler::follower) takes its place. The follower gets the probes' events, so it
//! counts the steps and closes the window. It gets MSPTI's records only after that, to see when the device has passed
//! the window's end. Its own steps are thrown away.

use std::mem;
use std::ops::Deref;
use std::path::PathBuf;

use log::info;
use tracer_analysis::model::event::Event;
use tracer_analysis::model::{StepData, Time};

use super::allowance::Allowance;
use super::journal::{Journal, Replayed};
use super::spool::Spool;
use crate::capture::assemble::{Assembler, Watermarks};
use crate::os::Clock;
use crate::sources::agent::{Decoder, Records};

/// A capture's assembler. Questions go to the [`Assembler`] that knows the present.
pub struct PacedAssembler {
    /// The assembler itself, or its follower while there is a backlog.
    present: Assembler,
    backlog: Option<Backlog>,
    decoder: Decoder,
    allowance: Allowance,
    spool_directory: PathBuf,
    has_deferred: bool,
    /// From now on, records are assembled as fast as possible.
    is_in_a_hurry: bool,
}

/// The assembler that has fallen behind, and all that it has yet to be told.
struct Backlog {
    assembler: Assembler,
    journal: Journal,
}

impl Deref for PacedAssembler {
    type Target = Assembler;

    fn deref(&self) -> &Assembler {
        &self.present
    }
}

impl PacedAssembler {
    pub fn new(assembler: Assembler, now: Time) -> Self {
        Self::spooling_in(Spool::default_directory(), assembler, now)
    }

    pub(super) fn spooling_in(spool_directory: PathBuf, assembler: Assembler, now: Time) -> Self {
        Self {
            present: assembler,
            backlog: None,
            decoder: Decoder::default(),
            allowance: Allowance::full(now),
            spool_directory,
            has_deferred: false,
            is_in_a_hurry: false,
        }
    }

    pub fn push(&mut self, event: Event) {
        if let Some(backlog) = &mut self.backlog {
            backlog.journal.add_event(&event);
        }
        self.present.push(event);
    }

    pub fn push_records(&mut self, records: Records, clock: &Clock) {
        if records.count == 0 {
            return;
        }
        match &mut self.backlog {
            Some(backlog) => {
                backlog.journal.add_records(records, *clock);
                self.allowance.spend_on_deferring(records.count);
            }
            None => self.allowance.spend(records.count),
        }
        if self.backlog.is_none() || self.present.position().window_end.is_some() {
            self.decoder
                .decode(records.iter(), clock, |event| self.present.push(event));
        }
    }

    /// Calls one of the methods that change an [`Assembler`]. If there is a backlog, it is called again in its turn.
    pub fn change<T>(&mut self, change: impl Fn(&mut Assembler) -> T + 'static) -> T {
        let result = change(&mut self.present);
        if let Some(backlog) = &mut self.backlog {
            backlog
                .journal
                .add_change(move |assembler| drop(change(assembler)));
        }
        result
    }

    pub fn advance(&mut self, watermarks: Watermarks) {
        self.present.advance(watermarks);
        if let Some(backlog) = &mut self.backlog {
            backlog.journal.add_advance(watermarks);
        }
    }

    /// Like [`Assembler::take_ready`]. While there is a backlog, the steps come from [`Self::catch_up`] instead.
    pub fn take_ready(&mut self, watermarks: Watermarks) -> Option<StepData> {
        if self.backlog.is_none() {
            return self.present.take_ready(watermarks);
        }
        // The follower's steps are sealed only to free their memory.
        while self.present.take_ready(watermarks).is_some() {}
        None
    }

    /// Starts a backlog if the allowance is used up. It is called after each poll.
    ///
    /// `may_defer` says that no other part of the capture needs the records or the steps soon.
    pub fn pace(&mut self, now: Time, may_defer: bool) {
        self.allowance.refill(now);
        if let Some(backlog) = &self.backlog {
            self.is_in_a_hurry |= backlog.journal.spool.is_short_of_room();
        } else if !may_defer || self.is_in_a_hurry || !self.present.can_be_followed() {
            self.allowance = Allowance::full(now);
        } else if self.allowance.is_used_up() {
            if !mem::replace(&mut self.has_deferred, true) {
                info!("deferring records");
            }
            let follower = self.present.follower();
            self.backlog = Some(Backlog {
                assembler: mem::replace(&mut self.present, follower),
                journal: Journal::new(Spool::new(self.spool_directory.clone()), now),
            });
        }
    }

    /// Lifts the limit on how fast records are assembled.
    pub fn hurry(&mut self) {
        self.is_in_a_hurry = true;
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog.is_some()
    }

    /// Whether there is a backlog that is being worked off as fast as possible.
    pub fn is_hurrying(&self) -> bool {
        self.is_in_a_hurry && self.backlog.is_some()
    }

    /// Whether some of the backlog must be worked off before the sources are polled again.
    pub fn is_backlog_full(&self) -> bool {
        self.backlog
            .as_ref()
            .is_some_and(|backlog| backlog.journal.spool.is_full())
    }

    /// Works off a little of the backlog. Returns `None` if there is no backlog, or no allowance.
    pub fn catch_up(&mut self) -> Option<Replayed> {
        let Backlog { assembler, journal } = self.backlog.as_mut()?;
        if self.allowance.is_used_up() && !self.is_in_a_hurry {
            return None;
        }
        let Some(replayed) = journal.replay_next(assembler, &mut self.decoder) else {
            self.present = self.backlog.take()?.assembler;
            return None;
        };
        self.allowance.spend(replayed.record_count);
        Some(replayed)
    }
}
