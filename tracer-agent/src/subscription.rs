//! One MSPTI subscription and one watch on torch's ranges, shared by every tracer.
//! Each starts with the first tracer that wants it, and stops with the last.

use core::sync::atomic::Ordering;

use tracer_common::control::{Request, outcome};
use tracer_common::ring::kind;

use crate::activity::{self, Activity};
use crate::client::{Answer, reply};
use crate::mspti::{Library, Subscriber};
use crate::record_function::Watch;
use crate::ring::Ring;
use crate::socket::Sender;
use crate::sys::{self, Lock};
use crate::{buffers, lifecycle, ranges};

pub static SUBSCRIPTION: Lock<Subscription> = Lock::new(Subscription {
    library: None,
    subscriber: None,
    watch: None,
    members: [const { None }; 8],
    last_id: 0,
    last_stale_id: 0,
    kinds_seen: 0,
    first_started_at: None,
    job_is_exiting: false,
});

pub struct Subscription {
    library: Option<Library>,
    subscriber: Option<Subscriber>,
    watch: Option<Watch>,
    members: [Option<Member>; 8],
    /// The highest correlation id so far, and its value when this subscription began.
    last_id: u64,
    last_stale_id: u64,
    /// The kinds of which a record has ever arrived.
    kinds_seen: u32,
    /// When MSPTI was first started in this process.
    first_started_at: Option<u64>,
    job_is_exiting: bool,
}

struct Member {
    tracer: Sender,
    ring: Ring,
    /// Bit N is set for each kind N that it gets.
    kinds: u32,
}

impl Subscription {
    pub fn join(&mut self, tracer: Sender, ring: Ring, wants_ranges: bool) -> Result<Answer, Answer> {
        let place = self
            .members
            .iter_mut()
            .find(|member| member.is_none())
            .ok_or(Answer::new(outcome::TOO_MANY_CLIENTS))?;
        if wants_ranges && self.watch.is_none() {
            self.watch = Some(ranges::watch()?);
        }
        *place = Some(Member { tracer, ring, kinds: if wants_ranges { kind::RANGES } else { 0 } });
        Ok(Answer::new(outcome::OPENED))
    }

    pub fn start_mspti(&mut self, tracer: Sender, request: &Request) -> Result<Answer, Answer> {
        if self.job_is_exiting {
            return Err(Answer::new(outcome::JOB_EXITING));
        }
        if lifecycle::inherited_mspti() {
            return Err(Answer::new(outcome::FORKED));
        }
        let kinds = match &mut self.subscriber {
            Some(subscriber) => subscriber.enable(request.kinds),
            None if lifecycle::mspti_has_run() => self.subscribe(request)?,
            None => lifecycle::holding_forks(|| self.subscribe(request))?,
        };
        self.members
            .iter_mut()
            .flatten()
            .filter(|member| member.tracer == tracer)
            .for_each(|member| member.kinds |= kinds);
        Ok(Answer { code: kinds, last_stale_id: self.last_stale_id, ..Answer::new(outcome::STARTED) })
    }

    fn subscribe(&mut self, request: &Request) -> Result<u32, Answer> {
        if !buffers::prepare() {
            return Err(Answer::new(outcome::OUT_OF_MEMORY));
        }
        let library = match self.library {
            Some(library) => library,
            None => Library::load(request)?,
        };
        self.library = Some(library);
        let subscriber = library.subscribe()?;
        self.last_stale_id = self.last_id;
        self.first_started_at.get_or_insert_with(sys::now);
        Ok(self.subscriber.insert(subscriber).enable(request.kinds))
    }

    /// How often the tracer has looked at its ring, if it is being sent anything.
    pub fn heartbeat(&self, tracer: Sender) -> Option<u64> {
        let member =
            self.members.iter().flatten().find(|member| member.tracer == tracer && member.kinds != 0)?;
        Some(member.ring.header().heartbeat.load(Ordering::Relaxed))
    }

