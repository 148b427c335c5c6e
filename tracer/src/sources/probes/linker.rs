//! Attaches and detaches probes: many at a time where the kernel can, else with one perf event each.

use std::os::fd::AsFd;
use std::path::Path;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use log::info;

use super::closer::Lease;
use super::link::Link;
use super::object::PROGRAMS;
use super::{multi, perf_event};

/// A thread that only closes a link needs little stack, and there can be hundreds of them.
const CLOSING_STACK_BYTES: usize = 64 << 10;

/// The loaded BPF programs, and the means to attach them.
pub struct Linker {
    /// `None` if the kernel has no usable `uprobe_multi`.
    multi: Option<multi::MultiPrograms>,
    ebpf: Ebpf,
    /// The threads that are closing links.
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
        let multi = multi::MultiPrograms::load(object, &ebpf);
        if let Err(reason) = &multi {
            info!("using one perf event per probe, and not uprobe_multi: {reason:#}");
            for name in PROGRAMS {
                program(&mut ebpf, name)?.load()?;
            }
        }
        let lease = if multi.is_err() { Some(Lease::take()) } else { None };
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
        self.multi.as_ref()?.attach(file, offsets, pid, on_return).ok()
    }

    pub fn link_one(&mut self, pid: u32, file: &Path, offset: u64, on_return: bool) -> Result<Link> {
        if let Some(multi) = &self.multi {
            return Ok(multi.attach(file, &[offset], pid, on_return)?);
        }
        let program = program(&mut self.ebpf, PROGRAMS[usize::from(on_return)])?;
        perf_event::attach(program.fd()?.as_fd(), file, offset, pid, on_return)
    }

    /// Closes a link on a thread of its own, so that the waits of several overlap.
    pub fn close_soon(&mut self, link: Link) {
        let builder = thread::Builder::new().stack_size(CLOSING_STACK_BYTES);
        // If no thread can be started, the link is dropped here with the closure.
        if let Ok(thread) = builder.spawn(move || drop(link)) {
            self.closing.push(thread);
        }
    }

    /// Closes the last links, after which no more may be made.
    pub fn close_last(&mut self, links: Vec<Link>) {
        if let Some(lease) = self.lease.take() {
            self.wait_until_closed();
            lease.end(links);
        } else {
            for link in links {
                self.close_soon(link);
            }
        }
    }

    fn wait_until_closed(&mut self) {
        for thread in self.closing.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Drop for Linker {
    fn drop(&mut self) {
        self.close_last(Vec::new());
        self.wait_until_closed();
    }
}
