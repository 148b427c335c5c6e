//! Puts probes in and takes them out: many at a time where the kernel can, else one perf event each.

use std::io;
use std::num::NonZeroU32;
use std::path::Path;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Error, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::UProbeScope;
use log::info;

use super::multi;

/// The names of the two BPF programs.
pub const PROGRAMS: [&str; 2] = ["instruction", "function_return"];

/// Held only to be dropped, which takes its probes out.
type Link = Box<dyn Send>;

pub struct Links {
    pid: u32,
    multi: Option<multi::Programs>,
    ebpf: Option<Ebpf>,
    links: Vec<Link>,
    closing: Vec<JoinHandle<()>>,
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf.program_mut(name).with_context(|| format!("the BPF object has no program {name}"))?.try_into()?)
}

impl Links {
    pub fn new(multi: Result<multi::Programs>, ebpf: &mut Ebpf, pid: u32) -> Result<Self> {
        if let Err(reason) = &multi {
            info!("using one perf event per probe, and not uprobe_multi: {reason:#}");
            PROGRAMS.iter().try_for_each(|name| Ok::<_, Error>(program(ebpf, name)?.load()?))?;
        }
        Ok(Self { pid, multi: multi.ok(), ebpf: None, links: Vec::new(), closing: Vec::new() })
    }

    pub fn are_multi(&self) -> bool {
        self.multi.is_some()
    }

    pub fn keeping(mut self, ebpf: Ebpf) -> Self {
        self.ebpf = Some(ebpf);
        self
    }

    /// Asks for a probe beyond the end of our own program. Only a kernel that would allow a probe calls that invalid.
    pub fn try_on_ourselves(&mut self) -> Result<()> {
        let pid = std::mem::replace(&mut self.pid, std::process::id());
        let outcome = self.attach_one(Path::new("/proc/self/exe"), 1 << 30, false);
        self.pid = pid;
        let is_invalid = |error: &Error| {
            error
                .chain()
                .filter_map(|cause| cause.downcast_ref::<io::Error>())
                .any(|it| it.kind() == io::ErrorKind::InvalidInput)
        };
        outcome.or_else(|error| if is_invalid(&error) { Ok(()) } else { Err(error) })
    }

    /// Returns the indices of the offsets that could not be probed, each with the reason.
    pub fn attach(&mut self, file: &Path, offsets: &[u64], on_return: bool) -> Vec<(usize, Error)> {
        if let Some(Ok(link)) =
            self.multi.as_ref().map(|multi| multi.attach(file, offsets, self.pid, on_return))
        {
            self.links.push(Box::new(link));
            return Vec::new();
        }
        // One instruction that the kernel refuses fails a whole link, so then each is tried alone.
        let attach_one = |(index, offset)| Some((index, self.attach_one(file, offset, on_return).err()?));
        offsets.iter().copied().enumerate().filter_map(attach_one).collect()
    }

    fn attach_one(&mut self, file: &Path, offset: u64, on_return: bool) -> Result<()> {
        if let Some(multi) = &self.multi {
            self.links.push(Box::new(multi.attach(file, &[offset], self.pid, on_return)?));
            return Ok(());
        }
        let scope = UProbeScope::OneProcess(NonZeroU32::new(self.pid).context("pid 0")?);
        let program = program(self.ebpf.as_mut().context("no programs")?, PROGRAMS[usize::from(on_return)])?;
        let id = program.attach(offset, file, scope)?;
        self.links.push(Box::new(program.take_link(id)?));
        Ok(())
    }

    /// How many links there are.
    pub fn count(&self) -> usize {
        self.links.len()
    }

    /// Starts to take out the links from the `first` on. Each waits for a grace period of the kernel's as it closes,
    /// so they close side by side.
    pub fn detach_from(&mut self, first: usize) {
        let close = |link: Link| thread::Builder::new().stack_size(64 << 10).spawn(move || drop(link)).ok();
        self.closing.extend(self.links.drain(first.min(self.links.len())..).filter_map(close));
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if self.are_multi() {
            self.detach_from(0);
            self.closing.drain(..).for_each(|thread| drop(thread.join()));
        } else if !self.links.is_empty() {
            close_in_background(std::mem::take(&mut self.links));
        }
    }
}

/// Perf events close one after another, at a tenth of a second each. So a child holds them until this process
/// has let go, and its exit closes them while the user has the prompt back.
fn close_in_background(links: Vec<Link>) {
    let Ok((wait_for_us, _until_here)) = nix::unistd::pipe() else { return };
    let Ok(entries) = std::fs::read_dir("/proc/self/fd") else { return };
    let is_probe = |entry: &std::fs::DirEntry| {
        let target = std::fs::read_link(entry.path()).unwrap_or_default();
        ["perf_event", "bpf_link", "bpf-link"].iter().any(|kind| target.to_string_lossy().contains(kind))
    };
    let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.parse::<i32>().ok();
    let (probes, others): (Vec<_>, Vec<_>) = entries.flatten().partition(is_probe);
    let (probes, others): (Vec<i32>, Vec<i32>) =
        (probes.into_iter().filter_map(number).collect(), others.into_iter().filter_map(number).collect());
    let pipe = std::os::fd::AsRawFd::as_raw_fd(&wait_for_us);

    // SAFETY: the child makes only system calls. The parent closes the links' descriptors itself, after
    // forgetting the links, whose own drop would wait for each probe to be removed.
    unsafe {
        match libc::fork() {
            0 => {
                for other in others.into_iter().filter(|other| *other != pipe) {
                    libc::close(other);
                }
                libc::read(pipe, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
            1.. => {
                std::mem::forget(links);
                for probe in probes {
                    libc::close(probe);
                }
            }
            _ => {}
        }
    }
}
