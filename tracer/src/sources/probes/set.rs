//! The probes of one capture: attaches them, reads their hits and detaches them.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::maps::{self, Array, MapData, PerCpuArray, RingBuf};
use aya_log::EbpfLogger;
use foldhash::HashSet;
use log::{Level, Log, debug, info, log_enabled};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use tracer_analysis::model::Time;
use tracer_analysis::model::event::{Event, ExitSeen, Loss, LossSource, ProbeRole};
use tracer_common::probe::{ExitHit, Settings, Site, hit_kind, text_kind};

use super::contention::Contention;
use super::cost::{HitCosts, ProbeCosts};
use super::decode::Decoder;
use super::link::Link;
use super::linker::Linker;
use super::object::{OBJECT, RING_BYTES, bytes_of, load_object, take_map};
use super::trial::measure_hit_costs;
use crate::os::Clock;
use crate::os::limits::allow_many_files;
use crate::plan::catalogue::TextKind;
use crate::plan::{self, Plan, Probe, SiteKind};
use crate::target::Process;

/// A site of the plan, with the probe that it belongs to.
#[derive(Clone, Copy)]
struct ProbeSite {
    site: plan::Site,
    /// The index of the probe in the plan.
    probe: usize,
}

/// A link, and the sites that it holds.
struct LinkedSites {
    link: Link,
    sites: Vec<ProbeSite>,
}

/// Sites with the same key share a link. Links are made in the order of their keys.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct LinkKey {
    /// Return probes come first.
    is_instruction: bool,
    file: usize,
    /// Probes that fire for every kernel have links of their own, so that they can be detached without the rest.
    fires_per_kernel: bool,
}

impl ProbeSite {
    fn link_key(&self, plan: &Plan) -> LinkKey {
        let probe = &plan.probes[self.probe];
        LinkKey {
            is_instruction: self.site.kind != SiteKind::ReturnProbe,
            file: self.site.file,
            fires_per_kernel: probe.follows_operators() || probe.role == ProbeRole::Launch,
        }
    }
}

/// The BPF programs and maps for one process, and the probes that are attached to it.
pub struct Probes {
    /// Tells the BPF programs which process to report on, once it is written to `settings`.
    job: Settings,
    settings: Array<MapData, [u8; size_of::<Settings>()]>,
    sites: maps::HashMap<MapData, u64, [u8; size_of::<Site>()]>,
    hits: RingBuf<MapData>,
    dropped: PerCpuArray<MapData, u64>,
    logger: Option<EbpfLogger<&'static dyn Log>>,
    pid: u32,
    linker: Linker,
    links: Vec<LinkedSites>,
    decoder: Decoder,
    hit_costs: HitCosts,
    /// The kind and address of every site that has been attached, even if it has been detached again.
    attached: HashSet<(SiteKind, u64)>,
    dropped_so_far: u64,
    polled_at: Time,
}

