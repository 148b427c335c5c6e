//! Keeps the tracers off the job's cores. A training host has cores to spare; this machine may have two.

use std::{io, mem};

use anyhow::{Result, ensure};

/// Some of the processor cores.
#[derive(Clone, Copy)]
pub struct CoreSet(libc::cpu_set_t);

/// The cores that this process may use, divided between the tracer and the job.
pub struct Cores {
    pub all: CoreSet,
    /// One core, on which the benchmark itself runs too.
    pub tracer: CoreSet,
    /// All the others.
    pub job: CoreSet,
}

impl Cores {
    pub fn divide() -> Result<Self> {
        let all = CoreSet::allowed()?;
        let numbers = all.numbers();
        ensure!(numbers.len() > 1, "the benchmark needs two cores");
        let cores = Self {
            all,
            tracer: CoreSet::of(&numbers[..1]),
            job: CoreSet::of(&numbers[1..]),
        };
        cores.tracer.confine_this_thread()?;
        Ok(cores)
    }

    pub fn count(&self) -> usize {
        self.all.numbers().len()
    }
}

impl CoreSet {
    fn of(numbers: &[usize]) -> Self {
        // SAFETY: the set is an array of integers, for which zeros are valid. `CPU_SET` checks its index.
        unsafe {
            let mut set = mem::zeroed();
            for &core in numbers {
                libc::CPU_SET(core, &mut set);
            }
            Self(set)
        }
    }

    fn numbers(&self) -> Vec<usize> {
        // SAFETY: every index is below the set's size.
        (0..libc::CPU_SETSIZE as usize)
            .filter(|&core| unsafe { libc::CPU_ISSET(core, &self.0) })
            .collect()
    }

    fn allowed() -> io::Result<Self> {
        let mut set = Self::of(&[]);
        // SAFETY: the set is as large as the size given.
        match unsafe { libc::sched_getaffinity(0, size_of_val(&set.0), &mut set.0) } {
            0 => Ok(set),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// This makes one system call, so it may be used between `fork` and `exec`.
    pub fn confine_this_thread(&self) -> io::Result<()> {
        // SAFETY: the set is as large as the size given.
        match unsafe { libc::sched_setaffinity(0, size_of_val(&self.0), &self.0) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
