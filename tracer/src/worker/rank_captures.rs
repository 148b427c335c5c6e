//! Runs a capture for each trainer of a request, and passes commands and events between them and the coordinator.

use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;

use anyhow::Result;

use super::ForRank;
use crate::capture::{CaptureCommand, CaptureEvent, CaptureOptions, StepSink, thread};
use crate::os::threads;
use crate::target::Trainer;

/// A capture that has sent its last event.
pub struct EndedCapture<S> {
    pub last_event: Option<CaptureEvent>,
    /// It gives the sink back once the last probe is out of the job.
    pub thread: JoinHandle<S>,
}

/// Returns when every capture has ended, with them in the order of `trainers`.
pub fn run<S: StepSink + Send + 'static>(
    trainers: &[Trainer],
    sinks: Vec<S>,
    options: &CaptureOptions,
    commands: Receiver<ForRank<CaptureCommand>>,
    send_event: impl Fn(ForRank<CaptureEvent>) + Clone + Send + 'static,
) -> Result<Vec<EndedCapture<S>>> {
    let (end_sender, ends) = mpsc::channel();
    let mut senders = Vec::new();
    let mut captures = Vec::new();
    for (index, (trainer, sink)) in trainers.iter().zip(sinks).enumerate() {
        let send_event = send_event.clone();
        let end_sender = end_sender.clone();
        let on_event = move |event: CaptureEvent| {
            let last_event = event.is_last().then(|| event.clone());
            send_event(ForRank { index, value: event });
            if let Some(event) = last_event {
                let _ = end_sender.send((index, event));
            }
        };
        let (sender, thread) = thread::start(&trainer.among(trainers.iter()), options, sink, on_event)?;
        senders.push(sender);
        captures.push(EndedCapture {
            last_event: None,
            thread,
        });
    }
    drop(end_sender);

    threads::spawn("commands", move || {
        for command in commands {
            if let Some(sender) = senders.get(command.index) {
                let _ = sender.send(command.value);
            }
        }
    })?;
    for (index, event) in ends.iter().take(captures.len()) {
        captures[index].last_event = Some(event);
    }
    Ok(captures)
}
