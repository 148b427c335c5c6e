//! Runs one rank's capture on a thread of its own.

use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use anyhow::Result;
use tracer_analysis::model::Diagnostic;

use super::channel::{CaptureChannel, CaptureCommand, CaptureEvent};
use super::options::CaptureOptions;
use super::process::TracedProcess;
use super::rank_capture::RankCapture;
use super::sink::StepSink;
use crate::os::threads;
use crate::target::Trainer;

/// Returns where the capture takes commands, and its thread. That gives the sink back once the last probe is
/// out of the job. `on_event` must never wait.
pub fn start<S: StepSink + Send + 'static>(
    trainer: &Trainer,
    options: &CaptureOptions,
    mut sink: S,
    on_event: impl Fn(CaptureEvent) + Send + 'static,
) -> Result<(Sender<CaptureCommand>, JoinHandle<S>)> {
    let (sender, commands) = mpsc::channel();
    let channel = CaptureChannel {
        send_event: Box::new(on_event),
        commands,
    };
    let trainer = trainer.clone();
    let options = options.for_rank(&trainer.rank);
    let thread = threads::spawn(format!("rank {}", trainer.rank.rank), move || {
        report_failure(&channel, || {
            RankCapture::attach(TracedProcess::of(&trainer)?, &options)?.run(&mut sink, &channel);
            Ok(())
        });
        sink
    })?;
    Ok((sender, thread))
}

/// The group waits for a last event from each rank, so even a panic must give one.
fn report_failure(channel: &CaptureChannel, capture: impl FnOnce() -> Result<()>) {
    if let Err(error) = threads::catch_panic(capture) {
        (channel.send_event)(CaptureEvent::Failed(Diagnostic::of(&error)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_that_panics_ends_as_failed() {
        let (sender, events) = mpsc::channel();
        let send_event = Box::new(move |event| sender.send(event).unwrap());
        let channel = CaptureChannel {
            send_event,
            commands: mpsc::channel().1,
        };

        report_failure(&channel, || panic!("index {} is out of range", 7));

        let Ok(CaptureEvent::Failed(error)) = events.try_recv() else {
            panic!("no failure was reported")
        };
        assert_eq!(error.text, "internal error: index 7 is out of range");
    }
}
