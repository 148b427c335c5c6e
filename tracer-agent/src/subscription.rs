//! One MSPTI subscription and one set of callbacks for torch's ranges, shared by every tracer.
//! Each starts with the first tracer that wants it, and stops with the last.

use core::sync::atomic::Ordering;

use tracer_common::control::{Request, outcome};
use tracer_common::ring::kind;

use crate::activity::{self, Activity};
use crate::backlog::Backlog;
use crate::clients::{Client, Clients};
use crate::exit_list::ExitList;
use crate::lock::Lock;
use crate::mspti::{Library, Subscriber};
use crate::record_function::Registration;
use crate::response::Response;
use crate::ring::Ring;
use crate::socket::Sender;
use crate::sys::{self, MILLISECOND};
use crate::{buffers, exit, forks, hooks, ranges};

/// How long a stalled device is waited for when the tracer has gone without sending `STOP`.
const DEFAULT_DRAIN_MS: u32 = 3_000;
/// The limit on that wait for a device that has answered no launch at all.
const SILENT_DRAIN_MS: u32 = 1_000;
/// The limit on that wait for streams that lag behind the last launch.
const LAGGING_DRAIN_MS: u32 = 300;
/// The limit on a whole drain. The tracer waits 15 s for a stop.
const MAX_DRAIN_MS: u32 = 10_000;
const DRAIN_POLL_MS: u32 = 5;
/// The time that a launch which is under way is given to return.
const LAUNCH_RETURN_MS: u32 = 2;
/// How long the job's `exit` waits for the lock. This is longer than a device may take to answer a stop.
const EXIT_TIMEOUT_SECONDS: i64 = 15;

pub static SUBSCRIPTION: Lock<Subscription> = Lock::new(Subscription {
    library: None,
    subscriber: None,
    range_callbacks: None,
    clients: Clients::EMPTY,
    backlog: Backlog::EMPTY,
    last_stale_id: 0,
    exit_list: None,
});

/// The state that the threads of all tracers share.
pub struct Subscription {
    library: Option<Library>,
    /// Present while MSPTI runs.
    subscriber: Option<Subscriber>,
    range_callbacks: Option<Registration>,
    clients: Clients,
    backlog: Backlog,
    /// The highest correlation id when this subscription began.
    last_stale_id: u64,
    exit_list: Option<ExitList>,
}

/// Ends every capture. This runs on the job's thread, inside `exit`.
pub fn on_job_exit() {
    if forks::was_forked_while_in_use() {
        // A report from a later destructor would wait for a lock that a thread of the parent held.
        hooks::mute_launches();
        hooks::mute_calls();
    } else if let Some(mut subscription) = SUBSCRIPTION.lock_within(EXIT_TIMEOUT_SECONDS) {
        subscription.end_mspti_for_all(&Response::new(outcome::JOB_EXITING));
    }
}

impl Subscription {
    pub fn add_client(&mut self, tracer: Sender, ring: Ring, wants_ranges: bool) -> Result<(), Response> {
        let Some(slot) = self.clients.free_slot() else {
            return Err(Response::new(outcome::TOO_MANY_CLIENTS));
        };
        if wants_ranges && self.range_callbacks.is_none() {
            self.range_callbacks = Some(ranges::register_callbacks()?);
        }
        *slot = Some(Client {
            tracer,
            ring,
            kinds: if wants_ranges { kind::RANGES } else { 0 },
            max_lost_launches: u64::MAX,
        });
        Ok(())
    }

    pub fn remove_client(&mut self, tracer: Sender) {
        self.stop_mspti(tracer, DEFAULT_DRAIN_MS, 0);
        self.clients.remove(tracer);
        // An exiting job may have destroyed torch's list of callbacks.
        if !self.clients.iter().any(Client::uses_ranges) && !exit::is_exiting() {
            self.range_callbacks = None;
        }
    }

