//! Examines the process to trace, without changing or stopping it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use tracer_analysis::model::{Diagnose, Diagnostic, Notice, Rank};

use crate::target::cann::{self, Install, Mspti};
use crate::target::{Controller, Environment, Maps, Process, Trainer, identity};

/// What a user accepts with `--allow-old-mspti`.
pub const OLD_MSPTI_COST: &str = "on CANN 8, loading libmspti cannot be undone: until the job restarts, \
    torch_npu.profiler and msprof would lack its host-side records. Training is not affected";

/// A process to trace, with what has been read about it from outside.
pub struct TracedProcess {
    pub process: Process,
    pub maps: Maps,
    pub environment: Environment,
    /// The CANN that it has loaded.
    pub install: Option<Install>,
    pub rank: Rank,
    /// The controllers whose phases its capture records.
    pub controllers: Vec<Controller>,
    /// This file is tied to the address space that it was opened on, so it shows an `exec` too.
    memory: File,
    /// The size of the code of its libraries, as the kernel last gave it.
    library_code_size: String,
}

impl TracedProcess {
    pub fn examine(process: Process) -> Result<Self> {
        let memory = process.memory().diagnose(|| {
            Diagnostic::new(format!("may not look into process {}", process.pid()))
                .with_advice("In a container, npu-trace needs CAP_SYS_PTRACE")
        })?;
        let maps = Maps::read(&process)?;
        let environment = Environment::read(&process, &maps);
        let install = Install::find(&process, &maps);
        let rank = identity::identify(&process, &maps, &environment, install.as_ref());
        Ok(Self {
            process,
            maps,
            environment,
            install,
            rank,
            controllers: Vec::new(),
            memory,
            library_code_size: String::new(),
        })
    }

    /// Examines a trainer that was found earlier, and keeps the rank that it was given then.
    pub fn of(trainer: &Trainer) -> Result<Self> {
        let pid = trainer.rank.pid;
        let process = Process::open(pid)?;
        ensure!(
            process.start_time() == trainer.start_time,
            "process {pid} has exited"
        );
        Ok(Self {
            rank: trainer.rank.clone(),
            controllers: trainer.controllers.clone(),
            ..Self::examine(process)?
        })
    }

    /// Whether the process has mapped or unmapped code since the last call.
    pub fn has_loaded_code(&mut self) -> bool {
        let Ok(status) = self.process.status() else {
            return false;
        };
        let Some(size) = status.field("VmLib") else {
            return false;
        };
        let has_changed = size != self.library_code_size;
        self.library_code_size = size.into();
        has_changed
    }

    pub fn refresh_maps(&mut self) -> Result<()> {
        self.maps = Maps::read(&self.process)?;
        Ok(())
    }

    /// Whether the process has exited, or has replaced itself with another program.
    pub fn has_ended(&self) -> bool {
        // Reading an unmapped address gives an error in a live address space, and no bytes in a dead one.
        matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    pub fn has_torch(&self) -> bool {
        self.rank.versions.contains_key("torch")
    }

    /// The libmspti to use, or why there is none.
    pub fn usable_mspti(&self, allow_old: bool) -> Result<Mspti, Notice> {
        let install = self.install.as_ref().ok_or_else(cann::not_loaded)?;
        let mspti = install.mspti(&self.process, &self.maps, &self.environment)?;
        if is_loading_irreversible(&mspti) && !allow_old {
            let advice = "Add --allow-old-mspti to accept that, or --no-agent to do without.";
            return Err(cann::unusable(OLD_MSPTI_COST, advice));
        }
        Ok(mspti)
    }

    /// Whether the device's data could be recorded, but only if the user accepts [`OLD_MSPTI_COST`].
    pub fn needs_consent(&self) -> bool {
        self.usable_mspti(true)
            .is_ok_and(|mspti| is_loading_irreversible(&mspti))
    }
}

fn is_loading_irreversible(mspti: &Mspti) -> bool {
    mspti.is_old_generation && !mspti.is_loaded
}
