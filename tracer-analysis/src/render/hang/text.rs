//! The result of `hang`, for a terminal.

use std::collections::BTreeMap;

use super::controllers;
use super::rank_sets::{SimilarRanks, similar_ranks};
use super::stacks::{self, INDENT};
use crate::analysis::hang::{HangDiagnosis, HangReason, HangVerdict};
use crate::model::SECOND;
use crate::model::language::{phrase, tr};
use crate::model::process_group::ProcessGroup;
use crate::model::snapshot::{JobSnapshot, RankSnapshot};
use crate::model::text::{counted, printable, shorten, wrap};
use crate::render::values::rank_set;

/// How many sets of similar ranks are shown without `--threads`.
const MAX_RANK_SETS: usize = 8;
/// How many process groups of a set are shown without `--threads`.
const MAX_PROCESS_GROUPS: usize = 4;
const MAX_RANK_LIST_WIDTH: usize = 60;

/// The state of a process group, as several ranks may have it. Groups with unfinished work sort first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct GroupState {
    is_finished: bool,
    description: String,
}

/// The verdict and the stacks, fitted to `width` columns. With `in_full`, nothing is left out or shortened.
pub fn text(job: &JobSnapshot, diagnosis: &HangDiagnosis, in_full: bool, width: usize) -> String {
    let mut lines = vec![
        headline(job, diagnosis),
        wrap(&printable(&diagnosis.text), 0, 0, width),
    ];
    if diagnosis.verdict == HangVerdict::Progressing && !in_full {
        lines.push(phrase("If it is slow, `npu-trace attach` says why.").into());
        return lines.join("\n") + "\n";
    }

    if diagnosis.verdict == HangVerdict::Idle && !in_full {
        lines.extend(controllers::lines(job, false, false, width));
        return lines.join("\n") + "\n";
    }

    // A controller that may be the cause comes before the ranks.
    let is_controller_cause = diagnosis.reason == HangReason::Controller;
    let mut controller_lines = controllers::lines(job, is_controller_cause, in_full, width);
    if is_controller_cause {
        lines.append(&mut controller_lines);
    }
    let sets = similar_ranks(job, diagnosis);
    let max_sets = if in_full { usize::MAX } else { MAX_RANK_SETS };
    for set in sets.iter().take(max_sets) {
        lines.push(String::new());
        lines.push(title(set));
        lines.extend(
            details(set, in_full, width)
                .iter()
                .map(|line| format!("{INDENT}{line}")),
        );
    }
    lines.extend(controller_lines);
    if !in_full {
        let omitted = match sets.len().saturating_sub(MAX_RANK_SETS) {
            0 => phrase("every thread").into(),
            hidden => tr!("{hidden} more sets of ranks, and every thread", hidden),
        };
        lines.push(String::new());
        lines.push(tr!(
            "The innermost frames come first. For {omitted}, add --threads.",
            omitted
        ));
    }
    lines.join("\n") + "\n"
}

fn headline(job: &JobSnapshot, diagnosis: &HangDiagnosis) -> String {
    let culprits = rank_set(&diagnosis.culprits);
    match diagnosis.verdict {
        HangVerdict::Hung if culprits.is_empty() => phrase("HUNG, with no rank to blame.").into(),
        HangVerdict::Hung => tr!("HUNG. Culprit: {ranks}.", ranks = culprits.labelled("rank")),
        HangVerdict::Progressing => phrase("PROGRESSING.").into(),
        HangVerdict::Idle => phrase("IDLE.").into(),
        HangVerdict::Undecided => tr!(
            "UNDECIDED after {number} s. To look for longer, use --wait 2m.",
            number = job.length / SECOND
        ),
    }
}

fn title(set: &SimilarRanks) -> String {
    let mut title = match set.ranks[..] {
        [only] => only.rank.title(),
        _ => {
            let ranks = rank_set(set.ranks.iter().map(|rank| &rank.rank.rank));
            shorten(&ranks.labelled("rank"), MAX_RANK_LIST_WIDTH)
        }
    };
    if let Some(role) = &set.ranks[0].rank.role {
        let is_shared = |rank: &&RankSnapshot| {
            rank.rank
                .role
                .as_ref()
                .is_some_and(|other| other.title == role.title)
        };
        if set.ranks.iter().all(is_shared) {
            title += &format!(" · {}", role.title);
        }
    }
    if let Some(role) = set.role {
        title += &format!(" ({})", role.name());
    }
    printable(&title)
}

/// The lines under the title of a set, each of which the caller indents. The first rank stands for all.
fn details(set: &SimilarRanks, in_full: bool, width: usize) -> Vec<String> {
    let first = set.ranks[0];
    let wrapped = |text: &str, width| wrap(&printable(text), INDENT.len(), 2 * INDENT.len(), width);
    let max_width = if in_full { usize::MAX } else { width };
    let max_groups = if in_full { usize::MAX } else { MAX_PROCESS_GROUPS };

    let mut lines = vec![wrapped(&first.description(), width)];
    for group in process_groups(set).iter().take(max_groups) {
        lines.push(wrapped(group, max_width));
    }
    if first.is_idle() && !in_full {
        return lines;
    }
    if first.groups.is_empty() {
        lines.push(phrase("no process group can be read").into());
    }
    for line in stacks::lines(first, in_full) {
        lines.push(shorten(&printable(&line), max_width - INDENT.len()));
    }
    lines
}

/// A line for each state of a process group that has been used. It names its ranks unless they are the whole set.
fn process_groups(set: &SimilarRanks) -> Vec<String> {
    let mut ranks_by_state: BTreeMap<GroupState, Vec<u32>> = BTreeMap::new();
    for rank in &set.ranks {
        for group in rank.groups.iter().filter(|group| group.issued > 0) {
            let state = GroupState {
                is_finished: group.pending.as_ref().is_none_or(Vec::is_empty),
                description: describe_group(group),
            };
            ranks_by_state.entry(state).or_default().push(rank.rank.rank);
        }
    }
    ranks_by_state
        .into_iter()
        .map(|(state, ranks)| {
            if ranks.len() == set.ranks.len() {
                state.description
            } else {
                format!("{} ({})", state.description, rank_set(&ranks).labelled("rank"))
            }
        })
        .collect()
}

/// Such as `group 0 (default_pg, hccl, 8 ranks): last issued all_reduce #12, finished`.
fn describe_group(group: &ProcessGroup) -> String {
    let mut properties = Vec::new();
    properties.extend(group.description.as_ref().map(ToString::to_string));
    properties.push(group.backend.to_string());
    properties.extend(group.size.map(|size| counted(size as usize, "rank")));

    let progress = match group.pending.as_deref() {
        None => String::new(),
        Some([]) => phrase(", finished").into(),
        Some([oldest, ..]) => {
            let operation = oldest.operation.as_deref().unwrap_or(phrase("collective"));
            match oldest.sequence {
                Some(sequence) => tr!(
                    "; unfinished from {operation} #{sequence} on",
                    operation,
                    sequence
                ),
                None => tr!("; unfinished from {operation} on", operation),
            }
        }
    };
    tr!(
        "group {name} ({properties}): last issued {last_operation} #{issued}{progress}",
        name = group.name.as_deref().unwrap_or(phrase("with no name")),
        properties = properties.join(", "),
        last_operation = group.last_operation.as_deref().unwrap_or(phrase("collective")),
        issued = group.issued,
        progress
    )
}
