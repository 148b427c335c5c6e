//! Connects a capture group to a session in which the hosts capture. `attach` and `doctor` share it.

use std::time::{Duration, Instant};

use tracer_analysis::model::Diagnostic;

use crate::capture::group::{CaptureGroup, CaptureObserver, WindowRule};
use crate::capture::{CaptureCommand, CaptureEvent};
use crate::hosts::{HostEvent, Session};
use crate::os::Clock;
use crate::target::Trainer;
use crate::worker::{ForRank, Request};

/// How often the group sends its commands and shows its progress.
pub const TICK_INTERVAL: Duration = Duration::from_millis(20);

/// The captures of a session's trainers, as one group.
pub struct Captures<R: Request> {
    pub session: Session<R>,
    pub group: CaptureGroup,
    clock: Clock,
    next_tick: Instant,
}

impl<R: Request<Command = ForRank<CaptureCommand>>> Captures<R> {
    /// `trainers` are those with which the session was started.
    pub fn new(session: Session<R>, trainers: &[Trainer], rule: WindowRule) -> Self {
        let mut group = CaptureGroup::new(rule);
        for (trainer, send) in trainers.iter().zip(session.trainer_senders()) {
            group.add(trainer.rank.clone(), send);
        }
        Self {
            session,
            group,
            clock: Clock::start(),
            next_tick: Instant::now(),
        }
    }

    /// Keeps the group going, and returns a host's event if one comes soon.
    pub fn poll(&mut self, observer: &mut dyn CaptureObserver) -> Option<(usize, HostEvent<R::Reply>)> {
        let event = self.session.receive_within(Duration::ZERO);
        if event.is_none() || Instant::now() >= self.next_tick {
            self.group.tick(self.clock.now(), observer);
            self.next_tick = Instant::now() + TICK_INTERVAL;
        }
        event.or_else(|| self.session.receive_within(TICK_INTERVAL))
    }

    pub fn on_event(
        &mut self,
        host: usize,
        event: ForRank<CaptureEvent>,
        observer: &mut dyn CaptureObserver,
    ) {
        if let Some(index) = self.session.trainer_of(host, &event) {
            self.group
                .on_event(index, event.value, self.clock.now(), observer);
        }
    }

    /// Ends, as failed, each capture on the host that has not ended yet.
    pub fn fail_host(&mut self, host: usize, error: &Diagnostic, observer: &mut dyn CaptureObserver) {
        for index in &self.session.hosts[host].trainers {
            self.group.on_event(
                *index,
                CaptureEvent::Failed(error.clone()),
                self.clock.now(),
                observer,
            );
        }
    }
}
