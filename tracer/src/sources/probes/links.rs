//! Puts probes in and takes them out: many at a time where the kernel can, else one perf event each.

use std::num::NonZeroU32;
use std::path::Path;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Error, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::UProbeScope;
use log::info;

use super::closer::Lease;
use super::multi;

/// The names of the two BPF programs.
pub const PROGRAMS: [&str; 2] = ["instruction", "function_return"];

/// Held only to be dropped, which takes its probes out and then waits for a grace period of the kernel's.
pub type Link = Box<dyn Send>;

pub struct Linker {
    multi: Option<multi::Programs>,
    ebpf: Ebpf,
    closing: Vec<JoinHandle<()>>,
    /// Held while links are perf events.
    lease: Option<Lease>,
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf
        .program_mut(name)
        .with_context(|| format!("the BPF object has no program {name}"))?
        .try_into()?)
}

impl Linker {
    /// `ebpf` must still have all its maps.
    pub fn new(object: &[u8], mut ebpf: Ebpf) -> Result<Self> {
        let multi = multi::Programs::load(object, &ebpf);
        if let Err(reason) = &multi {
            info!("using one perf event per probe, and not uprobe_multi: {reason:#}");
            PROGRAMS
                .iter()
                .try_for_each(|name| Ok::<_, Error>(program(&mut ebpf, name)?.load()?))?;
        }
        let lease = multi.is_err().then(Lease::take);
        Ok(Self {
            multi: multi.ok(),
            ebpf,
            closing: Vec::new(),
            lease,
        })
    }

    pub fn ebpf(&mut self) -> &mut Ebpf {
        &mut self.ebpf
    }

    pub fn is_multi(&self) -> bool {
        self.multi.is_some()
    }

    /// One link for all the offsets, if the kernel has such links and takes every one of the instructions.
    pub fn link_all(&self, pid: u32, file: &Path, offsets: &[u64], on_return: bool) -> Option<Link> {
        Some(Box::new(
            self.multi.as_ref()?.attach(file, offsets, pid, on_return).ok()?,
        ))
    }

    pub fn link_one(&mut self, pid: u32, file: &Path, offset: u64, on_return: bool) -> Result<Link> {
        if let Some(multi) = &self.multi {
            return Ok(Box::new(multi.attach(file, &[offset], pid, on_return)?));
        }
        let scope = UProbeScope::OneProcess(NonZeroU32::new(pid).context("pid 0")?);
        let program = program(&mut self.ebpf, PROGRAMS[usize::from(on_return)])?;
        let id = program.attach(offset, file, scope)?;
        Ok(Box::new(program.take_link(id)?))
    }

    /// Closes a link on a thread of its own, so that the waits of several overlap.
    pub fn close_soon(&mut self, link: Link) {
        self.closing.extend(
            thread::Builder::new()
                .stack_size(64 << 10)
                .spawn(move || drop(link)),
        );
    }

    /// Closes the last links, after which no more may be made.
    pub fn close_last(&mut self, links: Vec<Link>) {
        match self.lease.take() {
            None => links.into_iter().for_each(|link| self.close_soon(link)),
            Some(lease) => {
                self.closing.drain(..).for_each(|thread| drop(thread.join()));
                lease.end(links);
            }
        }
    }
}

impl Drop for Linker {
    fn drop(&mut self) {
        self.close_last(Vec::new());
        self.closing.drain(..).for_each(|thread| drop(thread.join()));
    }
}
