//! Checks from outside that an engine which gets no batch really has no work.
//!
//! A worker also gets none if its scheduler is stuck. The scheduler runs in the worker, or in the worker's parent.

use tracer_analysis::model::snapshot::EngineState;
use tracer_analysis::model::{MILLISECOND, Role, Time};

use crate::capture::process::TracedProcess;
use crate::sources::engine_state::EngineThread;
use crate::sources::stacks::PythonReader;
use crate::target::{Maps, Process};

const LOOK_INTERVAL: Time = 200 * MILLISECOND;
/// A single look may meet a request that has only just come.
const MIN_LOOKS_WITH_WORK: u32 = 2;

/// The stacks of a worker and of its scheduler.
pub struct WorkCheck {
    processes: Vec<EngineProcess>,
    looked_at: Time,
    /// How many looks in a row have found work.
    looks_with_work: u32,
}

struct EngineProcess {
    process: Process,
    python: PythonReader,
    role: Role,
}

impl EngineProcess {
    fn open(pid: u32, role: &Role) -> Option<Self> {
        let process = Process::open(pid).ok()?;
        let python = PythonReader::open(&process, &Maps::read(&process).ok()?).ok()?;
        let role = role.clone();
        Some(Self {
            process,
            python,
            role,
        })
    }

    fn has_work(&mut self) -> bool {
        let state =
            EngineThread::find(&mut self.python, &self.process, &self.role).and_then(|thread| thread.state);
        matches!(state, Some(EngineState::Working | EngineState::Waiting))
    }
}

impl WorkCheck {
    pub fn open(job: &TracedProcess) -> Self {
        let mut processes = Vec::new();
        if let Some(role) = &job.rank.role {
            let parent = job
                .process
                .status()
                .ok()
                .and_then(|status| status.field("PPid")?.parse().ok());
            let controllers = job.controllers.iter();
            let scheduler =
                controllers.filter(|other| Some(other.pid) == parent && other.role.engine == role.engine);
            processes.extend(EngineProcess::open(job.rank.pid, role));
            processes.extend(
                scheduler.filter_map(|scheduler| EngineProcess::open(scheduler.pid, &scheduler.role)),
            );
        }
        Self {
            processes,
            looked_at: 0,
            looks_with_work: 0,
        }
    }

    /// Whether the engine keeps having work. It looks again if that is due.
    pub fn finds_work(&mut self, now: Time) -> bool {
        if now - self.looked_at >= LOOK_INTERVAL {
            self.looked_at = now;
            let has_work = self.processes.iter_mut().any(EngineProcess::has_work);
            self.looks_with_work = if has_work {
                self.looks_with_work.saturating_add(1)
            } else {
                0
            };
        }
        self.looks_with_work >= MIN_LOOKS_WITH_WORK
    }

    /// A batch has come, so the earlier looks mean nothing. The next one waits for a whole interval.
    pub fn reset(&mut self, now: Time) {
        self.looked_at = now;
        self.looks_with_work = 0;
    }
}
