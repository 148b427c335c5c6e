//! One MSPTI subscription, shared by every tracer: it starts with the first and stops with the last.

use core::sync::atomic::Ordering;

use tracer_common::control::{Request, outcome};
use tracer_common::ring::kind;

use crate::client::{Answer, reply};
use crate::mspti::{Library, Subscriber};
use crate::ring::Ring;
use crate::socket::Sender;
use crate::sys::{self, Lock};
use crate::{activity, buffers, lifecycle};

pub static SUBSCRIPTION: Lock<Subscription> = Lock::new(Subscription {
    library: None,
    subscriber: None,
    members: [const { None }; 8],
    last_id: 0,
    last_stale_id: 0,
    kinds_seen: 0,
    job_is_exiting: false,
});

pub struct Subscription {
    library: Option<Library>,
    subscriber: Option<Subscriber>,
    members: [Option<Member>; 8],
    /// The highest correlation id so far, and its value when this subscription began.
    last_id: u64,
    last_stale_id: u64,
    /// The kinds of which a record has ever arrived.
    kinds_seen: u32,
    job_is_exiting: bool,
}

struct Member {
    tracer: Sender,
    ring: Ring,
    kinds: u32,
}

pub struct Joined {
    pub kinds: u32,
    pub last_stale_id: u64,
}

impl Subscription {
    pub fn join(&mut self, tracer: Sender, request: &Request, ring: Ring) -> Result<Joined, Answer> {
        if self.job_is_exiting {
            return Err(Answer::new(outcome::JOB_EXITING));
        }
        if self.members.iter().all(Option::is_some) {
            return Err(Answer::new(outcome::TOO_MANY_CLIENTS));
        }
        let kinds = match &mut self.subscriber {
            Some(subscriber) => subscriber.enable(request.kinds),
            None => lifecycle::while_starting(|| self.start(request))?,
        };
        if let Some(place) = self.members.iter_mut().find(|member| member.is_none()) {
            *place = Some(Member { tracer, ring, kinds });
        }
        Ok(Joined { kinds, last_stale_id: self.last_stale_id })
    }

    fn start(&mut self, request: &Request) -> Result<u32, Answer> {
        if !buffers::prepare() {
            return Err(Answer::new(outcome::OUT_OF_MEMORY));
        }
        let library = match self.library {
            Some(library) => library,
            None => lifecycle::holding_forks(|| Library::load(request))?,
        };
        self.library = Some(library);
        let kinds = self.subscriber.insert(library.subscribe()?).enable(request.kinds);
        self.last_stale_id = self.last_id;
        lifecycle::guard_exit();
        Ok(kinds)
    }

    /// How often the tracer has looked at its ring, while it is a member.
    pub fn heartbeat(&self, tracer: Sender) -> Option<u64> {
        let member = self.members.iter().flatten().find(|member| member.tracer == tracer)?;
        Some(member.ring.header().heartbeat.load(Ordering::Relaxed))
    }

    /// Moves what libmspti has collected into the rings.
    pub fn flush(&mut self) {
        let started_at = sys::now();
        if let Some(subscriber) = &self.subscriber {
            subscriber.flush();
            self.distribute(started_at);
        }
    }

    pub fn leave(&mut self, tracer: Sender) {
        if self.members.iter().flatten().all(|member| member.tracer == tracer) {
            self.stop();
        } else {
            self.flush();
        }
        for member in &mut self.members {
            member.take_if(|member| member.tracer == tracer);
        }
    }

    /// libmspti's destructors hang or crash while it is subscribed, so the job's exit ends every capture.
    pub fn end_for_exit(&mut self) {
        self.job_is_exiting = true;
        self.stop();
        for member in self.members.iter_mut().filter_map(Option::take) {
            reply(member.tracer, &Answer::new(outcome::JOB_EXITING), 0);
        }
    }

    fn stop(&mut self) {
        let started_at = sys::now();
        if let Some(subscriber) = self.subscriber.take() {
            subscriber.stop();
            self.distribute(started_at);
            buffers::retire();
        }
    }

    fn distribute(&mut self, flushed_at: u64) {
        let kinds_seen_before = self.kinds_seen;
        let mut unreadable = 0;
        let overwritten = buffers::drain(|buffer| {
            let deliver = |activity: &activity::Activity| {
                let bit = 1 << (activity.record.kind & 31);
                self.kinds_seen |= bit;
                if activity.record.kind != kind::MARKER {
                    self.last_id = self.last_id.max(activity.record.id);
                }
                for member in self.members.iter_mut().flatten().filter(|member| member.kinds & bit != 0) {
                    member.ring.push(activity);
                }
            };
            // SAFETY: libmspti filled the buffer. Its destructors run after `end_for_exit`, which takes our lock.
            unreadable += unsafe { activity::walk(buffer, deliver) }.div_ceil(activity::TYPICAL_BYTES);
        });
        for Member { ring, .. } in self.members.iter().flatten() {
            ring.count_dropped(overwritten + unreadable as u64);
            ring.publish();
            ring.header().flushed_at.store(flushed_at, Ordering::Release);
        }
        // A first record of its kind means that libmspti has just built more of its singletons.
        if self.kinds_seen != kinds_seen_before && !self.job_is_exiting {
            lifecycle::guard_exit_again();
        }
    }
}
