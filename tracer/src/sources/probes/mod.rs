//! The host side: uprobes on the plan's sites, read through a ring buffer.
//!
//! Probes are held by descriptors alone, so the kernel removes them however the tracer ends.

mod closer;
mod contention;
mod cost;
mod decode;
mod links;
mod multi;
mod returns;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use aya::maps::{self, Array, MapData, PerCpuArray, RingBuf};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use foldhash::HashSet;
use log::{Level, Log, debug, info, log_enabled};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use tracer_analysis::model::Time;
use tracer_analysis::model::event::{Event, ExitSeen, Loss, Role, Source};
use tracer_common::probe::{ExitHit, Settings, Site, text_kind};
use zerocopy::{Immutable, IntoBytes};

use self::contention::Contention;
pub use self::cost::Ledger;
use self::cost::{Prices, TRIAL_FUNCTIONS};
use self::decode::Decoder;
use self::links::{Link, Linker};
pub use self::returns::return_probes_are_safe;
use crate::os::Clock;
use crate::os::limits::allow_many_files;
use crate::plan::catalogue::TextKind;
use crate::plan::{self, Plan, Probe, SiteKind};
use crate::target::{Maps, Process};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/aarch64.o");

pub const BPF_REMEDY: &str =
    "Probes need Linux 5.8 or later, not locked down, and in a container CAP_SYS_ADMIN.";

/// About 30,000 hits: a tenth of a second of the busiest job at level 2.
const RING_BYTES: u32 = 4 << 20;

pub struct Probes {
    job: Settings,
    settings: Array<MapData, [u8; size_of::<Settings>()]>,
    sites: maps::HashMap<MapData, u64, [u8; size_of::<Site>()]>,
    hits: RingBuf<MapData>,
    dropped: PerCpuArray<MapData, u64>,
    logger: Option<EbpfLogger<&'static dyn Log>>,
    pid: u32,
    linker: Linker,
    /// Each with its sites, and the index in the plan of each site's probe.
    links: Vec<(Link, Vec<(plan::Site, usize)>)>,
    decoder: Decoder,
    prices: Prices,
    /// Every site that has been attached, even if it has gone again.
    attached: HashSet<(SiteKind, u64)>,
    dropped_so_far: u64,
    polled_at: Time,
}

impl Probes {
    /// Loads the programs, and tries them on ourselves: placing a probe takes more rights than loading it.
    /// Nothing is attached to the job yet.
    pub fn load(process: &Process, now: Time) -> Result<Self> {
        // Kernels before 5.11 charge maps to this limit. Later ones do not, so a refusal is no reason to stop.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        allow_many_files();
        let is_logging = log_enabled!(Level::Debug);
        let mut linker = Linker::new(OBJECT, load_object(is_logging)?)?;
        let prices = try_on_ourselves(&mut linker)?;
        info!(
            "a probe's hit costs {} ns on an emulated instruction, and {} ns on any other",
            prices.emulated, prices.stepped
        );

        let ebpf = linker.ebpf();
        let namespace = process
            .path("ns/pid")
            .metadata()
            .context("cannot read the job's pid namespace")?;
        // The kernel compares with its own encoding of a device number, not with the one that `stat` gives.
        let namespace_device = u64::from(libc::major(namespace.dev()) << 20 | libc::minor(namespace.dev()));
        let job = Settings {
            namespace_device,
            namespace_inode: namespace.ino(),
            pid: process.inner_pid().into(),
        };
        Ok(Self {
            job,
            settings: take_map(ebpf, "SETTINGS")?,
            sites: take_map(ebpf, "SITES")?,
            hits: take_map(ebpf, "HITS")?,
            dropped: take_map(ebpf, "DROPPED")?,
            logger: is_logging.then(|| EbpfLogger::init(ebpf)).transpose()?,
            pid: process.pid(),
            linker,
            links: Vec::new(),
            decoder: Decoder::new(now, Contention::on_this_host(now)),
            prices,
            attached: HashSet::default(),
            dropped_so_far: 0,
            polled_at: now,
        })
    }

