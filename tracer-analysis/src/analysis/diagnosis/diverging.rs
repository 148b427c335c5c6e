//! The state of a job whose loss or whose memory runs away.

use super::result::{Diagnosis, NextStep, State};
use crate::analysis::loss;
use crate::model::RangeSet;
use crate::model::language::{phrase, tr};
use crate::model::loss::{LossState, LossTrouble};
use crate::model::metrics::{MemoryGrowth, MemoryKind};
use crate::model::text::shorten;

const MAX_RANK_LIST_WIDTH: usize = 48;

impl Diagnosis {
    /// It is `None` if no series shows trouble.
    pub fn of_losses(states: &[LossState]) -> Option<Self> {
        let troubled = states.iter().filter_map(|state| Some((state, state.trouble?)));
        let (state, trouble) = troubled.min_by_key(|(state, trouble)| {
            (
                trouble.spike.is_some(),
                state.quantity,
                trouble.first_step.unwrap_or(u64::MAX),
            )
        })?;
        let culprits = loss::first_ranks(states, state.quantity);
        let mut text = describe(state, trouble);
        if !culprits.is_empty() {
            text += &tr!(
                " That began on {list}, before the other ranks.",
                list = list(&culprits)
            );
        }
        let (cause, next) = match trouble.spike {
            Some(_) => ("loss_spike", NextStep::FollowTensors),
            None => ("not_finite", NextStep::FindLayer),
        };
        let advice =
            phrase("Keep the last checkpoint from before that step, because later ones may be spoiled.");
        Some(Self {
            culprits,
            cause: Some(cause.into()),
            advice: Some(advice.into()),
            ..Self::new(State::Diverging, text, next)
        })
    }

    /// `growths` are those of any ranks. It is `None` if there is none.
    pub fn of_memory(growths: &[(u32, MemoryGrowth)]) -> Option<Self> {
        let (rank, soonest) = growths
            .iter()
            .min_by_key(|(rank, growth)| (growth.urgency(), *rank))?;
        let alike = growths.iter().filter(|(_, growth)| growth.kind == soonest.kind);
        let mut ranks: Vec<u32> = alike.map(|(rank, _)| *rank).collect();
        ranks.sort_unstable();
        let mut text = tr!("On rank {rank}, {text}.", rank, text = soonest.text);
        if ranks.len() > 1 {
            text += &tr!(" That memory grows on {list}.", list = list(&ranks));
        }
        let next = match soonest.kind {
            MemoryKind::Tensors => NextStep::ProfileMemory,
            _ => NextStep::Monitor,
        };
        let advice = phrase(
            "Save a checkpoint in time. A buffer that fills for the first time looks the same, and then the growth ends.",
        );
        Some(Self {
            // Any process on the host or on the device can cause the other kinds.
            culprits: match soonest.kind {
                MemoryKind::Device | MemoryKind::Shared => Vec::new(),
                MemoryKind::Tensors | MemoryKind::Host | MemoryKind::Workers => ranks,
            },
            cause: Some("memory_growth".into()),
            advice: Some(advice.into()),
            ..Self::new(State::Diverging, text, next)
        })
    }
}

fn list(ranks: &[u32]) -> String {
    shorten(
        &RangeSet::of_ranks(ranks.iter().copied()).labelled("rank"),
        MAX_RANK_LIST_WIDTH,
    )
}

fn describe(state: &LossState, trouble: LossTrouble) -> String {
    let since = trouble
        .first_step
        .map(|step| tr!(" since step {step}", step))
        .unwrap_or_default();
    let now = match trouble.spike {
        Some(value) => tr!(
            "has been high{since}, and is now {value}",
            since,
            value = format_args!("{value:.3}")
        ),
        None => tr!("has been NaN or infinite{since}", since),
    };
    let before = trouble
        .before
        .map(|value| {
            tr!(
                " Before that, it was {value}.",
                value = format_args!("{value:.3}")
            )
        })
        .unwrap_or_default();
    tr!(
        "In {file}, the {quantity} {now}.{before}",
        file = state.file,
        quantity = phrase(&state.quantity.to_string()),
        now,
        before
    )
}
