//! Places the findings and the critical path of a report on the ranks that a trace has.
//!
//! The report may have been made elsewhere, from more ranks and on other clocks. So its times are moved to those of the
//! trace rank by rank, and what the trace lacks is not drawn.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::analysis::{Finding, PathSegment, PathWork, RankSummary, Report};
use crate::formats::perfetto::{CRITICAL_PATH_TRACK, FINDINGS_TRACK, FindingPlace, StoredFinding};
use crate::model::{Category, Name, Rank, Slice, Span, Time, Track, name};

/// What is drawn over the steps of a trace.
pub(super) struct Overlay {
    /// All findings of the report, in its order.
    pub findings: Vec<StoredFinding>,
    /// The slices of both tracks.
    pub slices: Vec<Slice>,
}

/// A rank that is both in the report and in the trace.
struct SharedRank {
    in_report: usize,
    in_trace: usize,
    /// What to add to a time of the report to get the trace's.
    shift: Time,
    /// From the start of its first step in the trace to the end of its last.
    span: Span,
}

struct Placer<'a> {
    report: &'a Report,
    reported: &'a [RankSummary],
    traced: &'a [RankSummary],
    /// By the number of the rank. Of several processes with one number, this has the first.
    shared: BTreeMap<u32, SharedRank>,
}

impl Overlay {
    /// `report` was made from the summaries `reported`, and `traced` has those of the trace.
    pub fn of(report: &Report, reported: &[RankSummary], traced: &[RankSummary]) -> Self {
        let placer = Placer {
            report,
            reported,
            traced,
            shared: shared_ranks(reported, traced),
        };
        let path = report.critical_path.iter();
        let mut slices: Vec<Slice> = path.filter_map(|segment| placer.segment_slice(segment)).collect();
        let mut findings = Vec::new();
        for (finding, number) in report.findings.iter().zip(1..) {
            let place = placer.place(finding);
            slices.extend(place.map(|place| finding_slice(finding, number, &place)));
            findings.push(StoredFinding {
                number,
                kind: finding.kind.to_string(),
                text: finding.text.clone(),
                ranks: finding.ranks.clone(),
                place,
            });
        }
        Self { findings, slices }
    }
}

impl Placer<'_> {
    fn segment_slice(&self, segment: &PathSegment) -> Option<Slice> {
        let rank = self.reported[segment.rank_index].rank.rank;
        let shared = self.shared.get(&rank)?;
        let start = segment.start.saturating_add(shared.shift).max(shared.span.0);
        let end = segment.end.saturating_add(shared.shift).min(shared.span.1);
        if shared.in_report != segment.rank_index || start >= end {
            return None;
        }
        let (work, computing) = match &segment.work {
            PathWork::Own { computing } => ("own work", Some(*computing)),
            PathWork::Transfer { operation } => (operation.as_str(), None),
        };
        let name = format!("rank {rank}: {work}").into();
        let mut slice = Slice::new(
            Category::Derived,
            name,
            Track::Other(CRITICAL_PATH_TRACK),
            start,
            end,
        );
        slice.set(name!("rank"), rank);
        let is_whole = end - start == segment.end - segment.start;
        if let Some(computing) = computing.filter(|_| is_whole) {
            slice.set(name!("computing_ns"), computing.min(end - start));
        }
        Some(slice)
    }

    /// A finding is on the rank on which it costs most, or else on another of its ranks. One with no rank is about all.
    fn place(&self, finding: &Finding) -> Option<FindingPlace> {
        let any = self.shared.keys().filter(|_| finding.ranks.is_empty());
        let mut ranks = finding.rank.iter().chain(&finding.ranks).chain(any);
        ranks.find_map(|&rank| self.place_on(finding, rank))
    }

    fn place_on(&self, finding: &Finding, rank: u32) -> Option<FindingPlace> {
        let shared = self.shared.get(&rank)?;
        let index = self
            .report
            .step_showing(finding, self.reported, shared.in_report)?;
        let (reported_start, _) = self.reported[shared.in_report].summary.span_of_step(index)?;
        let summary = &self.traced[shared.in_trace].summary;
        summary.steps.iter().enumerate().find_map(|(index, step)| {
            let (start, end) = summary.span_of_step(index)?;
            (start == reported_start.saturating_add(shared.shift)).then(|| FindingPlace {
                rank,
                peer: self.peer(finding, rank),
                step: step.step,
                start,
                end,
            })
        })
    }

    /// The healthy peer of a rank. If the trace lacks that, or it has the finding too, this is the most similar rank.
    fn peer(&self, finding: &Finding, rank: u32) -> Option<u32> {
        let healthy = self.report.healthy_peer(self.reported, rank);
        let group_of = |shared: &SharedRank| self.report.groups[shared.in_report];
        let group = group_of(self.shared.get(&rank)?);
        let others = self.shared.iter().filter(|(other, _)| **other != rank);
        let (peer, _) = others.min_by_key(|(other, shared)| {
            let has_finding = finding.ranks.binary_search(other).is_ok();
            (has_finding, healthy != Some(**other), group_of(shared) != group)
        })?;
        Some(*peer)
    }
}

