//! The host side: uprobes on the plan's sites, read through a ring buffer.
//!
//! Probes are held by descriptors alone, so the kernel removes them however the tracer ends.

mod decode;
mod links;
mod multi;
mod returns;

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::maps::{self, Array, MapData, PerCpuArray, RingBuf};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use foldhash::HashSet;
use log::{Level, Log, debug, log_enabled};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use tracer_common::probe::{ExitHit, Settings, Site, text_kind};
use zerocopy::{Immutable, IntoBytes};

use self::decode::Decoder;
use self::links::Links;
pub use self::returns::return_probes_are_safe;
use super::Clock;
use crate::plan::catalogue::TextKind;
use crate::plan::{self, Plan, Probe, SiteKind};
use crate::target::Process;
use crate::timeline::Time;
use crate::timeline::event::{Event, Loss, Source};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/aarch64.o");

pub const BPF_REMEDY: &str =
    "Probes need Linux 5.8 or later, not locked down, and in a container CAP_SYS_ADMIN.";

/// About 30,000 hits: a tenth of a second of the busiest job at level 2.
const RING_BYTES: u32 = 4 << 20;

pub struct Probes {
    settings: Array<MapData, [u8; size_of::<Settings>()]>,
    sites: maps::HashMap<MapData, u64, [u8; size_of::<Site>()]>,
    hits: RingBuf<MapData>,
    dropped: PerCpuArray<MapData, u64>,
    logger: Option<EbpfLogger<&'static dyn Log>>,
    links: Links,
    decoder: Decoder,
    attached: HashSet<(SiteKind, u64)>,
    dropped_so_far: u64,
    polled_at: Time,
}

impl Probes {
    /// Loads the programs. Nothing is attached yet.
    pub fn load(process: &Process, now: Time) -> Result<Self> {
        // Kernels before 5.11 charge maps to this limit. Later ones do not, so a refusal is no reason to stop.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        let is_logging = log_enabled!(Level::Debug);
        let log_level: u8 = if is_logging { Level::Debug as u8 } else { 0 };
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global(aya_log::LEVEL, &log_level, true)
            .map_max_entries("HITS", RING_BYTES)
            .load(OBJECT)?;
        let multi = multi::Programs::load(OBJECT, &ebpf);
        let logger = is_logging.then(|| EbpfLogger::init(&mut ebpf)).transpose()?;
        let links = Links::new(multi, &mut ebpf, process.pid())?;

        let mut settings: Array<_, _> = take_map(&mut ebpf, "SETTINGS")?;
        let namespace = process.path("ns/pid").metadata().context("cannot read the job's pid namespace")?;
        // The kernel compares with its own encoding of a device number, not with the one that `stat` gives.
        let namespace_device = u64::from(libc::major(namespace.dev()) << 20 | libc::minor(namespace.dev()));
        let job =
            Settings { namespace_device, namespace_inode: namespace.ino(), pid: process.inner_pid().into() };
        settings.set(0, bytes_of(job), 0)?;
        Ok(Self {
            settings,
            sites: take_map(&mut ebpf, "SITES")?,
            hits: take_map(&mut ebpf, "HITS")?,
            dropped: take_map(&mut ebpf, "DROPPED")?,
            logger,
            links: links.keeping(ebpf),
            decoder: Decoder::default(),
            attached: HashSet::default(),
            dropped_so_far: 0,
            polled_at: now,
        })
    }

    /// Shows that the kernel lets us place a probe, too: loading a program takes fewer rights.
    pub fn tried(mut self) -> Result<Self> {
        self.links.try_on_ourselves().map(|()| self)
    }

