//! Notices about everything that was asked for and not measured.

use std::fmt;

use tracer_analysis::model::text::counted;
use tracer_analysis::model::{Notice, NoticeKind, SECOND, Time};

use super::sampler::TensorSampler;
use super::samples::{TensorSamples, UnseenTensors};
use super::settings::Measurements;
use tracer_analysis::analysis::tensors::row_kind;

const MAX_LISTED_NAMES: usize = 4;
/// msprobe's files ask for this many steps, or more, to say that there is no end.
const ENDLESS_STEP_COUNT: u64 = 100_000_000;

/// Why a run ended before the end that the user asked for.
#[derive(Clone, Copy)]
pub enum EarlyEnd {
    Interrupted,
    NoStep { waited: Time },
    JobEnded,
}

impl fmt::Display for EarlyEnd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupted => write!(formatter, "interrupted"),
            Self::NoStep { waited } => write!(formatter, "no step ended for {} s", waited / SECOND),
            Self::JobEnded => write!(formatter, "the job ended"),
        }
    }
}

/// Returns the notices of a run that has ended.
pub fn notices(sampler: &TensorSampler, early_end: Option<EarlyEnd>) -> Vec<Notice> {
    let samples = &sampler.samples;
    let wanted = &sampler.settings.measurements;
    let mut notices = samples.notices.clone();
    for (rank, rank_samples) in sampler.ranks.iter().zip(&samples.ranks) {
        if let Some(failure) = &rank.failure {
            let notice = Notice::warning(NoticeKind::RankFailed, failure.clone());
            notices.push(notice.for_ranks([rank_samples.label.rank]));
        }
    }
    if let Some(early_end) = early_end {
        notices.push(early_end_notice(sampler, early_end));
    }
    for (cause, unseen) in &samples.unseen {
        notices.push(unseen_notice(cause, unseen));
    }
    notices.extend(unmatched_names_notice(samples, wanted));
    for kind in wanted.expected_kinds() {
        if !samples.row_counts.contains_key(kind) {
            notices.push(missing_kind_notice(kind, samples, wanted));
        }
    }
    notices
}

/// A window with no end is complete when the user or the job ends it, but not after a time-out.
fn early_end_notice(sampler: &TensorSampler, early_end: EarlyEnd) -> Notice {
    let kind = match early_end {
        EarlyEnd::Interrupted => NoticeKind::Interrupted,
        EarlyEnd::NoStep { .. } => NoticeKind::TimedOut,
        EarlyEnd::JobEnded => NoticeKind::JobEnded,
    };
    let has_end = sampler
        .settings
        .step_count
        .is_some_and(|count| count < ENDLESS_STEP_COUNT);
    let steps = counted(sampler.samples.steps.len(), "step");
    Notice {
        incomplete: has_end || kind == NoticeKind::TimedOut,
        ..Notice::note(kind, format!("{early_end}, with {steps} sampled"))
    }
}

fn unseen_notice(cause: &str, unseen: &UnseenTensors) -> Notice {
    let listed: Vec<&str> = unseen
        .names
        .iter()
        .take(MAX_LISTED_NAMES)
        .map(|name| &**name)
        .collect();
    let mut names = listed.join(", ");
    if unseen.names.len() > MAX_LISTED_NAMES {
        names.push_str(" and others");
    }
    Notice::warning(NoticeKind::NotSeen, format!("not looked at: {names} ({cause})"))
        .for_ranks(unseen.ranks.iter().copied())
}

fn unmatched_names_notice(samples: &TensorSamples, wanted: &Measurements) -> Option<Notice> {
    let linear = wanted.linear.iter().flatten();
    let names = wanted.targets.iter().chain(&wanted.attention).chain(linear);
    let unmatched: Vec<&str> = names
        .filter(|name| !samples.matched_names.contains(*name))
        .map(String::as_str)
        .collect();
    if unmatched.is_empty() {
        return None;
    }
    let text = format!(
        "nothing that was asked for goes by the name {}",
        unmatched.join(", ")
    );
    Some(Notice::warning(NoticeKind::NoTensors, text).with_advice("Check the names with --print-struct."))
}

fn missing_kind_notice(kind: &str, samples: &TensorSamples, wanted: &Measurements) -> Notice {
    let targets_may_be_wrong =
        !wanted.targets.is_empty() && !samples.row_counts.contains_key(row_kind::REDUCED_GRADIENT);
    let advice = if targets_may_be_wrong {
        "Check the targets' names with --print-struct."
    } else {
        why_kind_may_be_missing(kind)
    };
    Notice {
        // The reduced gradients hold every NaN of the unreduced ones.
        incomplete: kind != row_kind::UNREDUCED_GRADIENT || wanted.micro_batches,
        ..Notice::note(NoticeKind::NoTensors, format!("no {kind} was seen")).with_advice(advice)
    }
}

fn why_kind_may_be_missing(kind: &str) -> &'static str {
    match kind {
        row_kind::UNREDUCED_GRADIENT => {
            "FSDP1 and a compiled backward pass do not show a rank's own gradients."
        }
        row_kind::REDUCED_GRADIENT | row_kind::WEIGHT_BEFORE_UPDATE => {
            "A compiled optimizer shows only what it leaves behind."
        }
        row_kind::FIRST_MOMENT | row_kind::UPDATE | row_kind::DIRECTION => {
            "Only optimizers like Adam have moments, if not compiled."
        }
        row_kind::ATTENTION | row_kind::LINEAR => "Check the names, and their shapes, with --print-struct.",
        row_kind::COLLECTIVE_INPUT | row_kind::COLLECTIVE_OUTPUT => {
            "Only calls from Python are seen, and not those of DDP."
        }
        _ => "Only modules that are called outside torch.compile are read.",
    }
}