    /// Whether libmspti is likely still to be building its singletons, each of which leaves the job's exit
    /// unguarded until the next flush.
    pub fn is_unsettled(&self) -> bool {
        const USUAL: u32 = 1 << kind::KERNEL | 1 << kind::COMMUNICATION;
        let is_young = self.first_started_at.is_some_and(|at| sys::now() - at < 2_000 * sys::MILLISECOND);
        self.subscriber.is_some() && is_young && self.kinds_seen & USUAL != USUAL
    }

    /// Moves what has been collected into the rings.
    pub fn flush(&mut self) {
        let started_at = sys::wall_time();
        self.subscriber.iter().for_each(Subscriber::flush);
        self.distribute(started_at);
        if self.subscriber.is_some() && buffers::one_was_taken() {
            self.end_mspti(outcome::GAVE_WAY);
        }
    }

    /// Ends MSPTI for this tracer, and for the job if no other wants it.
    pub fn stop_mspti(&mut self, tracer: Sender) {
        if self
            .members
            .iter()
            .flatten()
            .all(|member| member.tracer == tracer || member.kinds & !kind::RANGES == 0)
        {
            self.unsubscribe();
        } else {
            self.flush();
        }
        self.members
            .iter_mut()
            .flatten()
            .filter(|member| member.tracer == tracer)
            .for_each(|member| member.kinds &= kind::RANGES);
    }

    pub fn leave(&mut self, tracer: Sender) {
        self.stop_mspti(tracer);
        for member in &mut self.members {
            member.take_if(|member| member.tracer == tracer);
        }
        // An exiting job may have destroyed torch's list of callbacks.
        if self.members.iter().flatten().all(|member| member.kinds & kind::RANGES == 0)
            && !self.job_is_exiting
        {
            self.watch = None;
        }
    }

    /// libmspti's destructors hang or crash while it is subscribed, so the job's exit ends every capture.
    pub fn end_for_exit(&mut self) {
        self.job_is_exiting = true;
        self.end_mspti(outcome::JOB_EXITING);
    }

    fn end_mspti(&mut self, reason: u32) {
        self.unsubscribe();
        for member in self.members.iter_mut().flatten().filter(|member| member.kinds & !kind::RANGES != 0) {
            member.kinds &= kind::RANGES;
            reply(member.tracer, &Answer::new(reason));
        }
    }

    fn unsubscribe(&mut self) {
        let started_at = sys::wall_time();
        let was_subscribed = self.subscriber.take().map(Subscriber::stop).is_some();
        self.distribute(started_at);
        if was_subscribed {
            buffers::retire();
        }
    }

    fn distribute(&mut self, flushed_at: u64) {
        let kinds_seen_before = self.kinds_seen;
        let mut deliver = |activity: &Activity| {
            let bit = 1 << (activity.record.kind & 31);
            self.kinds_seen |= bit & !kind::RANGES;
            if activity.record.kind != kind::MARKER {
                self.last_id = self.last_id.max(activity.record.id);
            }
            for member in self.members.iter_mut().flatten().filter(|member| member.kinds & bit != 0) {
                member.ring.push(activity);
            }
        };
        let lost_ranges = ranges::drain(&mut deliver);
        let mut unreadable = 0;
        let overwritten = buffers::drain(|buffer| {
            // SAFETY: libmspti filled the buffer. Its destructors run after `end_for_exit`, which takes our lock.
            unreadable += unsafe { activity::walk(buffer, &mut deliver) }.div_ceil(activity::TYPICAL_BYTES);
        });
        for Member { ring, .. } in self.members.iter().flatten() {
            ring.count_dropped(lost_ranges + overwritten + unreadable as u64);
            ring.publish();
            ring.header().flushed_at.store(flushed_at, Ordering::Release);
        }
        // A first record of its kind means that libmspti has just built more of its singletons.
        if self.kinds_seen != kinds_seen_before && !self.job_is_exiting {
            lifecycle::guard_exit();
        }
    }
}
