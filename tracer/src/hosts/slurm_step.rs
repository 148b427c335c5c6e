//! Starts the workers on all nodes of a Slurm job, with one step.
//!
//! Slurm ends a step if one node cannot start its task, and a node that is silent spoils the input of all. The step is then
//! started again without those nodes. They get one step of their own, which shows what is wrong with them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracer_analysis::model::Diagnostic;

use super::bootstrap::Shells;
use super::connection::{Connection, no_answer};
use super::destination::Destination;
use super::slurm::Allocation;
use super::slurm_tasks::{self, Task};
use crate::os::Caller;

/// Once a task has started, the next is waited for this long.
const NEXT_TASK_TIMEOUT: Duration = Duration::from_secs(5);
/// A node is in at most this many steps.
const MAX_ATTEMPTS: u32 = 3;

/// The steps that run, and what has become of each node.
#[derive(Default)]
pub struct Steps {
    pub steps: Vec<Connection>,
    /// Each connection leads to a worker that has just started.
    pub nodes: Vec<(Destination, Result<Connection, Diagnostic>)>,
}

/// What is the same for all steps.
#[derive(Clone)]
pub struct StepStarter {
    pub caller: Arc<Caller>,
    pub timeout: Duration,
    pub needs_root: bool,
}

/// How one attempt has ended.
#[derive(Default)]
struct Attempt {
    done: Steps,
    /// Each of these is to be tried in another step.
    again: Vec<Allocation>,
}

impl StepStarter {
    /// The nodes come in the order of the allocations.
    pub async fn start(self, allocations: Vec<Allocation>) -> Result<Steps> {
        let order: Vec<String> = allocations
            .iter()
            .flat_map(|allocation| allocation.nodes.clone())
            .collect();
        let mut attempts = JoinSet::new();
        let mut all = Steps::default();
        let mut waiting = allocations;
        let mut number = 1;
        loop {
            for allocation in waiting {
                let starter = self.clone();
                attempts.spawn(
                    async move { (number, starter.attempt(allocation, number == MAX_ATTEMPTS).await) },
                );
            }
            let Some(ended) = attempts.join_next().await else {
                break;
            };
            let (ended_number, attempt) = ended?;
            let Attempt { done, again } = attempt?;
            all.steps.extend(done.steps);
            all.nodes.extend(done.nodes);
            waiting = again;
            number = ended_number + 1;
        }
        all.nodes
            .sort_by_cached_key(|(to, _)| order.iter().position(|node| *node == to.name));
        Ok(all)
    }

    async fn attempt(&self, allocation: Allocation, is_last: bool) -> Result<Attempt> {
        let command = allocation.command(slurm_tasks::SCRIPT);
        let step = Connection::open(&command, &self.caller, &Handle::current()).await?;
        let tasks = self.await_tasks(&step, allocation.nodes.len()).await;
        if tasks.len() < allocation.nodes.len() {
            let cause = step.close_for_cause(&no_answer(self.timeout)).await;
            return Ok(Attempt::after_bad_start(&allocation, &tasks, &cause, is_last));
        }

        let connections = tasks.iter().map(|task| &task.connection);
        let mut shells = Shells::greet(&step.outbox, connections, self.timeout).await;
        shells
            .start_workers(self.needs_root, r#"--task "$SLURM_PROCID""#)
            .await;
        let is_spoiled = shells.has_silent_shell();
        let failures = shells.into_failures();
        let mut attempt = Attempt::default();
        if is_spoiled {
            step.close().await;
        } else {
            attempt.done.steps.push(step);
        }
        let mut unfinished = Vec::new();
        for (Task { node, connection }, failure) in tasks.into_iter().zip(failures) {
            let to = allocation.destination(&node);
            match failure {
                Some(failure) => attempt.done.nodes.push((to, Err(failure))),
                None if !is_spoiled => {
                    connection.outbox.start_heartbeat();
                    attempt.done.nodes.push((to, Ok(connection)));
                }
                None if is_last => attempt
                    .done
                    .nodes
                    .push((to, Err("other nodes kept failing to answer".into()))),
                None => unfinished.push(node),
            }
        }
        attempt
            .again
            .extend((!unfinished.is_empty()).then(|| allocation.with_nodes(unfinished)));
        Ok(attempt)
    }

    async fn await_tasks(&self, step: &Connection, count: usize) -> Vec<Task> {
        let mut arrivals = slurm_tasks::of_step(step);
        let mut tasks = Vec::new();
        let mut patience = self.timeout;
        while tasks.len() < count
            && let Ok(Some(task)) = timeout(patience, arrivals.recv()).await
        {
            tasks.push(task);
            patience = self.timeout.min(NEXT_TASK_TIMEOUT);
        }
        tasks
    }
}

impl Attempt {
    /// The nodes that have started their task are tried apart from the others. So are those that srun has not blamed.
    fn after_bad_start(allocation: &Allocation, tasks: &[Task], cause: &Diagnostic, is_last: bool) -> Self {
        let started: HashSet<&str> = tasks.iter().map(|task| task.node.as_str()).collect();
        let is_in_name = |character: char| character.is_alphanumeric() || "-_.".contains(character);
        let blamed: HashSet<&str> = cause.text.split(|character| !is_in_name(character)).collect();
        let is_good = |node: &String| {
            started.contains(node.as_str()) || (started.is_empty() && !blamed.contains(node.as_str()))
        };
        let (good, bad): (Vec<String>, Vec<String>) = allocation.nodes.iter().cloned().partition(is_good);

        let mut attempt = Self::default();
        if is_last || good.is_empty() || bad.is_empty() {
            for to in allocation.nodes.iter().map(|node| allocation.destination(node)) {
                let failure = cause.clone().with_advice(&to.advice);
                attempt.done.nodes.push((to, Err(failure)));
            }
        } else {
            attempt.again = vec![allocation.with_nodes(good), allocation.with_nodes(bad)];
        }
        attempt
    }
}
