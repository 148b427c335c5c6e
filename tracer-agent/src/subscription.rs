//! One MSPTI subscription and one watch on torch's ranges, shared by every tracer.
//! Each starts with the first tracer that wants it, and stops with the last.

use core::sync::atomic::Ordering;

use tracer_common::control::{Request, outcome};
use tracer_common::ring::kind;

use crate::activity::{self, Activity};
use crate::backlog::Backlog;
use crate::client::{Answer, reply};
use crate::exit_list::ExitList;
use crate::mspti::{Library, Subscriber};
use crate::record_function::Watch;
use crate::ring::Ring;
use crate::socket::Sender;
use crate::sys::{self, Lock, MILLISECOND};
use crate::{buffers, hooks, lifecycle, ranges};

/// How long a stalled device is waited for when the tracer has gone without a word.
const DEFAULT_DRAIN_MS: u32 = 3_000;
/// The same for a device that has not been heard from at all, and for streams that lag behind the last launch.
const SILENT_DRAIN_MS: u32 = 1_000;
const LAGGING_DRAIN_MS: u32 = 300;
/// In all. The tracer waits 15 s for a stop.
const LONGEST_DRAIN_MS: u32 = 10_000;

pub static SUBSCRIPTION: Lock<Subscription> = Lock::new(Subscription {
    library: None,
    subscriber: None,
    watch: None,
    members: [const { None }; 8],
    backlog: Backlog::EMPTY,
    last_stale_id: 0,
    exit_list: None,
});

pub struct Subscription {
    library: Option<Library>,
    subscriber: Option<Subscriber>,
    watch: Option<Watch>,
    members: [Option<Member>; 8],
    backlog: Backlog,
    /// The highest correlation id when this subscription began.
    last_stale_id: u64,
    exit_list: Option<ExitList>,
}

struct Member {
    tracer: Sender,
    ring: Ring,
    /// Bit N is set for each kind N that it gets.
    kinds: u32,
    most_lost_launches: u64,
}

impl Member {
    fn uses_mspti(&self) -> bool {
        self.kinds & !kind::RANGES != 0
    }

