//! One rank's bridge, on a thread of its own. The other end may be on another host.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::capture::Job;
use crate::error::describe;
use crate::sources::bridge::{Bridge, News};
use crate::target::Trainer;

const PART: &str = "tensors";
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Order {
    Start(Value),
    Tell(Value),
    /// Has the job remove its hooks, and say so.
    Stop,
}

/// The last is `Gone`.
#[derive(Debug, Deserialize, Serialize)]
pub enum Word {
    News(News),
    /// With the cause and its remedy, unless it stopped as told or the job has ended.
    Gone(Option<String>),
}

pub fn start(trainer: &Trainer, report: impl Fn(Word) + Send + 'static) -> Result<Sender<Order>> {
    let ((sender, orders), trainer) = (mpsc::channel(), trainer.clone());
    thread::Builder::new().name(format!("rank {}", trainer.rank.rank)).spawn(move || {
        report(Word::Gone(relay(&trainer, &orders, &report).err().map(|error| describe(&error))));
    })?;
    Ok(sender)
}

fn relay(trainer: &Trainer, orders: &Receiver<Order>, report: &dyn Fn(Word)) -> Result<()> {
    let job = Job::of(trainer)?;
    if !job.has_torch() {
        let has_mindspore = job.rank.versions.contains_key("mindspore");
        ensure!(
            !has_mindspore,
            "the tensors of MindSpore cannot be read, only those of PyTorch\nmsprobe's Monitor can, after a restart."
        );
        bail!("pid {} has not loaded PyTorch\n`npu-trace list` shows the trainers.", job.rank.pid);
    }
    let mut bridge = Bridge::connect(&job.process, &job.maps)?;
    loop {
        match orders.recv_timeout(POLL_INTERVAL) {
            Ok(Order::Start(settings)) => bridge.start(PART, settings),
            Ok(Order::Tell(order)) => bridge.tell(PART, order),
            Ok(Order::Stop) => bridge.stop(PART),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        let mut all = Vec::new();
        let outcome = bridge.poll(&mut all);
        for news in all {
            match news {
                News::Stopped { .. } | News::Exiting => return Ok(()),
                News::Failed { text, .. } => bail!(text),
                news => report(Word::News(news)),
            }
        }
        ensure!(bridge.dropped == 0, "the job had no room for its statistics, as they were not read in time");
        if job.has_ended() {
            return Ok(());
        }
        outcome?;
    }
}
