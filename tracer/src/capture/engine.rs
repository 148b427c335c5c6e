//! Decides whether the steps of a process are those of an inference engine, and of which.
//!
//! A server's worker is known by its title. Any other process is known by its Python stacks, which are read from outside.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracer_analysis::model::Diagnostic;

use super::options::CaptureOptions;
use super::process::TracedProcess;
use crate::sources::training_loop::TrainingLoop;
use crate::target::engines::{Engine, catalogue};

/// A script spends some time between its calls of an engine, so its stacks are read several times.
const LOOKS: u32 = 10;
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

fn has_steps(engine: &&Engine) -> bool {
    !engine.step.begins.is_empty()
}

/// The engine whose steps the capture follows. It fails only if the user has named one that is not known.
pub fn find(job: &TracedProcess, options: &CaptureOptions) -> Result<Option<&'static Engine>> {
    if let Some(name) = options.marking_engine() {
        let engine = catalogue().engine(name).filter(has_steps);
        return Ok(Some(engine.ok_or_else(|| unknown_engine(name))?));
    }
    let is_steered = options.step_marker.is_some() || options.python.counts_by_job;
    if is_steered || options.start.is_of_new_job() || !job.has_torch() {
        return Ok(None);
    }
    Ok(match &job.rank.role {
        Some(role) => catalogue().engine(&role.engine).filter(has_steps),
        None => find_by_stacks(job),
    })
}

/// A training job may generate too, to evaluate or for reinforcement learning. Its steps are still its optimizer's.
fn find_by_stacks(job: &TracedProcess) -> Option<&'static Engine> {
    let mut python = TrainingLoop::open(&job.process, &job.maps, 0)?;
    if python.optimizers() > 0 {
        return None;
    }
    for _ in 0..LOOKS {
        let files = python.files_on_stacks();
        let is_running = |engine: &&Engine| {
            let mut endings = engine.step.loop_files.iter();
            endings.any(|ending| files.iter().any(|file| file.ends_with(ending)))
        };
        if let Some(engine) = catalogue().engines.iter().filter(has_steps).find(is_running) {
            return Some(engine).filter(|_| !python.is_training());
        }
        thread::sleep(LOOK_INTERVAL);
    }
    None
}

fn unknown_engine(name: &str) -> Diagnostic {
    let engines = catalogue().engines.iter().filter(has_steps);
    let names: Vec<&str> = engines.map(|engine| engine.name.as_str()).collect();
    Diagnostic::new(format!("no steps are known for the engine {name}")).with_advice(format!(
        "They are known for {}. Describe others with --engines FILE.",
        names.join(", ")
    ))
}