impl Probes {
    /// Loads the programs, and tries them on this process: attaching a probe takes more rights than loading it.
    /// Nothing is attached to the job yet.
    pub fn load(process: &Process, now: Time) -> Result<Self> {
        // Kernels before 5.11 charge maps to this limit. Later ones do not, so a refusal is no reason to stop.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        allow_many_files();
        let is_logging = log_enabled!(Level::Debug);
        let mut linker = Linker::new(OBJECT, load_object(is_logging)?)?;
        let hit_costs = measure_hit_costs(&mut linker)?;
        info!(
            "a probe's hit costs {} ns on an emulated instruction, and {} ns on any other",
            hit_costs.emulated, hit_costs.stepped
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
        let logger = if is_logging {
            Some(EbpfLogger::init(ebpf)?)
        } else {
            None
        };
        Ok(Self {
            job,
            settings: take_map(ebpf, "SETTINGS")?,
            sites: take_map(ebpf, "SITES")?,
            hits: take_map(ebpf, "HITS")?,
            dropped: take_map(ebpf, "DROPPED")?,
            logger,
            pid: process.pid(),
            linker,
            links: Vec::new(),
            decoder: Decoder::new(now, Contention::on_this_host(now)),
            hit_costs,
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
        let mut new_sites = Vec::new();
        for (index, probe) in plan.probes.iter().enumerate() {
            for &site in &probe.sites {
                if is_wanted(probe, site.kind) && self.attached.insert((site.kind, site.address)) {
                    new_sites.push(ProbeSite { site, probe: index });
                }
            }
        }
        for new in &new_sites {
            if new.site.kind != SiteKind::ReturnProbe {
                self.register(plan, new)?;
            }
        }

        // The probes of a link go in one after another, and what closes a slice must be there before what opens it.
        new_sites.sort_by_key(|new| {
            let closes_marker = plan.probes[new.probe].role == ProbeRole::MarkerClose;
            (new.link_key(plan), new.site.kind, !closes_marker)
        });
        let mut refused = Vec::new();
        for sites in new_sites.chunk_by(|a, b| a.link_key(plan) == b.link_key(plan)) {
            refused.extend(self.link(plan, sites));
        }
        Ok(refused)
    }

    /// Gives a site its id, and tells the decoder and the BPF program what a hit there means.
    fn register(&mut self, plan: &Plan, &ProbeSite { site, probe: index }: &ProbeSite) -> Result<()> {
        let probe = &plan.probes[index];
        let mut cost = if site.is_emulated {
            self.hit_costs.emulated
        } else {
            self.hit_costs.stepped
        };
        if probe.exit == ExitSeen::Always {
            // A return probe's hit does not say whose it is, so the entry is charged for it.
            cost += self.hit_costs.emulated * 3 / 4;
        }
        let id = self.decoder.add_site(site.kind, index, cost);
        debug!(
            "site {id}: {:?} of {} in {} at {:#x}",
            site.kind,
            probe.name,
            plan.files[site.file].name(),
            site.offset
        );
        self.sites
            .insert(site.address, bytes_of(table_entry(id, site.kind, probe)), 0)?;
        Ok(())
    }

    /// Attaches sites that are in one file, and of which all or none are return probes.
    /// Returns a message for each site that the kernel refused.
    fn link(&mut self, plan: &Plan, sites: &[ProbeSite]) -> Vec<String> {
        let first = sites[0].site;
        let file = &plan.files[first.file].handle;
        let on_return = first.kind == SiteKind::ReturnProbe;
        let offsets: Vec<u64> = sites.iter().map(|probe_site| probe_site.site.offset).collect();
        if let Some(link) = self.linker.link_all(self.pid, file, &offsets, on_return) {
            self.links.push(LinkedSites {
                link,
                sites: sites.to_vec(),
            });
            return Vec::new();
        }
        let mut refused = Vec::new();
        for &probe_site in sites {
            match self
                .linker
                .link_one(self.pid, file, probe_site.site.offset, on_return)
            {
                Ok(link) => self.links.push(LinkedSites {
                    link,
                    sites: vec![probe_site],
                }),
                Err(error) => refused.push(format!("{}: {error:#}", plan.probes[probe_site.probe].name)),
            }
        }
        refused
    }

    /// Detaches probes permanently. Returns whether others, which shared a link with them, were detached for a moment.
    pub fn detach(&mut self, plan: &Plan, clock: &Clock, is_unwanted: impl Fn(&Probe) -> bool) -> bool {
        let is_unwanted = |site: &ProbeSite| is_unwanted(&plan.probes[site.probe]);
        let affected: Vec<_> = self
            .links
            .extract_if(.., |linked| linked.sites.iter().any(is_unwanted))
            .collect();
        let mut were_others_detached = false;
        for LinkedSites { link, mut sites } in affected {
            for unwanted in sites.extract_if(.., |site| is_unwanted(site)) {
                self.decoder.ignore_entries(unwanted.probe, Time::MAX);
            }
            if sites.is_empty() {
                self.linker.close_soon(link);
            } else {
                // Two links on one instruction would report every hit twice.
                drop(link);
                self.link(plan, &sites);
                for kept in &sites {
                    if plan.probes[kept.probe].role == ProbeRole::Launch {
                        self.decoder.ignore_entries(kept.probe, clock.now());
                    }
                }
                were_others_detached = true;
            }
        }
        were_others_detached
    }

    /// Passes on every hit so far, and any loss since the last call.
    pub fn poll(&mut self, plan: &Plan, clock: &Clock, mut emit: impl FnMut(Event)) {
        // At most one full ring is read. That is all that was there at the start, and a busy job cannot keep us here.
        for _ in 0..RING_BYTES as usize / size_of::<ExitHit>() {
            let Some(hit) = self.hits.next() else { break };
            if let Some(event) = self.decoder.decode(&hit, plan, clock) {
                emit(event);
            }
        }
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }

        let now = clock.now();
        self.decoder.contention.update(now);
        let dropped = self
            .dropped
            .get(&0, 0)
            .map_or(self.dropped_so_far, |per_cpu| per_cpu.iter().sum());
        if dropped > self.dropped_so_far {
            let count = dropped - self.dropped_so_far;
            emit(Event::Loss(Loss {
                source: LossSource::Probes,
                count,
                from: self.polled_at,
                to: now,
            }));
        }
        self.dropped_so_far = dropped;
        self.polled_at = now;
    }

    /// Whether a file's probes are attached and detached together, which makes both quick.
    pub fn has_multi_links(&self) -> bool {
        self.linker.is_multi()
    }

    pub fn recent_costs(&self) -> &ProbeCosts {
        &self.decoder.recent
    }

    pub fn restart_recent_costs(&mut self, now: Time) {
        self.decoder.recent = ProbeCosts::starting(now);
    }

    pub fn total_costs(&self) -> &ProbeCosts {
        &self.decoder.total
    }

    pub fn restart_total_costs(&mut self, now: Time) {
        self.decoder.total = ProbeCosts::starting(now);
    }

    /// Starts the reports of all the probes so far at one instant, so that no range is seen to open but not to close.
    pub fn switch_on(&mut self) -> Result<()> {
        Ok(self.settings.set(0, bytes_of(self.job), 0)?)
    }

    /// Stops the reports at once, and starts to detach the probes, which is slow.
    pub fn switch_off(&mut self) {
        let _ = self.settings.set(0, bytes_of(Settings::default()), 0);
        self.linker
            .close_last(self.links.drain(..).map(|linked| linked.link).collect());
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        self.switch_off();
    }
}

/// A site's value in the BPF program's map of sites.
fn table_entry(id: u32, kind: SiteKind, Probe { row, .. }: &Probe) -> Site {
    let mut positions = row
        .args
        .iter()
        .map(|argument| argument.at)
        .chain(row.text.map(|text| text.at));
    Site {
        id,
        hit_kind: match kind {
            SiteKind::Entry => hit_kind::ENTRY,
            SiteKind::Branch(_) => hit_kind::BRANCH,
            SiteKind::ReturnProbe | SiteKind::Return | SiteKind::Jump => hit_kind::EXIT,
        },
        reads_stack: positions.any(|position| position.is_on_stack()).into(),
        text_position: row.text.map_or(0, |text| text.at.here()),
        text_kind: match row.text.map(|text| text.kind).unwrap_or_default() {
            TextKind::CString => text_kind::C_STRING,
            TextKind::StdString => text_kind::STD_STRING,
            TextKind::TaskTrack => text_kind::STRUCTURE,
        },
    }
}
