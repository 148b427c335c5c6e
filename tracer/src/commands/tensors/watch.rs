//! The main loop of `tensors`: it passes the ranks' events on, follows msprobe's file, and decides when to stop.

use std::time::Duration;

use anyhow::Result;
use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{SECOND, Time};

use super::config_file::ConfigFile;
use super::gaps::EarlyEnd;
use super::observer::TensorObserver;
use super::sampler::TensorSampler;
use super::saved_inputs::InputsWriter;
use crate::exporters::Exporters;
use crate::hosts::{HostEvent, Session};
use crate::os::Clock;
use crate::sources::bridge::PythonEvent;
use crate::worker::ForRank;
use crate::worker::tensors::{SampleTensors, TensorEvent};

const TICK_INTERVAL: Duration = Duration::from_millis(50);
/// How long the ranks may take to confirm that their hooks are removed.
const STOP_TIMEOUT: Time = 10 * SECOND;
/// How long the step of the first alert may take to end on every rank. It may never end.
const ALERT_STEP_TIMEOUT: Time = 60 * SECOND;
/// After this many interruptions, the ranks' confirmations are not waited for.
const MAX_INTERRUPTIONS: usize = 2;

/// What ends a run, besides the last step of its window.
#[derive(Clone, Copy)]
pub struct StopConditions {
    /// How long to go on after the first sampled step.
    pub duration: Option<Time>,
    /// Stop once the step with the first anomaly has ended.
    pub until_alert: bool,
    /// Give up when no step has ended for this long.
    pub no_step_timeout: Time,
}

/// Everything that the main loop connects.
pub(super) struct WatchLoop<'a> {
    pub session: Session<SampleTensors>,
    pub sampler: &'a mut TensorSampler,
    pub exporters: &'a Exporters,
    pub config_file: Option<&'a mut ConfigFile>,
    pub inputs_writer: Option<&'a mut InputsWriter>,
    pub observer: &'a mut dyn TensorObserver,
}

/// The moments from which the stop conditions count.
struct StopTimers {
    conditions: StopConditions,
    last_report_at: Time,
    first_sample_at: Option<Time>,
    first_alert_at: Option<Time>,
}

impl WatchLoop<'_> {
    /// Runs until every rank has ended. Returns the reason if that was before the end that the user asked for.
    pub fn run(mut self, conditions: StopConditions) -> Result<Option<EarlyEnd>> {
        let clock = Clock::start();
        let mut timers = StopTimers::new(conditions, clock.now());
        let mut early_end = None;
        let mut stopped_at = None;
        while !self.sampler.is_over() && self.observer.interruptions() < MAX_INTERRUPTIONS {
            let event = self.session.receive_within(TICK_INTERVAL);
            let now = clock.now();
            if let Some((host, event)) = event {
                for (index, event) in self.rank_events(host, event) {
                    if matches!(event, TensorEvent::Python(PythonEvent::Step(_))) {
                        timers.last_report_at = now;
                    }
                    self.on_event(index, event, now);
                }
            }
            export(self.exporters, self.sampler.tick(now)?);
            let config_says_stop = self.follow_config_file(now);
            self.observer.progress(self.sampler, now - timers.last_report_at);

            if let Some(stopped_at) = stopped_at {
                if now - stopped_at >= STOP_TIMEOUT {
                    break;
                }
                continue;
            }
            early_end = if self.observer.interruptions() > 0 {
                Some(EarlyEnd::Interrupted)
            } else {
                timers.time_out(now)
            };
            if early_end.is_some() || config_says_stop || timers.is_done(self.sampler, now) {
                self.sampler.stop();
                stopped_at = Some(now);
            }
        }
        export(self.exporters, self.sampler.finish()?);

        let has_failure = self.sampler.ranks.iter().any(|rank| rank.failure.is_some());
        let has_job_ended = stopped_at.is_none() && !self.sampler.is_complete() && !has_failure;
        Ok(early_end.or(has_job_ended.then_some(EarlyEnd::JobEnded)))
    }

    /// Returns each event with the index of its rank. A host that is lost gives a last event for each of its ranks.
    fn rank_events(&self, host: usize, event: HostEvent<ForRank<TensorEvent>>) -> Vec<(usize, TensorEvent)> {
        match event {
            HostEvent::Reply(reply) => match self.session.trainer_of(host, &reply) {
                Some(index) => vec![(index, reply.value)],
                None => Vec::new(),
            },
            HostEvent::Failed(error) => {
                let host = &self.session.hosts[host];
                let error = error.prefixed(format!("lost {}", host.name));
                let last_event = || TensorEvent::Ended {
                    failure: Some(error.clone()),
                };
                host.trainers.iter().map(|index| (*index, last_event())).collect()
            }
            HostEvent::Done => Vec::new(),
        }
    }

    fn on_event(&mut self, index: usize, event: TensorEvent, now: Time) {
        if let (Some(writer), TensorEvent::Python(event)) = (&mut self.inputs_writer, &event) {
            writer.on_event(self.sampler.samples.ranks[index].label.rank, event);
        }
        self.sampler.on_event(index, event, now);
    }

    /// Applies an edit of msprobe's file, if there is one. Returns whether the edit says to stop.
    fn follow_config_file(&mut self, now: Time) -> bool {
        let Some(file) = &mut self.config_file else {
            return false;
        };
        let notices_before = file.notices.len();
        let edit = file.poll(now);
        for notice in &file.notices[notices_before..] {
            self.observer.config_notice(notice);
        }
        let Some(edit) = edit else { return false };
        self.sampler.change_settings(edit.settings, edit.is_paused);
        edit.asks_to_stop
    }
}

impl StopTimers {
    fn new(conditions: StopConditions, now: Time) -> Self {
        Self {
            conditions,
            last_report_at: now,
            first_sample_at: None,
            first_alert_at: None,
        }
    }

    fn time_out(&self, now: Time) -> Option<EarlyEnd> {
        let waited = now - self.last_report_at;
        (waited > self.conditions.no_step_timeout).then_some(EarlyEnd::NoStep { waited })
    }

    /// Whether `--duration` or `--until-alert` is fulfilled.
    fn is_done(&mut self, sampler: &TensorSampler, now: Time) -> bool {
        if let Some(duration) = self.conditions.duration
            && !sampler.samples.steps.is_empty()
            && now - *self.first_sample_at.get_or_insert(now) >= duration
        {
            return true;
        }
        match sampler.samples.alerts.anomalies.first() {
            Some(anomaly) if self.conditions.until_alert => {
                let since = *self.first_alert_at.get_or_insert(now);
                sampler.has_passed(anomaly.step) || now - since > ALERT_STEP_TIMEOUT
            }
            _ => false,
        }
    }
}

fn export(exporters: &Exporters, messages: Vec<MonitorMessage>) {
    for message in messages {
        exporters.send(message);
    }
}