    /// How often the tracer has read its ring, or `None` if it is not being sent anything.
    pub fn heartbeat(&self, tracer: Sender) -> Option<u64> {
        let client = self
            .clients
            .iter()
            .find(|client| client.tracer == tracer && client.kinds != 0)?;
        Some(client.ring.header().heartbeat.load(Ordering::Relaxed))
    }

    /// Starts MSPTI for this tracer, and for the job if it is not running yet.
    pub fn start_mspti(&mut self, tracer: Sender, request: &Request) -> Result<Response, Response> {
        if forks::inherited_mspti() {
            return Err(Response::new(outcome::FORKED));
        }
        let lost_launches = self.backlog.lost_launches();
        if lost_launches >= request.max_lost_launches {
            return Err(Response::too_many_lost(lost_launches));
        }
        if self.subscriber.is_none() {
            if forks::mspti_has_run() {
                self.subscribe(request)?;
            } else {
                forks::holding_forks(|| self.subscribe(request))?;
            }
        }

        let enabled_kinds = self.select_kinds(self.clients.mspti_kinds() | request.kinds);
        let granted_kinds = enabled_kinds & request.kinds;
        if let Some(client) = self.clients.get_mut(tracer) {
            client.kinds |= granted_kinds;
            client.max_lost_launches = request.max_lost_launches;
        }
        Ok(Response {
            code: granted_kinds,
            last_stale_id: self.last_stale_id,
            ..Response::new(outcome::STARTED)
        })
    }

    /// Ends MSPTI for this tracer, and for the job if no other tracer wants it.
    pub fn stop_mspti(&mut self, tracer: Sender, drain_ms: u32, unanswered_launches: u32) {
        let is_used_by_others = self
            .clients
            .iter()
            .any(|client| client.tracer != tracer && client.uses_mspti());
        if is_used_by_others {
            self.collect();
        } else {
            self.drain(drain_ms);
            self.unsubscribe(unanswered_launches);
        }
        if let Some(client) = self.clients.get_mut(tracer) {
            client.remove_mspti_kinds();
        }
        self.select_kinds(self.clients.mspti_kinds());
    }

    /// Moves what has been collected into the rings, and ends MSPTI where going on would harm the job.
    pub fn flush(&mut self) {
        self.collect();
        if self.subscriber.is_none() {
            return;
        }
        if let Some(exit_list) = self.exit_list {
            exit::keep_handler_first(exit_list);
        }
        if buffers::is_one_with_another_client() {
            self.end_mspti_for_all(&Response::new(outcome::CALLBACKS_REPLACED));
            return;
        }

        let lost_launches = self.backlog.lost_launches();
        let kinds_before = self.clients.mspti_kinds();
        for client in self.clients.iter_mut() {
            if client.uses_mspti() && lost_launches >= client.max_lost_launches {
                client.end_mspti(&Response::too_many_lost(lost_launches));
            }
        }
        let kinds = self.clients.mspti_kinds();
        if kinds == 0 {
            self.unsubscribe(0);
        } else if kinds != kinds_before {
            self.select_kinds(kinds);
        }
    }

    fn subscribe(&mut self, request: &Request) -> Result<(), Response> {
        if exit::is_job_ending() {
            return Err(Response::new(outcome::JOB_EXITING));
        }
        if request.exit_list == 0 {
            return Err(Response::new(outcome::BAD_REQUEST));
        }
        if !buffers::allocate() {
            return Err(Response::new(outcome::OUT_OF_MEMORY));
        }
        // SAFETY: the protocol requires the tracer to have found the agent's handler in this list.
        let exit_list = unsafe { ExitList::at(request.exit_list) };
        self.exit_list = Some(exit_list);
        // From here on an exit waits for us, before it destroys anything that MSPTI calls.
        exit::keep_handler_first(exit_list);
        let library = match self.library {
            Some(library) => library,
            None => Library::load(request, exit_list)?,
        };
        self.library = Some(library);
        // An exit that began during the loading has run libmspti's destructors.
        if exit::is_exiting() {
            return Err(Response::new(outcome::JOB_EXITING));
        }
        self.subscriber = Some(library.subscribe()?);
        self.last_stale_id = self.backlog.last_id();
        Ok(())
    }