    /// Attaches those sites that `is_wanted` chooses and that have not been attached before.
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
            let probe = &plan.probes[*index];
            let trap = if site.is_emulated {
                self.prices.emulated
            } else {
                self.prices.stepped
            };
            // A return probe's hit does not say whose it is, so the entry pays for it.
            let price = trap
                + if probe.exit == ExitSeen::Always {
                    self.prices.emulated * 3 / 4
                } else {
                    0
                };
            let id = self.decoder.add_site(site.kind, *index, price);
            debug!(
                "site {id}: {:?} of {} in {} at {:#x}",
                site.kind,
                probe.name,
                plan.files[site.file].name(),
                site.offset
            );
            self.sites
                .insert(site.address, bytes_of(table_entry(id, site.kind, probe)), 0)?;
        }

        // What fires for every kernel gets links of its own, so that it can be dropped without disturbing the rest.
        let link_of = |(site, probe): &(plan::Site, usize)| {
            let probe = &plan.probes[*probe];
            (
                site.kind != SiteKind::ReturnProbe,
                site.file,
                probe.follows_operators() || probe.role == Role::Launch,
            )
        };
        // Within a link probes go in one after another, and what closes must be in place before what opens.
        new.sort_by_key(|it| {
            (
                link_of(it),
                it.0.kind,
                plan.probes[it.1].role != Role::MarkerClose,
            )
        });
        Ok(new
            .chunk_by(|a, b| link_of(a) == link_of(b))
            .flat_map(|sites| self.link(plan, sites))
            .collect())
    }

    /// The sites are in one file, and are all return probes or none.
    fn link(&mut self, plan: &Plan, sites: &[(plan::Site, usize)]) -> Vec<String> {
        let (file, on_return) = (
            &plan.files[sites[0].0.file].handle,
            sites[0].0.kind == SiteKind::ReturnProbe,
        );
        let offsets: Vec<u64> = sites.iter().map(|(site, _)| site.offset).collect();
        if let Some(link) = self.linker.link_all(self.pid, file, &offsets, on_return) {
            self.links.push((link, sites.to_vec()));
            return Vec::new();
        }
        let mut refused = Vec::new();
        for &(site, probe) in sites {
            match self.linker.link_one(self.pid, file, site.offset, on_return) {
                Ok(link) => self.links.push((link, vec![(site, probe)])),
                Err(error) => refused.push(format!("{}: {error:#}", plan.probes[probe].name)),
            }
        }
        refused
    }

    /// Takes probes out for good. Returns whether others, which shared a link with them, were out for a moment.
    pub fn detach(&mut self, plan: &Plan, clock: &Clock, is_unwanted: impl Fn(&Probe) -> bool) -> bool {
        let is_unwanted = |(_, probe): &(plan::Site, usize)| is_unwanted(&plan.probes[*probe]);
        let affected: Vec<_> = self
            .links
            .extract_if(.., |(_, sites)| sites.iter().any(is_unwanted))
            .collect();
        let mut were_others_out = false;
        for (link, mut sites) in affected {
            for (_, probe) in sites.extract_if(.., |site| is_unwanted(site)) {
                self.decoder.ignore_entries(probe, Time::MAX);
            }
            if sites.is_empty() {
                self.linker.close_soon(link);
            } else {
                // Two links on one instruction would report every hit twice.
                drop(link);
                self.link(plan, &sites);
                for (_, probe) in sites
                    .iter()
                    .filter(|(_, probe)| plan.probes[*probe].role == Role::Launch)
                {
                    self.decoder.ignore_entries(*probe, clock.now());
                }
                were_others_out = true;
            }
        }
        were_others_out
    }

    /// Passes on every hit so far, and any loss since the last call.
    pub fn poll(&mut self, plan: &Plan, clock: &Clock, mut emit: impl FnMut(Event)) {
        // One ringful holds all that was there when we began, and a job that fills it as fast cannot keep us here.
        for _ in 0..RING_BYTES as usize / size_of::<ExitHit>() {
            let Some(hit) = self.hits.next() else { break };
            self.decoder
                .decode(&hit, plan, clock)
                .into_iter()
                .for_each(&mut emit);
        }
        self.logger.iter_mut().for_each(EbpfLogger::flush);

        let now = clock.now();
        self.decoder.contention.update(now);
        let dropped = self
            .dropped
            .get(&0, 0)
            .map_or(self.dropped_so_far, |per_cpu| per_cpu.iter().sum());
        if dropped > self.dropped_so_far {
            let count = dropped - self.dropped_so_far;
            emit(Event::Loss(Loss {
                source: Source::Probes,
                count,
                from: self.polled_at,
                to: now,
            }));
        }
        (self.dropped_so_far, self.polled_at) = (dropped, now);
    }

    /// Whether a file's probes go in and out together, which makes both quick.
    pub fn has_multi_links(&self) -> bool {
        self.linker.is_multi()
    }

    pub fn recent_costs(&self) -> &Ledger {
        &self.decoder.recent
    }

    pub fn restart_recent_costs(&mut self, now: Time) {
        self.decoder.recent = Ledger::starting(now);
    }

    pub fn total_costs(&self) -> &Ledger {
        &self.decoder.total
    }

    pub fn restart_total_costs(&mut self, now: Time) {
        self.decoder.total = Ledger::starting(now);
    }

    /// Starts the reports of all the probes so far at one instant, so that no range is seen to open but not to close.
    pub fn switch_on(&mut self) -> Result<()> {
        Ok(self.settings.set(0, bytes_of(self.job), 0)?)
    }

    /// Stops the reports at once, and starts to take the probes out, which is slow.
    pub fn switch_off(&mut self) {
        let _ = self.settings.set(0, bytes_of(Settings::default()), 0);
        self.linker
            .close_last(self.links.drain(..).map(|(link, _)| link).collect());
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        self.switch_off();
    }
}

