//! The notices with which the trace of a new job ends.

use anyhow::{Result, ensure};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, RangeSet, Rank};

use crate::capture::CaptureOptions;
use crate::capture::group::CaptureGroup;
use crate::target::cann;

/// The outcome of a group whose captures have all ended. It is an error if no trainer was traced.
pub(super) fn outcome(
    group: &CaptureGroup,
    options: &CaptureOptions,
    wanted_ranks: Option<&RangeSet>,
) -> Result<CaptureOutcome> {
    let ranks: Vec<&Rank> = group
        .ranks
        .iter()
        .filter(|handle| !handle.is_ignored)
        .map(|handle| &handle.rank)
        .collect();
    ensure!(!ranks.is_empty(), no_trainer(wanted_ranks));
    group.check_any_traced()?;

    let mut outcome = group.outcome_of(0..group.ranks.len());
    if let Some(wanted) = wanted_ranks {
        let present: RangeSet = ranks.iter().map(|rank| rank.rank.into()).collect();
        let absent = wanted.without(&present);
        if !absent.is_empty() {
            let text = format!("no rank {absent} was started here");
            outcome
                .notices
                .push(Notice::warning(NoticeKind::RanksAbsent, text));
        }
    }

    let without_npu: Vec<u32> = ranks
        .iter()
        .filter(|rank| !rank.versions.contains_key("CANN"))
        .map(|rank| rank.rank)
        .collect();
    if !without_npu.is_empty() {
        let text = "with no NPU to wait for, it was joined as it imported torch, so a very early step may be missing";
        let notice = Notice::note(NoticeKind::JoinedAtImport, text).for_ranks(without_npu.clone());
        outcome.notices.push(notice);
        if !options.no_agent {
            outcome.notices.push(cann::not_loaded().for_ranks(without_npu));
        }
    }
    Ok(outcome)
}

fn no_trainer(wanted_ranks: Option<&RangeSet>) -> Diagnostic {
    let as_rank = wanted_ranks
        .map(|wanted| format!(" as {}", wanted.labelled("rank")))
        .unwrap_or_default();
    Diagnostic::new(format!(
        "no process of the job opened an NPU or made a PyTorch step{as_rank}, so there is no trace"
    ))
    .with_advice("run follows the job's children on this host. For ranks that start elsewhere, use attach.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::group::WindowRule;

    fn group_of_rank_0(cann_version: Option<&str>) -> CaptureGroup {
        let mut rank = Rank::default();
        if let Some(version) = cann_version {
            rank.versions.insert("CANN".into(), version.into());
        }
        let mut group = CaptureGroup::new(WindowRule::Independent);
        group.add(rank, |_| {});
        group
    }

    #[test]
    fn a_wanted_rank_that_never_started_makes_the_trace_incomplete() {
        let wanted = "0,3".parse().unwrap();

        let outcome = outcome(
            &group_of_rank_0(Some("9.0")),
            &CaptureOptions::default(),
            Some(&wanted),
        )
        .unwrap();

        assert_eq!(outcome.notices[0].diagnostic.text, "no rank 3 was started here");
        assert!(!outcome.is_complete());
    }

    #[test]
    fn a_trainer_with_no_npu_may_lack_an_early_step() {
        let outcome = outcome(&group_of_rank_0(None), &CaptureOptions::default(), None).unwrap();

        assert_eq!(outcome.notices[0].kind, NoticeKind::JoinedAtImport);
    }

    #[test]
    fn a_process_that_made_no_step_is_not_a_trainer() {
        let mut group = group_of_rank_0(None);
        group.ranks[0].is_ignored = true;

        let error = outcome(&group, &CaptureOptions::default(), None).unwrap_err();

        assert!(Diagnostic::of(&error).text.ends_with("so there is no trace"));
    }
}
