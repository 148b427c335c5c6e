//! Tells to which job of Ray a process belongs. Actors are children of the raylet, so ancestry does not say that.
//!
//! Each driver and each worker keeps its log files open. They lie in the folder of the cluster's session, whose name is
//! the same on all hosts.

use std::path::{Path, PathBuf};

use crate::target::process::Process;

const DRIVER_LOG: &str = "python-core-driver-";
const WORKER_OUTPUT: &str = "worker-";
/// A worker writes this before the job's id into its output, when it is given to a job.
const JOB_MARK: &str = ":job_id:";
const JOB_ID_DIGITS: usize = 8;
/// In the name of its output, a worker that was started ahead of any job has this id.
const NO_JOB: &str = "ffffffff";

/// One job of one Ray cluster.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct RayJob {
    /// The name of the session's folder.
    pub session: String,
    /// Such as `01000000`.
    pub id: String,
}

/// A driver or a worker of Ray.
#[derive(Clone, Debug)]
pub(super) struct RayProcess {
    pub job: RayJob,
    pub is_driver: bool,
}

impl RayProcess {
    /// Returns `None` for any other process. That includes a child that has inherited the open files of one.
    pub fn of(process: &Process) -> Option<Self> {
        let files: Vec<PathBuf> = process.open_files().collect();
        // A driver that a job's supervisor has started may still hold that worker's output.
        let driver = files.iter().find_map(|file| Self::of_driver(process, file));
        driver.or_else(|| files.iter().find_map(|file| Self::of_worker(process, file)))
    }

    /// The file is `python-core-driver-<job><more digits>_<pid>.log`.
    fn of_driver(process: &Process, file: &Path) -> Option<Self> {
        let name = file.file_name()?.to_str()?.strip_prefix(DRIVER_LOG)?;
        let digits = name.strip_suffix(&format!("_{}.log", process.inner_pid()))?;
        Some(Self {
            job: RayJob::new(file, digits)?,
            is_driver: true,
        })
    }

    /// The file is `worker-<worker>-<job>-<pid>.out`.
    fn of_worker(process: &Process, file: &Path) -> Option<Self> {
        let name = file.file_name()?.to_str()?.strip_prefix(WORKER_OUTPUT)?;
        let ids = name.strip_suffix(&format!("-{}.out", process.inner_pid()))?;
        let job = match ids.split_once('-') {
            Some((_, id)) if id != NO_JOB => RayJob::new(file, id),
            _ => RayJob::new(file, process.read_text(file)?.split_once(JOB_MARK)?.1),
        };
        Some(Self {
            job: job?,
            is_driver: false,
        })
    }
}

impl RayJob {
    /// `log` is `SESSION/logs/NAME`, and `digits` begin with the job's id.
    fn new(log: &Path, digits: &str) -> Option<Self> {
        Some(Self {
            session: log.ancestors().nth(2)?.file_name()?.to_str()?.into(),
            id: digits.get(..JOB_ID_DIGITS)?.into(),
        })
    }
}
