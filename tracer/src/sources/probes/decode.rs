//! Turns the ring buffer's bytes into entries and exits.

use tracer_common::probe::{EntryHit, ExitHit, Hit, RETURN_SITE, TEXT_BYTES, TextHit};
use zerocopy::FromBytes;

use crate::plan::{Plan, SiteKind, arguments};
use crate::sources::Clock;
use crate::timeline::event::{Entry, Event, Exit};
use crate::timeline::{Category, Name, Names};

#[derive(Default)]
pub struct Decoder {
    /// By site id: what the site is, and its probe's index in the plan.
    sites: Vec<(SiteKind, usize)>,
    names: Names,
}

impl Decoder {
    pub fn add_site(&mut self, kind: SiteKind, probe: usize) -> u32 {
        self.sites.push((kind, probe));
        self.sites.len() as u32 - 1
    }

    pub fn decode(&mut self, bytes: &[u8], plan: &Plan, clock: &Clock) -> Option<Event> {
        let (&Hit { time, frame, tid, site }, _) = Hit::ref_from_prefix(bytes).ok()?;
        let time = clock.of_monotonic(time);
        let (kind, probe) =
            if site == RETURN_SITE { (SiteKind::ReturnProbe, 0) } else { *self.sites.get(site as usize)? };
        if kind != SiteKind::Entry {
            let result = ExitHit::ref_from_bytes(bytes).ok()?.result;
            return Some(Event::Exit(Exit {
                time,
                tid,
                frame,
                result: (kind != SiteKind::Jump).then_some(result),
            }));
        }

        let probe = &plan.probes[probe];
        let text = TextHit::ref_from_bytes(bytes).ok().and_then(|hit| self.name_in(&hit.text));
        Some(Event::Entry(Entry {
            time,
            tid,
            frame,
            role: probe.role,
            category: probe.row.category.unwrap_or(Category::Api),
            name: text.unwrap_or_else(|| probe.name.clone()),
            args: arguments::decode(&probe.row.args, &EntryHit::ref_from_prefix(bytes).ok()?.0.args),
            exit: probe.exit,
            ends_step: probe.ends_step,
            returns_status: probe.row.returns_status,
            library: probe.file as u32,
        }))
    }

    /// A text that fills the room may have been cut, and says so.
    fn name_in(&mut self, text: &[u8; TEXT_BYTES]) -> Option<Name> {
        match memchr::memchr(0, text)? {
            0 => None,
            length if length == TEXT_BYTES - 1 => {
                Some(self.names.get(&[&text[..length], "…".as_bytes()].concat()))
            }
            length => Some(self.names.get(&text[..length])),
        }
    }
}
