//! The worker's side of `tensors`: a thread for each rank, which relays between the coordinator and that rank's Python.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracer_analysis::model::{Diagnostic, Time};

use super::{ForRank, Replies, Request};
use crate::capture::TracedProcess;
use crate::os::threads;
use crate::sources::bridge::{Bridge, PythonEvent};
use crate::sources::training_loop::TrainingLoop;
use crate::target::Trainer;
use crate::target::engines::engine_of;

/// The names of the parts in tracer-agent/python/.
const TORCH_PART: &str = "tensors";
const MINDSPORE_PART: &str = "mindspore_tensors";
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A command for the part `tensors` in one rank's Python.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum TensorCommand {
    /// Starts sampling, with these settings and this plan of steps.
    Start(Value),
    /// Replaces the settings, and perhaps the plan, from the next step on.
    Update(Value),
    /// Makes the job remove our hooks, and confirm that.
    Stop,
}

/// An event from one rank. The last is `Ended`.
#[derive(Debug, Deserialize, Serialize)]
pub enum TensorEvent {
    Python(PythonEvent),
    /// The rank is no longer sampled. There is no failure if it was stopped, or if the job has ended.
    Ended {
        failure: Option<Diagnostic>,
    },
}

/// A request to connect to the Python of each of these trainers. It ends when no more commands can come.
#[derive(Deserialize, Serialize)]
pub struct SampleTensors {
    pub trainers: Vec<Trainer>,
    /// The Python function whose return ends a step, if the user has named one.
    pub marker: Option<String>,
}

impl Request for SampleTensors {
    const NAME: &str = "tensors";
    type Command = ForRank<TensorCommand>;
    type Reply = ForRank<TensorEvent>;

    fn run(self, commands: Receiver<Self::Command>, replies: Replies<Self::Reply>) -> Result<()> {
        let mut senders = Vec::new();
        for (index, trainer) in self.trainers.into_iter().enumerate() {
            let replies = replies.clone();
            let send = move |value| replies.send(ForRank { index, value });
            senders.push(start_relay(trainer, self.marker.clone(), send)?);
        }
        for command in commands {
            if let Some(sender) = senders.get(command.index) {
                // A rank that has ended needs no more commands.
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

fn start_relay(
    trainer: Trainer,
    marker: Option<String>,
    send: impl Fn(TensorEvent) + Send + 'static,
) -> Result<Sender<TensorCommand>> {
    let (sender, commands) = mpsc::channel();
    threads::spawn(format!("rank {}", trainer.rank.rank), move || {
        let outcome = threads::catch_panic(|| relay(&trainer, marker.as_deref(), &commands, &send));
        let failure = outcome.err().map(|error| Diagnostic::of(&error));
        send(TensorEvent::Ended { failure });
    })?;
    Ok(sender)
}

fn relay(
    trainer: &Trainer,
    marker: Option<&str>,
    commands: &Receiver<TensorCommand>,
    send: &dyn Fn(TensorEvent),
) -> Result<()> {
    let traced = TracedProcess::of(trainer)?;
    let part = part_for(&traced)?;
    let is_server = trainer.rank.role.as_ref().is_some_and(|role| role.is_server);
    let engine = engine_of(&trainer.rank).filter(|_| is_server);
    let mut bridge = Bridge::connect(&traced.process, &traced.maps)?;
    loop {
        match commands.recv_timeout(POLL_INTERVAL) {
            Ok(TensorCommand::Start(mut settings)) => {
                settings["marker"] = json!(marker);
                settings["engine"] = json!(engine.map(|engine| &engine.step));
                bridge.start(part, settings);
            }
            Ok(TensorCommand::Update(settings)) => bridge.send_command(part, settings),
            Ok(TensorCommand::Stop) => bridge.stop(part),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        let mut events = Vec::new();
        // The events that came before an error still count, and a job that has ended is no error.
        let polled = bridge.poll(&mut events);
        for event in events {
            match event {
                PythonEvent::Stopped { .. } | PythonEvent::Exiting => return Ok(()),
                PythonEvent::Failed { text, .. } => bail!(text),
                event => send(TensorEvent::Python(event)),
            }
        }
        ensure!(
            bridge.dropped == 0,
            "the job had no room for its statistics, as they were not read in time"
        );
        if traced.has_ended() {
            return Ok(());
        }
        polled?;
    }
}

fn part_for(traced: &TracedProcess) -> Result<&'static str> {
    let has_mindspore = traced.rank.versions.contains_key("mindspore");
    // A job may load both frameworks, for its data or through transformers.
    let trains_with_torch = || {
        traced.rank.versions.contains_key("torch_npu")
            || TrainingLoop::open(&traced.process, &traced.maps, 0)
                .is_some_and(|mut python| python.has_torch_optimizer())
    };
    if has_mindspore && !trains_with_torch() {
        return Ok(MINDSPORE_PART);
    }
    if traced.has_torch() {
        return Ok(TORCH_PART);
    }
    let text = format!("pid {} has loaded neither PyTorch nor MindSpore", traced.rank.pid);
    bail!(Diagnostic::new(text).with_advice("`npu-trace list` shows the trainers."))
}