    fn cut_off(&mut self, reason: &Answer) {
        self.kinds &= kind::RANGES;
        reply(self.tracer, reason);
    }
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
        let kinds = if wants_ranges { kind::RANGES } else { 0 };
        *place = Some(Member {
            tracer,
            ring,
            kinds,
            most_lost_launches: u64::MAX,
        });
        Ok(Answer::new(outcome::OPENED))
    }

    pub fn start_mspti(&mut self, tracer: Sender, request: &Request) -> Result<Answer, Answer> {
        if lifecycle::inherited_mspti() {
            return Err(Answer::new(outcome::FORKED));
        }
        let lost = self.backlog.lost();
        if lost >= request.most_lost_launches {
            return Err(too_many_lost(lost));
        }
        match self.subscriber {
            Some(_) => {}
            None if lifecycle::mspti_has_run() => self.subscribe(request)?,
            None => lifecycle::holding_forks(|| self.subscribe(request))?,
        }
        let wanted = self.wanted_kinds() | request.kinds;
        let kinds = self.subscriber.as_mut().map_or(0, |it| it.select(wanted)) & request.kinds;
        for member in self
            .members
            .iter_mut()
            .flatten()
            .filter(|member| member.tracer == tracer)
        {
            member.kinds |= kinds;
            member.most_lost_launches = request.most_lost_launches;
        }
        Ok(Answer {
            code: kinds,
            last_stale_id: self.last_stale_id,
            ..Answer::new(outcome::STARTED)
        })
    }

    fn subscribe(&mut self, request: &Request) -> Result<(), Answer> {
        if lifecycle::is_job_ending() {
            return Err(Answer::new(outcome::JOB_EXITING));
        }
        if request.exit_list == 0 {
            return Err(Answer::new(outcome::BAD_REQUEST));
        }
        if !buffers::prepare() {
            return Err(Answer::new(outcome::OUT_OF_MEMORY));
        }
        // SAFETY: that is what the protocol asks of the tracer.
        let exit_list = *self.exit_list.insert(unsafe { ExitList::at(request.exit_list) });
        // From here on an exit waits for us, before it destroys anything that MSPTI calls.
        lifecycle::keep_exit_handler_first(exit_list);
        let library = match self.library {
            Some(library) => library,
            None => Library::load(request, exit_list)?,
        };
        self.library = Some(library);
        // An exit that began during the loading has run libmspti's destructors.
        if lifecycle::is_exiting() {
            return Err(Answer::new(outcome::JOB_EXITING));
        }
        self.subscriber = Some(library.subscribe()?);
        self.last_stale_id = self.backlog.last_id;
        Ok(())
    }

    fn wanted_kinds(&self) -> u32 {
        self.members
            .iter()
            .flatten()
            .fold(0, |kinds, member| kinds | member.kinds)
            & !kind::RANGES
    }

    /// How often the tracer has looked at its ring, if it is being sent anything.
    pub fn heartbeat(&self, tracer: Sender) -> Option<u64> {
        let member = self
            .members
            .iter()
            .flatten()
            .find(|member| member.tracer == tracer && member.kinds != 0)?;
        Some(member.ring.header().heartbeat.load(Ordering::Relaxed))
    }

    /// Moves what has been collected into the rings, and ends MSPTI where going on would harm the job.
    pub fn flush(&mut self) {
        self.collect();
        if self.subscriber.is_none() {
            return;
        }
        self.exit_list
            .into_iter()
            .for_each(lifecycle::keep_exit_handler_first);
        if buffers::one_was_taken() {
            return self.end_mspti(&Answer::new(outcome::GAVE_WAY));
        }
        let (lost, wanted_before) = (self.backlog.lost(), self.wanted_kinds());
        let is_over_limit = |member: &&mut Member| member.uses_mspti() && lost >= member.most_lost_launches;
        self.members
            .iter_mut()
            .flatten()
            .filter(is_over_limit)
            .for_each(|it| it.cut_off(&too_many_lost(lost)));
        match (self.wanted_kinds(), &mut self.subscriber) {
            (0, _) => self.unsubscribe(0),
            (wanted, Some(subscriber)) if wanted != wanted_before => _ = subscriber.select(wanted),
            _ => {}
        }
    }

    fn collect(&mut self) {
        let started_at = sys::wall_time();
        self.subscriber.iter().for_each(Subscriber::flush);
        self.distribute(started_at);
    }

    /// Ends MSPTI for this tracer, and for the job if no other wants it.
    pub fn stop_mspti(&mut self, tracer: Sender, drain_ms: u32, unanswered_launches: u32) {
        if self
            .members
            .iter()
            .flatten()
            .all(|member| member.tracer == tracer || !member.uses_mspti())
        {
            self.drain(drain_ms);
            self.unsubscribe(unanswered_launches);
        } else {
            self.collect();
        }
        for member in self
            .members
            .iter_mut()
            .flatten()
            .filter(|member| member.tracer == tracer)
        {
            member.kinds &= kind::RANGES;
        }
        let wanted = self.wanted_kinds();
        self.subscriber
            .iter_mut()
            .for_each(|subscriber| _ = subscriber.select(wanted));
    }

    /// Has libmspti take no new launches, and waits until the device has answered those that it holds.
    fn drain(&mut self, patience_ms: u32) {
        if patience_ms == 0 || !hooks::mute_launches() {
            return;
        }
        // A call that is under way reports its launch's id as it returns.
        (0..2).for_each(|_| sys::sleep_a_millisecond());
        hooks::mute_calls();
        let started_at = sys::now();
        let (mut reached_id, mut reached_at) = (0, started_at);
        let has_passed = |since: u64, ms: u32| sys::now() - since >= u64::from(ms) * MILLISECOND;
        loop {
            self.collect();
            if self.backlog.last_answered_id() != reached_id {
                (reached_id, reached_at) = (self.backlog.last_answered_id(), sys::now());
            }
            let patience_ms = match self.backlog.answers() {
                0 => patience_ms.min(SILENT_DRAIN_MS),
                _ if self.backlog.is_last_launch_answered() => patience_ms.min(LAGGING_DRAIN_MS),
                _ => patience_ms,
            };
            let is_hopeless = has_passed(reached_at, patience_ms) || has_passed(started_at, LONGEST_DRAIN_MS);
            if self.backlog.is_cleared() || is_hopeless || lifecycle::is_exiting() {
                return;
            }
            (0..5).for_each(|_| sys::sleep_a_millisecond());
        }
    }

    pub fn leave(&mut self, tracer: Sender) {
        self.stop_mspti(tracer, DEFAULT_DRAIN_MS, 0);
        for member in &mut self.members {
            member.take_if(|member| member.tracer == tracer);
        }
        // An exiting job may have destroyed torch's list of callbacks.
        if self
            .members
            .iter()
            .flatten()
            .all(|member| member.kinds & kind::RANGES == 0)
            && !lifecycle::is_exiting()
        {
            self.watch = None;
        }
    }

    /// The job's exit ends every capture.
    pub fn end_for_exit(&mut self) {
        self.end_mspti(&Answer::new(outcome::JOB_EXITING));
    }

    fn end_mspti(&mut self, reason: &Answer) {
        self.unsubscribe(0);
        self.members
            .iter_mut()
            .flatten()
            .filter(|it| it.uses_mspti())
            .for_each(|it| it.cut_off(reason));
    }

    fn unsubscribe(&mut self, unanswered_launches: u32) {
        let started_at = sys::wall_time();
        let was_subscribed = self.subscriber.take().map(Subscriber::stop).is_some();
        self.distribute(started_at);
        if was_subscribed {
            buffers::retire();
            self.backlog.close(unanswered_launches.into());
        }
    }

    fn distribute(&mut self, flushed_at: u64) {
        let mut deliver = |activity: &Activity| {
            let bit = 1 << (activity.record.kind & 31);
            self.backlog.count(&activity.record);
            for member in self
                .members
                .iter_mut()
                .flatten()
                .filter(|member| member.kinds & bit != 0)
            {
                member.ring.push(activity);
            }
        };
        let lost_ranges = ranges::drain(&mut deliver);
        let mut unreadable = 0;
        let overwritten = buffers::drain(|buffer| {
            // SAFETY: libmspti filled the buffer. Its texts live for ever, as it has no destructors.
            unreadable += unsafe { activity::walk(buffer, &mut deliver) }.div_ceil(activity::TYPICAL_BYTES);
        });
        for Member { ring, .. } in self.members.iter().flatten() {
            ring.count_dropped(lost_ranges + overwritten + unreadable as u64);
            ring.publish();
            ring.header().flushed_at.store(flushed_at, Ordering::Release);
        }
    }
}

fn too_many_lost(count: u64) -> Answer {
    Answer {
        code: count.try_into().unwrap_or(u32::MAX),
        ..Answer::new(outcome::TOO_MANY_LOST)
    }
}
