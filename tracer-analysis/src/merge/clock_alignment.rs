//! Finds what to add to each part's times, so that all are on the clock of the first part.

use super::outline::{ClockIdentity, PartOutline};
use crate::align::{ClockAnchors, ClockOffset, solve_clocks};
use crate::model::{ClockBasis, HostClock, Notice, NoticeKind, Time};

/// The index of the clock that the merged trace is on.
const REFERENCE_CLOCK: usize = 0;

/// The different clocks that the parts are on.
pub struct PartClocks {
    identities: Vec<ClockIdentity>,
    /// For each part, the index of its clock. A part with no rank counts as on the reference clock.
    pub clock_of_part: Vec<usize>,
}

/// How the parts' times are corrected.
pub struct ClockAlignment {
    /// What to add to the times of each part.
    pub part_offsets: Vec<Time>,
    /// The correction of each host, for the outcome. It is empty if there is only one.
    pub host_clocks: Vec<HostClock>,
    pub notices: Vec<Notice>,
}

/// What to add to one clock's times, and how that was found.
#[derive(Clone, Copy)]
struct Correction {
    offset: Time,
    /// `None` if nothing ties the clock to the reference clock.
    error: Option<Time>,
    basis: ClockBasis,
}

/// An offset that was measured by round trips over the connections to the hosts.
#[derive(Clone, Copy)]
struct MeasuredOffset {
    offset: Time,
    error: Time,
}

impl PartClocks {
    pub fn of(outlines: &[PartOutline]) -> Self {
        let mut identities = Vec::new();
        let mut clock_of_part = Vec::new();
        for outline in outlines {
            if outline.ranks.is_empty() {
                clock_of_part.push(REFERENCE_CLOCK);
                continue;
            }
            let identity = outline.clock();
            let known = identities.iter().position(|known| *known == identity);
            clock_of_part.push(known.unwrap_or(identities.len()));
            if known.is_none() {
                identities.push(identity);
            }
        }
        Self {
            identities,
            clock_of_part,
        }
    }

    /// Takes the anchors out of the outlines, whose steps must have been aligned before.
    ///
    /// `measured` has the offset and the error of each part's clock, where its connection has given them.
    pub fn align(&self, measured: &[Option<(Time, Time)>], outlines: &mut [PartOutline]) -> ClockAlignment {
        let corrections = self.solve(measured, outlines);
        let mut alignment = ClockAlignment {
            part_offsets: self
                .clock_of_part
                .iter()
                .map(|clock| corrections[*clock].offset)
                .collect(),
            host_clocks: Vec::new(),
            notices: Vec::new(),
        };
        for (outline, &clock) in outlines.iter().zip(&self.clock_of_part) {
            if !outline.ranks.is_empty() {
                alignment.describe_part(outline, &self.identities[clock].host, corrections[clock]);
            }
        }
        if alignment.host_clocks.len() == 1 {
            alignment.host_clocks.clear();
        }
        alignment
    }

    /// Returns the correction of each clock.
    fn solve(&self, of_parts: &[Option<(Time, Time)>], outlines: &mut [PartOutline]) -> Vec<Correction> {
        let clock_count = self.identities.len().max(1);
        let mut anchors: Vec<ClockAnchors> = (0..clock_count).map(|_| ClockAnchors::default()).collect();
        let mut measured = vec![None; clock_count];
        for ((of_part, outline), &clock) in of_parts.iter().zip(outlines).zip(&self.clock_of_part) {
            for rank in &mut outline.ranks {
                measured[clock] = of_part.map(|(offset, error)| MeasuredOffset { offset, error });
                let numbering = rank.numbering;
                let step_offset = i64::try_from(numbering.offset)
                    .ok()
                    .filter(|_| !numbering.has_own_steps);
                anchors[clock].absorb(std::mem::take(&mut rank.anchors), step_offset);
            }
        }
        solve_clocks(&anchors)
            .into_iter()
            .enumerate()
            .map(|(clock, by_collectives)| best_correction(clock, by_collectives, &measured))
            .collect()
    }
}

/// Collectives tie clocks into groups. A group without the reference clock is placed by its connection, if it has one.
fn best_correction(
    clock: usize,
    by_collectives: ClockOffset,
    measured: &[Option<MeasuredOffset>],
) -> Correction {
    if clock == REFERENCE_CLOCK {
        return Correction {
            offset: 0,
            error: Some(0),
            basis: ClockBasis::Reference,
        };
    }
    if by_collectives.reference == REFERENCE_CLOCK {
        return match by_connection(clock, measured) {
            Some(own) if own.error < by_collectives.error => Correction {
                offset: own.offset,
                error: Some(own.error),
                basis: ClockBasis::Connection,
            },
            _ => Correction {
                offset: by_collectives.offset,
                error: Some(by_collectives.error),
                basis: ClockBasis::Collectives,
            },
        };
    }
    match by_connection(by_collectives.reference, measured) {
        Some(group) => Correction {
            offset: by_collectives.offset + group.offset,
            error: Some(by_collectives.error + group.error),
            basis: ClockBasis::Connection,
        },
        None => Correction {
            offset: by_collectives.offset,
            error: None,
            basis: ClockBasis::None,
        },
    }
}

/// The offset from a clock to the reference clock, if both were compared with the coordinator's.
fn by_connection(clock: usize, measured: &[Option<MeasuredOffset>]) -> Option<MeasuredOffset> {
    let own = measured[clock]?;
    let reference = measured[REFERENCE_CLOCK]?;
    Some(MeasuredOffset {
        offset: own.offset - reference.offset,
        error: own.error + reference.error,
    })
}

impl ClockAlignment {
    /// Records the correction of a part's hosts. A part that was merged before has several, each with a correction already.
    fn describe_part(&mut self, outline: &PartOutline, host: &str, correction: Correction) {
        let only_host = [HostClock {
            host: host.into(),
            offset_ns: 0,
            error_ns: Some(0),
            basis: ClockBasis::Reference,
        }];
        let earlier_clocks = match &outline.outcome {
            Some(outcome) if !outcome.clocks.is_empty() => outcome.clocks.as_slice(),
            _ => &only_host,
        };
        for earlier in earlier_clocks {
            let corrected = correction.added_to(earlier);
            if !self.host_clocks.contains(&corrected) {
                self.host_clocks.push(corrected);
            }
        }
        if correction.basis == ClockBasis::None {
            let text =
                "no collective ties this host's clock to the first's, so its times are as it measured them";
            self.notices
                .push(Notice::note(NoticeKind::ClocksNotAligned, text).for_ranks(outline.rank_numbers()));
        }
    }
}

impl Correction {
    fn added_to(self, earlier: &HostClock) -> HostClock {
        let errors = earlier.error_ns.zip(self.error);
        HostClock {
            host: earlier.host.clone(),
            offset_ns: earlier.offset_ns.saturating_add(self.offset),
            error_ns: errors.map(|(earlier_error, error)| earlier_error.saturating_add(error)),
            basis: earlier.basis.max(self.basis),
        }
    }
}
