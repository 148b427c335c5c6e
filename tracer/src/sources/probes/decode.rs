//! Turns the ring buffer's bytes into entries and exits.

use foldhash::HashMap;
use tracer_analysis::model::event::{Entry, Event, Exit, ProbeRole, Task};
use tracer_analysis::model::{Category, Name, Names, Time, key};
use tracer_common::probe::{BranchHit, EntryHit, ExitHit, Hit, RETURN_SITE, TEXT_BYTES, TextHit};
use zerocopy::FromBytes;

use super::contention::Contention;
use super::cost::ProbeCosts;
use crate::os::Clock;
use crate::plan::{Plan, SiteKind, arguments};

/// What the decoder knows of a site.
#[derive(Clone, Copy)]
struct SiteInfo {
    kind: SiteKind,
    /// The index of its probe in the plan.
    probe: usize,
    /// The time that one hit takes.
    cost: Time,
}

impl SiteInfo {
    /// A return probe's hit does not say which function returned. Its cost is charged to the function's entry.
    const ANY_RETURN_PROBE: Self = Self {
        kind: SiteKind::ReturnProbe,
        probe: 0,
        cost: 0,
    };
}

/// The decoder of the probes' hits. It also adds up what they cost the job.
pub struct Decoder {
    /// Indexed by site id.
    sites: Vec<SiteInfo>,
    /// By probe: the time before which its entries are dropped.
    ignored_until: HashMap<usize, Time>,
    names: Names,
    /// What the hits have cost lately, for the overhead budget.
    pub recent: ProbeCosts,
    /// What the hits have cost in all, for the summary.
    pub total: ProbeCosts,
    pub contention: Contention,
}

impl Decoder {
    pub fn new(now: Time, contention: Contention) -> Self {
        Self {
            sites: Vec::new(),
            ignored_until: HashMap::default(),
            names: Names::default(),
            recent: ProbeCosts::starting(now),
            total: ProbeCosts::starting(now),
            contention,
        }
    }

    /// Returns the id by which the site's hits will be reported.
    pub fn add_site(&mut self, kind: SiteKind, probe: usize, cost: Time) -> u32 {
        self.sites.push(SiteInfo { kind, probe, cost });
        self.sites.len() as u32 - 1
    }

    /// Drops the entries of a probe that is being detached. An entry whose exit never comes would seem to enclose
    /// all that follows it.
    pub fn ignore_entries(&mut self, probe: usize, until: Time) {
        self.ignored_until.insert(probe, until);
    }

    pub fn decode(&mut self, bytes: &[u8], plan: &Plan, clock: &Clock) -> Option<Event> {
        let (hit, _) = Hit::ref_from_prefix(bytes).ok()?;
        let Hit { frame, tid, site, .. } = *hit;
        let time = clock.of_monotonic(hit.time);
        let SiteInfo {
            kind,
            probe,
            mut cost,
        } = if site == RETURN_SITE {
            SiteInfo::ANY_RETURN_PROBE
        } else {
            *self.sites.get(site as usize)?
        };
        // Only a hit that is looked up by its address takes the lock.
        if kind != SiteKind::ReturnProbe {
            cost += self.contention.hit(tid, time);
        }
        self.recent.charge(tid, probe, cost);
        self.total.charge(tid, probe, cost);
        if let SiteKind::Branch(branch) = kind {
            let returning = branch.outcome(BranchHit::ref_from_bytes(bytes).ok()?)?;
            return Some(Event::Exit(Exit {
                time,
                tid,
                frame: returning.frame,
                result: Some(returning.status.into()),
            }));
        }
        if kind != SiteKind::Entry {
            let result = ExitHit::ref_from_bytes(bytes).ok()?.result;
            return Some(Event::Exit(Exit {
                time,
                tid,
                frame,
                result: (kind != SiteKind::Jump).then_some(result),
            }));
        }

        if self.ignored_until.get(&probe).is_some_and(|until| time < *until) {
            return None;
        }
        let probe = &plan.probes[probe];
        if probe.role == ProbeRole::Task {
            return task(TextHit::ref_from_bytes(bytes).ok()?, time).map(Event::Task);
        }
        let mut text = TextHit::ref_from_bytes(bytes)
            .ok()
            .and_then(|hit| self.name_in(&hit.text));
        let (entry_hit, _) = EntryHit::ref_from_prefix(bytes).ok()?;
        let mut args = arguments::decode(&probe.row.args, &entry_hit.args);
        // A launch's text names its kernel, and not its slice.
        if let Some(kernel) = text.take_if(|_| probe.role == ProbeRole::Launch) {
            args.push((key::KERNEL, kernel.into()));
        }
        Some(Event::Entry(Entry {
            time,
            tid,
            frame,
            role: probe.role,
            category: probe.row.category.unwrap_or(Category::Api),
            name: text.unwrap_or_else(|| probe.name.clone()),
            args,
            exit: probe.exit,
            ends_step: probe.ends_step,
            is_calibration: plan.calibrates(probe),
            returns_status: probe.row.returns_status,
            library: probe.file as u32,
        }))
    }

    /// A text that fills the whole buffer may have been cut short, so it gets an ellipsis.
    fn name_in(&mut self, text: &[u8; TEXT_BYTES]) -> Option<Name> {
        match memchr::memchr(0, text)? {
            0 => None,
            length if length == TEXT_BYTES - 1 => {
                Some(self.names.get([&text[..length], "…".as_bytes()].concat()))
            }
            length => Some(self.names.get(&text[..length])),
        }
    }
}

/// Reads the arguments of `MsprofReportCompactInfo(aging, info, length)`, if they announce a kernel outside a graph.
fn task(hit: &TextHit, time: Time) -> Option<Task> {
    const RUNTIME_LEVEL: u16 = 5000;
    const TASK_TRACK: u32 = 802;
    /// AI Core, AI CPU, vector core, and the two mixes.
    const KERNEL_TYPES: [u64; 5] = [0, 1, 66, 108, 109];
    // The offsets of the fields of `MsprofCompactInfo`, and of the `MsprofRuntimeTrack` in it.
    const LEVEL: usize = 2;
    const TYPE: usize = 4;
    const DEVICE: usize = 24;
    const STREAM: usize = 26;
    const TASK: usize = 28;
    const TASK_TYPE: usize = 32;
    const NAME_HASH: usize = 40;
    const STREAM_ID_MASK: u16 = 0x7ff;

    fn field<T: FromBytes>(hit: &TextHit, offset: usize) -> Option<T> {
        T::read_from_prefix(&hit.text[offset..])
            .ok()
            .map(|(value, _)| value)
    }

    let is_kernel = field(hit, LEVEL) == Some(RUNTIME_LEVEL)
        && field(hit, TYPE) == Some(TASK_TRACK)
        && KERNEL_TYPES.contains(&field(hit, TASK_TYPE)?);
    let is_outside_graph = hit.entry.args[0] as u32 == 1;
    if !is_kernel || !is_outside_graph {
        return None;
    }
    let mut stream: u16 = field(hit, STREAM)?;
    // With bit 13 and not bit 12, the stream and the task have swapped their low bits.
    if stream & 0x3000 == 0x2000 {
        stream = field(hit, TASK)?;
    }
    Some(Task {
        time,
        tid: hit.entry.hit.tid,
        device: field::<u16>(hit, DEVICE)?.into(),
        stream: (stream & STREAM_ID_MASK).into(),
        name_hash: field(hit, NAME_HASH)?,
    })
}
