//! One rank's bridge, on a thread of its own. The other end may be on another host.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracer_analysis::model::{Diagnostic, Time};

use super::{ForRank, Replies, Request};
use crate::capture::TracedProcess;
use crate::os::threads;
use crate::sources::bridge::{Bridge, PythonEvent};
use crate::target::Trainer;

const PART: &str = "tensors";
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum TensorCommand {
    Start(Value),
    Tell(Value),
    /// Has the job remove its hooks, and say so.
    Stop,
}

/// The last is `Gone`.
#[derive(Debug, Deserialize, Serialize)]
pub enum TensorEvent {
    Python(PythonEvent),
    /// With the cause and its remedy, unless it stopped as told or the job has ended.
    Gone(Option<Diagnostic>),
}

/// Connects to the Python of each of these trainers. It ends when no more commands can come.
#[derive(Deserialize, Serialize)]
pub struct SampleTensors {
    pub trainers: Vec<Trainer>,
}

impl Request for SampleTensors {
    const NAME: &str = "tensors";
    type Command = ForRank<TensorCommand>;
    type Reply = ForRank<TensorEvent>;

    fn run(self, commands: Receiver<Self::Command>, replies: Replies<Self::Reply>) -> Result<()> {
        let mut senders = Vec::new();
        for (index, trainer) in self.trainers.into_iter().enumerate() {
            let replies = replies.clone();
            senders.push(start(trainer, move |value| {
                replies.send(ForRank { index, value })
            })?);
        }
        for command in commands {
            if let Some(sender) = senders.get(command.index) {
                let _ = sender.send(command.value);
            }
        }
        Ok(())
    }

    fn shift_reply(reply: &mut Self::Reply, offset: Time) {
        if let TensorEvent::Python(PythonEvent::Step(step)) = &mut reply.value {
            step.time = step.time.saturating_add_signed(offset);
        }
    }
}

fn start(trainer: Trainer, report: impl Fn(TensorEvent) + Send + 'static) -> Result<Sender<TensorCommand>> {
    let (sender, commands) = mpsc::channel();
    threads::spawn(format!("rank {}", trainer.rank.rank), move || {
        let outcome = threads::catch_panic(|| relay(&trainer, &commands, &report));
        report(TensorEvent::Gone(
            outcome.err().map(|error| Diagnostic::of(&error)),
        ));
    })?;
    Ok(sender)
}

fn relay(trainer: &Trainer, orders: &Receiver<TensorCommand>, report: &dyn Fn(TensorEvent)) -> Result<()> {
    let job = TracedProcess::of(trainer)?;
    if !job.has_torch() {
        let has_mindspore = job.rank.versions.contains_key("mindspore");
        ensure!(
            !has_mindspore,
            Diagnostic::new("the tensors of MindSpore cannot be read, only those of PyTorch")
                .with_advice("msprobe's Monitor can, after a restart.")
        );
        bail!(
            Diagnostic::new(format!("pid {} has not loaded PyTorch", job.rank.pid))
                .with_advice("`npu-trace list` shows the trainers.")
        );
    }
    let mut bridge = Bridge::connect(&job.process, &job.maps)?;
    loop {
        match orders.recv_timeout(POLL_INTERVAL) {
            Ok(TensorCommand::Start(settings)) => bridge.start(PART, settings),
            Ok(TensorCommand::Tell(order)) => bridge.tell(PART, order),
            Ok(TensorCommand::Stop) => bridge.stop(PART),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        let mut all = Vec::new();
        let outcome = bridge.poll(&mut all);
        for news in all {
            match news {
                PythonEvent::Stopped { .. } | PythonEvent::Exiting => return Ok(()),
                PythonEvent::Failed { text, .. } => bail!(text),
                news => report(TensorEvent::Python(news)),
            }
        }
        ensure!(
            bridge.dropped == 0,
            "the job had no room for its statistics, as they were not read in time"
        );
        if job.has_ended() {
            return Ok(());
        }
        outcome?;
    }
}
