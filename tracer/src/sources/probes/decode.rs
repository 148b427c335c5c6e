//! Turns the ring buffer's bytes into entries and exits.

use foldhash::HashMap;
use tracer_analysis::model::event::{Entry, Event, Exit, Role, Task};
use tracer_analysis::model::{Category, Name, Names, Time, key};
use tracer_common::probe::{EntryHit, ExitHit, Hit, RETURN_SITE, TEXT_BYTES, TextHit};
use zerocopy::FromBytes;

use super::contention::Contention;
use super::cost::Ledger;
use crate::os::Clock;
use crate::plan::{Plan, SiteKind, arguments};

pub struct Decoder {
    /// By site id: what the site is, its probe's index in the plan, and what a hit costs.
    sites: Vec<(SiteKind, usize, Time)>,
    /// By probe: the time before which its entries are dropped.
    ignored_until: HashMap<usize, Time>,
    names: Names,
    /// What the hits have cost: lately, for the budget, and in all, for the summary.
    pub recent: Ledger,
    pub total: Ledger,
    pub contention: Contention,
}

impl Decoder {
    pub fn new(now: Time, contention: Contention) -> Self {
        Self {
            sites: Vec::new(),
            ignored_until: HashMap::default(),
            names: Names::default(),
            recent: Ledger::starting(now),
            total: Ledger::starting(now),
            contention,
        }
    }

    pub fn add_site(&mut self, kind: SiteKind, probe: usize, price: Time) -> u32 {
        self.sites.push((kind, probe, price));
        self.sites.len() as u32 - 1
    }

    /// For a probe that is taken out: an entry whose exit never comes would seem to hold all that follows it.
    pub fn ignore_entries(&mut self, probe: usize, until: Time) {
        self.ignored_until.insert(probe, until);
    }

    pub fn decode(&mut self, bytes: &[u8], plan: &Plan, clock: &Clock) -> Option<Event> {
        let (
            &Hit {
                time,
                frame,
                tid,
                site,
            },
            _,
        ) = Hit::ref_from_prefix(bytes).ok()?;
        let time = clock.of_monotonic(time);
        let (kind, probe, price) = if site == RETURN_SITE {
            (SiteKind::ReturnProbe, 0, 0)
        } else {
            *self.sites.get(site as usize)?
        };
        // Only a hit that is looked up by its address takes the lock.
        let price = if kind == SiteKind::ReturnProbe {
            price
        } else {
            price + self.contention.hit(tid, time)
        };
        self.recent.charge(tid, probe, price);
        self.total.charge(tid, probe, price);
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
        if probe.role == Role::Task {
            return task(TextHit::ref_from_bytes(bytes).ok()?, time).map(Event::Task);
        }
        let mut text = TextHit::ref_from_bytes(bytes)
            .ok()
            .and_then(|hit| self.name_in(&hit.text));
        let mut args = arguments::decode(&probe.row.args, &EntryHit::ref_from_prefix(bytes).ok()?.0.args);
        // A launch's text names its kernel, and not its slice.
        args.extend(
            text.take_if(|_| probe.role == Role::Launch)
                .map(|kernel| (key::KERNEL, kernel.into())),
        );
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

    /// A text that fills the room may have been cut, and says so.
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
    fn field<T: FromBytes>(hit: &TextHit, offset: usize) -> Option<T> {
        T::read_from_prefix(&hit.text[offset..])
            .ok()
            .map(|(value, _)| value)
    }

    let is_kernel = field(hit, 2) == Some(RUNTIME_LEVEL)
        && field(hit, 4) == Some(TASK_TRACK)
        && KERNEL_TYPES.contains(&field(hit, 32)?);
    let (stream_word, task_word): (u16, u16) = (field(hit, 26)?, field(hit, 28)?);
    // With bit 13 and not bit 12, the stream and the task have swapped their low bits.
    let stream = if stream_word & 0x3000 == 0x2000 {
        task_word
    } else {
        stream_word
    } & 0x7ff;
    let (tid, device, name_hash) = (hit.entry.hit.tid, field::<u16>(hit, 24)?.into(), field(hit, 40)?);
    (is_kernel && hit.entry.args[0] as u32 == 1).then_some(Task {
        time,
        tid,
        device,
        stream: stream.into(),
        name_hash,
    })
}