    /// Attaches those sites that `is_wanted` chooses and that are not attached yet.
    /// Returns, for each probe that the kernel refused, its name and the reason.
    pub fn attach(
        &mut self,
        plan: &Plan,
        is_wanted: impl Fn(&Probe, SiteKind) -> bool,
    ) -> Result<Vec<String>> {
        let mut new: Vec<(plan::Site, usize)> = Vec::new();
        for (index, probe) in plan.probes.iter().enumerate() {
            let is_new = |site: &&plan::Site| {
                is_wanted(probe, site.kind) && self.attached.insert((site.kind, site.address))
            };
            new.extend(probe.sites.iter().filter(is_new).map(|site| (*site, index)));
        }
        for (site, index) in new.iter().filter(|(site, _)| site.kind != SiteKind::ReturnProbe) {
            let (probe, id) = (&plan.probes[*index], self.decoder.add_site(site.kind, *index));
            debug!(
                "site {id}: {:?} of {} in {} at {:#x}",
                site.kind,
                probe.name,
                plan.files[site.file].name(),
                site.offset
            );
            self.sites.insert(site.address, bytes_of(table_entry(id, site.kind, probe)), 0)?;
        }

        new.sort_by_key(|(site, _)| (site.kind != SiteKind::ReturnProbe, site.file, site.kind));
        let is_return_probe = |site: &plan::Site| site.kind == SiteKind::ReturnProbe;
        let mut refused = Vec::new();
        for group in
            new.chunk_by(|(a, _), (b, _)| (a.file, is_return_probe(a)) == (b.file, is_return_probe(b)))
        {
            let offsets: Vec<u64> = group.iter().map(|(site, _)| site.offset).collect();
            let failures = self.links.attach(
                &plan.files[group[0].0.file].handle,
                &offsets,
                is_return_probe(&group[0].0),
            );
            refused.extend(
                failures
                    .into_iter()
                    .map(|(at, error)| format!("{}: {error:#}", plan.probes[group[at].1].name)),
            );
        }
        Ok(refused)
    }

    /// Passes on every hit so far, and any loss since the last call.
    pub fn poll(&mut self, plan: &Plan, clock: &Clock, mut emit: impl FnMut(Event)) {
        // One ringful holds all that was there when we began, and a job that fills it as fast cannot keep us here.
        for _ in 0..RING_BYTES as usize / size_of::<ExitHit>() {
            let Some(hit) = self.hits.next() else { break };
            self.decoder.decode(&hit, plan, clock).into_iter().for_each(&mut emit);
        }
        self.logger.iter_mut().for_each(EbpfLogger::flush);

        let now = clock.now();
        let dropped = self.dropped.get(&0, 0).map_or(self.dropped_so_far, |per_cpu| per_cpu.iter().sum());
        if dropped > self.dropped_so_far {
            emit(Event::Loss(Loss {
                source: Source::Probes,
                count: dropped - self.dropped_so_far,
                from: self.polled_at,
                to: now,
            }));
        }
        (self.dropped_so_far, self.polled_at) = (dropped, now);
    }

    /// Whether a file's probes go in and out together, which makes both quick.
    pub fn has_multi_links(&self) -> bool {
        self.links.are_multi()
    }

    /// Probes attached from here on can be taken out early, by giving this to [`Self::detach_since`].
    pub fn mark(&self) -> usize {
        self.links.count()
    }

    pub fn detach_since(&mut self, mark: usize) {
        self.links.detach_from(mark);
    }

    /// Stops the reports at once, and starts to take the probes out, which is slow.
    pub fn switch_off(&mut self) {
        let _ = self.settings.set(0, bytes_of(Settings::default()), 0);
        if self.links.are_multi() {
            self.links.detach_from(0);
        }
    }
}

/// A map's value, in the form that aya takes without a further unsafe promise.
fn bytes_of<const N: usize>(value: impl IntoBytes + Immutable) -> [u8; N] {
    std::array::from_fn(|index| value.as_bytes()[index])
}

fn take_map<M: TryFrom<maps::Map, Error = maps::MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("the BPF object has no map {name}"))?.try_into()?)
}

fn table_entry(id: u32, kind: SiteKind, Probe { row, .. }: &Probe) -> Site {
    let mut positions = row.args.iter().map(|argument| argument.at).chain(row.text.map(|text| text.at));
    Site {
        id,
        is_entry: (kind == SiteKind::Entry).into(),
        reads_stack: positions.any(|position| position.is_on_stack()).into(),
        text_position: row.text.map_or(0, |text| text.at.here()),
        text_kind: match row.text.map(|text| text.kind).unwrap_or_default() {
            TextKind::CString => text_kind::C_STRING,
            TextKind::StdString => text_kind::STD_STRING,
            TextKind::TaskTrack => text_kind::STRUCTURE,
        },
    }
}
