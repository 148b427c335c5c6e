//! Reads a process that may be a trainer, and describes it as one.

use std::fs;

use procfs::process::Stat;
use tracer_analysis::model::Diagnostic;

use super::cann::Install;
use super::command_line::CommandLine;
use super::environment::Environment;
use super::job_key::JobKey;
use super::maps::Maps;
use super::process::Process;
use super::rank_variables::{DEVICE_VARIABLES, SIZE_VARIABLES, rank_variable_names};
use super::trainer::Trainer;
use super::trainer_hints::{has_device_threads, may_train};
use super::{identity, pod_rank, rank_table};
use crate::os::ProcessTree;

/// A container's id, as it appears in the path of its control group, has this many hexadecimal digits.
const CONTAINER_ID_DIGITS: usize = 64;
const SHORT_CONTAINER_ID_DIGITS: usize = 12;

/// A process with a framework or CANN in it.
pub(super) struct Candidate {
    pub process: Process,
    pub maps: Maps,
    pub environment: Environment,
    pub has_device_threads: bool,
    pub has_device_open: bool,
}

impl Candidate {
    /// Returns `None` for a process that cannot be a trainer, such as MindSpore's scheduler.
    pub fn examine(pid: u32) -> Option<Self> {
        if !may_train(pid) {
            return None;
        }
        let candidate = Self::of(Process::open(pid).ok()?);
        let is_scheduler = candidate.environment.get("MS_ROLE") == Some("MS_SCHED");
        (!is_scheduler).then_some(candidate)
    }

    pub fn of(process: Process) -> Self {
        let maps = Maps::read(&process).unwrap_or_default();
        let environment = Environment::read(&process, &maps);
        let has_device_threads = has_device_threads(&process);
        let has_device_open = identity::opened_devices(&process).next().is_some();
        Self {
            process,
            maps,
            environment,
            has_device_threads,
            has_device_open,
        }
    }

    pub fn control_groups(&self) -> String {
        fs::read_to_string(self.process.path("cgroup")).unwrap_or_default()
    }

    /// Without `uses_variables`, the variables that give a rank or a device count as inherited.
    pub fn describe(
        &self,
        tree: &ProcessTree,
        stat: &Stat,
        has_device: bool,
        uses_variables: bool,
    ) -> Trainer {
        let Self {
            process,
            maps,
            environment,
            ..
        } = self;
        let foreign_variables = if uses_variables {
            pod_rank::foreign_variables(tree, process, environment)
        } else {
            let others = SIZE_VARIABLES
                .into_iter()
                .chain(DEVICE_VARIABLES)
                .chain(rank_table::VARIABLES);
            rank_variable_names().chain(others).collect()
        };
        let own_variables = environment.without(&foreign_variables);
        let install = Install::find(process, maps);
        let rank = identity::identify(process, maps, &own_variables, install.as_ref());
        let needs_table = uses_variables && rank.is_rank_inferred && install.is_some();
        let rank_table_error = if needs_table {
            rank_table::rank_of(process, environment, rank.device).err()
        } else {
            None
        };
        let groups = self.control_groups();
        let container = groups
            .split(|c: char| !c.is_ascii_hexdigit())
            .rfind(|word| word.len() == CONTAINER_ID_DIGITS);
        Trainer {
            job: JobKey::of(process, environment, stat.pgrp),
            world_size: rank.world_size,
            rank,
            command: stat.comm.clone(),
            title: CommandLine::read(process.pid()).title(),
            parent: stat.ppid as u32,
            start_time: stat.starttime,
            container: container.map(|id| id[..SHORT_CONTAINER_ID_DIGITS].into()),
            has_device,
            rank_table_error: rank_table_error.as_ref().map(Diagnostic::of),
            controllers: Vec::new(),
        }
    }
}