/// Making a loader reads and parses the kernel's type information, which is slow and of no use here. So it is done once.
fn load_object(is_logging: bool) -> Result<Ebpf> {
    static LOADER: Mutex<Option<EbpfLoader>> = Mutex::new(None);
    let log_level: &u8 = if is_logging { &(Level::Debug as u8) } else { &0 };
    let mut loader = LOADER.lock().unwrap_or_else(PoisonError::into_inner);
    let loader = loader.get_or_insert_with(EbpfLoader::new).btf(None);
    Ok(loader
        .override_global(aya_log::LEVEL, log_level, true)
        .map_max_entries("HITS", RING_BYTES)
        .load(OBJECT)?)
}

/// One success serves every capture of this process. Trials side by side would add to each other's prices.
fn try_on_ourselves(linker: &mut Linker) -> Result<Prices> {
    static KNOWN: Mutex<Option<Prices>> = Mutex::new(None);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(prices) = *known {
        return Ok(prices);
    }
    const EVENT_SOURCE: &str = "/sys/bus/event_source/devices/uprobe";
    ensure!(
        linker.is_multi() || Path::new(EVENT_SOURCE).exists(),
        "there is no {EVENT_SOURCE}"
    );
    let maps = Maps::read(&Process::open(std::process::id())?)?;
    let link = |function: extern "C" fn()| {
        let (file, offset) = maps
            .code_at(function as usize as u64)
            .context("cannot find our own code")?;
        linker.link_one(std::process::id(), &file.handle, offset, false)
    };
    let links: Vec<Link> = TRIAL_FUNCTIONS.into_iter().map(link).collect::<Result<_>>()?;
    let prices = Prices::measure();
    links.into_iter().for_each(|link| linker.close_soon(link));
    Ok(*known.insert(prices))
}

/// A map's value, in the form that aya takes without a further unsafe promise.
fn bytes_of<const N: usize>(value: impl IntoBytes + Immutable) -> [u8; N] {
    std::array::from_fn(|index| value.as_bytes()[index])
}

fn take_map<M: TryFrom<maps::Map, Error = maps::MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    Ok(ebpf
        .take_map(name)
        .with_context(|| format!("the BPF object has no map {name}"))?
        .try_into()?)
}

fn table_entry(id: u32, kind: SiteKind, Probe { row, .. }: &Probe) -> Site {
    let mut positions = row
        .args
        .iter()
        .map(|argument| argument.at)
        .chain(row.text.map(|text| text.at));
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
