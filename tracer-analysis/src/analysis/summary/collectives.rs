//! A rank's collectives, as they are kept to be held against the other ranks'.

use std::collections::BTreeMap;

use crate::align::{CollectiveId, CollectiveKind, collectives_in};
use crate::model::{Category, Name, Names, Slice, Spans, StepData, Time, key, vocabulary};

/// Once this many are kept, later units are only summed, so that memory stays flat.
const MAX_KEPT: usize = 4096;
/// Four fifths of what SDMA does when it has the memory to itself.
const CONTENDED_MB_PER_S: i64 = 14_400;

#[derive(Debug, Default)]
pub struct CollectiveRecords {
    pub kept: Vec<CollectiveRecord>,
    /// How many units those are of.
    pub units_kept: usize,
    /// By communicator and operation, of all units.
    pub sums: BTreeMap<(Name, Name), Sum>,
    /// The operations of the first whole step, in order.
    pub script: Option<Vec<Name>>,
    /// Those that moved data slowly while a matrix product ran, and what that cost.
    pub contended: (u64, Time),
    operations: Names,
}

#[derive(Debug)]
pub struct CollectiveRecord {
    pub communicator: Name,
    pub operation: Name,
    pub kind: CollectiveKind,
    pub identity: Option<CollectiveId>,
    pub duration: Time,
    pub bytes: Option<i64>,
    pub transit: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    pub count: u64,
    pub time: Time,
    pub bytes: i64,
    pub lacks_sizes: bool,
}

impl CollectiveRecords {
    pub fn add(&mut self, unit: &StepData, work: &[&Slice]) {
        let (has_room, first) = (self.kept.len() < MAX_KEPT, self.kept.len());
        self.units_kept += usize::from(has_room);
        for it in collectives_in(unit) {
            let (slice, operation) = (
                it.slice,
                self.operations.get(vocabulary::operation(&it.slice.name)),
            );
            let (duration, bytes) = (slice.duration(), slice.number(key::BYTES));
            let sum = self
                .sums
                .entry((it.communicator.clone(), operation.clone()))
                .or_default();
            *sum = Sum {
                count: sum.count + 1,
                time: sum.time.saturating_add(duration),
                bytes: sum.bytes.saturating_add(bytes.unwrap_or(0)),
                lacks_sizes: sum.lacks_sizes || bytes.is_none(),
            };
            let (communicator, transit) = (it.communicator.clone(), slice.number(key::TRANSIT));
            self.kept.extend(has_room.then_some(CollectiveRecord {
                communicator,
                operation,
                kind: it.kind,
                identity: it.identity,
                duration,
                bytes,
                transit,
            }));
        }
        if unit.whole_step().is_some() && has_room {
            self.script
                .get_or_insert_with(|| self.kept[first..].iter().map(|it| it.operation.clone()).collect());
        }
        self.note_contention(work);
    }

    fn note_contention(&mut self, work: &[&Slice]) {
        let mut products: Option<Spans> = None;
        for slice in work.iter().filter(|slice| slice.category == Category::Collective) {
            let Some((rate @ 0..CONTENDED_MB_PER_S, transit)) =
                slice.number(key::SDMA_RATE).zip(slice.number(key::TRANSIT))
            else {
                continue;
            };
            let is_product =
                |it: &&&Slice| it.is_computing() && it.name.to_ascii_lowercase().contains("matmul");
            let products = products.get_or_insert_with(|| {
                work.iter()
                    .filter(is_product)
                    .map(|it| (it.start, it.end))
                    .collect()
            });
            if products.within((slice.start, slice.end)).next().is_some() {
                let lost = transit as f64 * (1.0 - rate as f64 / CONTENDED_MB_PER_S as f64);
                self.contended = (
                    self.contended.0 + 1,
                    self.contended.1.saturating_add(lost as Time),
                );
            }
        }
    }
}