    /// Returns those of `wanted` that are now enabled, which are none unless MSPTI runs.
    fn select_kinds(&mut self, wanted: u32) -> u32 {
        match &mut self.subscriber {
            Some(subscriber) => subscriber.select_kinds(wanted),
            None => 0,
        }
    }

    /// Has libmspti take no new launches, and waits until the device has answered those that it holds.
    fn drain(&mut self, stall_timeout_ms: u32) {
        if stall_timeout_ms == 0 || !hooks::mute_launches() {
            return;
        }
        // A call that is under way reports its launch's id as it returns.
        sys::sleep_ms(LAUNCH_RETURN_MS);
        hooks::mute_calls();

        let started_at = sys::now();
        let mut reached_id = 0;
        let mut reached_at = started_at;
        loop {
            self.collect();
            if self.backlog.last_answered_id() != reached_id {
                reached_id = self.backlog.last_answered_id();
                reached_at = sys::now();
            }
            let timeout_ms = if self.backlog.answers() == 0 {
                stall_timeout_ms.min(SILENT_DRAIN_MS)
            } else if self.backlog.is_last_launch_answered() {
                stall_timeout_ms.min(LAGGING_DRAIN_MS)
            } else {
                stall_timeout_ms
            };
            let has_timed_out = has_elapsed(reached_at, timeout_ms) || has_elapsed(started_at, MAX_DRAIN_MS);
            if self.backlog.is_cleared() || has_timed_out || exit::is_exiting() {
                return;
            }
            sys::sleep_ms(DRAIN_POLL_MS);
        }
    }

    fn end_mspti_for_all(&mut self, reason: &Response) {
        self.unsubscribe(0);
        for client in self.clients.iter_mut() {
            if client.uses_mspti() {
                client.end_mspti(reason);
            }
        }
    }

    fn unsubscribe(&mut self, unanswered_launches: u32) {
        let started_at = sys::wall_time();
        let was_subscribed = self.subscriber.is_some();
        if let Some(subscriber) = self.subscriber.take() {
            subscriber.stop();
        }
        self.distribute(started_at);
        if was_subscribed {
            buffers::release_pages();
            self.backlog.close(unanswered_launches.into());
        }
    }

    /// Has libmspti give back its buffers, and distributes the records.
    fn collect(&mut self) {
        let started_at = sys::wall_time();
        if let Some(subscriber) = &self.subscriber {
            subscriber.flush();
        }
        self.distribute(started_at);
    }

    /// Copies each waiting record to the ring of every client that wants its kind.
    fn distribute(&mut self, flushed_at: u64) {
        let mut deliver = |activity: &Activity| {
            let kind_bit = 1 << (activity.record.kind & 31);
            self.backlog.count(&activity.record);
            for client in self.clients.iter_mut() {
                if client.kinds & kind_bit != 0 {
                    client.ring.push(activity);
                }
            }
        };
        let lost_ranges = ranges::drain(&mut deliver);
        let mut unreadable = 0;
        let overwritten = buffers::drain(|buffer| {
            // SAFETY: libmspti filled the buffer. Its texts live for ever, as it has no destructors.
            let unread_bytes = unsafe { activity::walk(buffer, &mut deliver) };
            unreadable += activity::estimate_records(unread_bytes);
        });
        for Client { ring, .. } in self.clients.iter() {
            ring.count_dropped(lost_ranges + overwritten + unreadable);
            ring.publish();
            ring.header().flushed_at.store(flushed_at, Ordering::Release);
        }
    }
}

fn has_elapsed(since: u64, milliseconds: u32) -> bool {
    sys::now() - since >= u64::from(milliseconds) * MILLISECOND
}
