//! Probes two functions of npu-trace itself, to learn whether probes work here and what a hit costs.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use super::cost::{HitCosts, TRIAL_FUNCTIONS};
use super::link::Link;
use super::linker::Linker;
use crate::target::{Maps, Process};

/// One success serves every capture of this process. Trials at the same time would slow each other down.
pub fn measure_hit_costs(linker: &mut Linker) -> Result<HitCosts> {
    static MEASURED: Mutex<Option<HitCosts>> = Mutex::new(None);
    let mut measured = MEASURED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(hit_costs) = *measured {
        return Ok(hit_costs);
    }
    let maps = Maps::read(&Process::open(std::process::id())?)?;
    let link = |function: extern "C" fn()| {
        let (file, offset) = maps
            .code_at(function as usize as u64)
            .context("cannot find our own code")?;
        linker.link_one(std::process::id(), &file.handle, offset, false)
    };
    let links: Vec<Link> = TRIAL_FUNCTIONS.into_iter().map(link).collect::<Result<_>>()?;
    let hit_costs = HitCosts::measure();
    for link in links {
        linker.close_soon(link);
    }
    Ok(*measured.insert(hit_costs))
}
