//! `doctor`: the checks of every host, and of the trainers on it.

use anyhow::Result;
use tracer_analysis::model::Diagnostic;

use super::captures::Captures;
use super::job::FoundJobs;
use crate::capture::CaptureOptions;
use crate::capture::group::{CaptureObserver, WindowRule};
use crate::hosts::HostEvent;
use crate::target::Trainer;
use crate::worker::doctor::{Check, CheckState, Examine, ExamineReply};

/// Returns the checks in the order of the hosts. Only with `with_capture` is a trainer touched, or the observer called.
pub fn run(
    found: &FoundJobs,
    trainers: &[Trainer],
    options: &CaptureOptions,
    with_capture: bool,
    observer: &mut dyn CaptureObserver,
) -> Result<Vec<Check>> {
    let request = |_: &_, trainers| Examine {
        trainers,
        options: options.clone(),
        with_capture,
    };
    let session = found.hosts.start_everywhere(trainers, request)?;
    let mut by_host: Vec<Vec<Check>> = vec![Vec::new(); session.hosts.len()];
    let mut captures = Captures::new(session, trainers, WindowRule::Independent);
    while !captures.session.is_over() {
        let event = if with_capture {
            captures.poll(observer)
        } else {
            captures.session.receive()
        };
        match event {
            Some((host, HostEvent::Reply(ExamineReply::Event(event)))) => {
                captures.on_event(host, event, observer)
            }
            Some((host, HostEvent::Reply(ExamineReply::Checks(checks)))) => by_host[host] = checks,
            Some((host, HostEvent::Failed(error))) => by_host[host].push(failed_connection(error)),
            Some((_, HostEvent::Done)) | None => {}
        }
    }

    let mut checks = Vec::new();
    for failure in &found.hosts.failures {
        checks.push(Check {
            host: Some(failure.name.clone()),
            ..failed_connection(failure.diagnostic.clone())
        });
    }
    for (host, own_checks) in captures.session.hosts.iter().zip(by_host) {
        let name = (!host.is_local).then(|| host.name.clone());
        checks.extend(own_checks.into_iter().map(|check| Check {
            host: name.clone(),
            ..check
        }));
    }
    for notice in &found.notices {
        let state = if notice.incomplete {
            CheckState::Failed
        } else {
            CheckState::Warning
        };
        checks.push(Check::new("ranks", state, notice.diagnostic.text.as_str()));
    }
    Ok(checks)
}

fn failed_connection(error: Diagnostic) -> Check {
    Check::new("connection", CheckState::Failed, error)
}