fn finding_slice(finding: &Finding, number: usize, place: &FindingPlace) -> Slice {
    let name = format!("{number}. {}", finding.text).into();
    let mut slice = Slice::new(
        Category::Derived,
        name,
        Track::Other(FINDINGS_TRACK),
        place.start,
        place.end,
    );
    slice.set(name!("finding"), number as u64);
    slice.set(name!("rank"), place.rank);
    slice.set(name!("ranks"), Name::from(finding.rank_set().to_string()));
    slice.set(name!("kind"), Name::from(finding.kind.to_string()));
    if let Some(cost) = finding.cost {
        slice.set(name!("cost_ns"), cost);
    }
    if let Some(rank) = finding.rank.filter(|&rank| rank != place.rank) {
        slice.set(name!("measured_on_rank"), rank);
    }
    slice.set(name!("evidence"), Name::new(&finding.evidence));
    slice.set(name!("advice"), Name::new(&finding.advice));
    slice
}

fn shared_ranks(reported: &[RankSummary], traced: &[RankSummary]) -> BTreeMap<u32, SharedRank> {
    let process_of = |rank: &Rank| (rank.rank, rank.pid);
    let indices: HashMap<(u32, u32), usize> = reported
        .iter()
        .enumerate()
        .rev()
        .map(|(index, summary)| (process_of(&summary.rank), index))
        .collect();
    let mut shared = BTreeMap::new();
    for (in_trace, own) in traced.iter().enumerate() {
        let spans = (0..).map_while(|index| own.summary.span_of_step(index));
        let whole = spans.reduce(|(start, end), span| (start.min(span.0), end.max(span.1)));
        if let Some(&in_report) = indices.get(&process_of(&own.rank))
            && let Some(span) = whole
            && let Some(shift) = clock_shift(&reported[in_report], own)
        {
            shared.entry(own.rank.rank).or_insert(SharedRank {
                in_report,
                in_trace,
                shift,
                span,
            });
        }
    }
    shared
}

/// A step's length in nanoseconds identifies it whatever its clock and its number. The number only decides a tie.
fn clock_shift(reported: &RankSummary, traced: &RankSummary) -> Option<Time> {
    traced
        .summary
        .steps
        .iter()
        .enumerate()
        .find_map(|(in_trace, own)| {
            let steps = reported.summary.steps.iter().enumerate();
            let (in_report, _) = steps
                .filter(|(_, step)| step.duration == own.duration)
                .min_by_key(|(_, step)| step.step != own.step)?;
            let (start, _) = traced.summary.span_of_step(in_trace)?;
            let (reported_start, _) = reported.summary.span_of_step(in_report)?;
            start.checked_sub(reported_start)
        })
}
