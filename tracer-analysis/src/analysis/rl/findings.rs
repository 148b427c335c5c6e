//! The findings on reinforcement learning, with their costs for a mean RL step.

use super::report::{PhaseShare, ReinforcementLearning};
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::statistics::{scaled, share};
use crate::analysis::summary::RankSummary;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::rl::RlPhase;
use crate::model::text::shorten;
use crate::model::{RangeSet, Time};

/// Devices may stand idle behind the longest generation for this share of a step.
const MAX_IDLE_SHARE: f64 = 0.05;
/// A phase that neither generates nor trains may take this share of a step.
const MAX_SIDE_PHASE_SHARE: f64 = 0.1;
/// From this many steps on, it is no chance if the same ranks always generate longest.
const MIN_STEPS_FOR_PATTERN: usize = 5;
const MAX_RANK_LIST_WIDTH: usize = 40;

/// All findings on the job. Those on its servers are given for a step of theirs, and those on its updates for an update.
pub fn findings(
    rl: &ReinforcementLearning,
    ranks: &[RankSummary],
    on_servers: Vec<Finding>,
    on_updates: Vec<Finding>,
) -> Vec<Finding> {
    let mut findings = Vec::from_iter(generation_tail(rl));
    // A part of a step may consist of any one phase.
    for phase in rl.phases.iter().filter(|_| rl.has_whole_steps()) {
        findings.extend(side_phase(phase).map(|finding| Finding {
            ranks: ranks.iter().map(|rank| rank.rank.rank).collect(),
            ..finding
        }));
    }
    // Nobody waits for a single token here, and uneven replicas are what `generation_tail` measures.
    let irrelevant = [FindingKind::PrefillInterference, FindingKind::UnevenReplicas];
    for finding in on_servers
        .into_iter()
        .filter(|finding| !irrelevant.contains(&finding.kind))
    {
        let cost = finding.share.map(|share| scaled(generating_time(rl), share));
        findings.push(in_phase(phrase("generation"), finding.with_cost(cost)));
    }
    // An update has no loader of its own, and its length follows those of the answers.
    let applies = |kind: FindingKind| kind != FindingKind::DataLoading && !kind.is_about_single_steps();
    let on_updates = on_updates.into_iter().filter(|finding| applies(finding.kind));
    findings.extend(on_updates.map(|finding| in_phase(phrase("the update"), finding)));
    let with_shares = findings
        .into_iter()
        .map(|finding| finding.with_share_of(rl.step_time));
    with_shares.collect()
}

fn in_phase(phase: &str, finding: Finding) -> Finding {
    Finding {
        text: tr!("in {phase}: {text}", phase, text = finding.text),
        ..finding
    }
}

fn generating_time(rl: &ReinforcementLearning) -> Time {
    let in_phase = PhaseShare::time_of(&rl.phases, RlPhase::Generation);
    rl.generation
        .as_ref()
        .map_or(in_phase, |generation| generation.time.min(in_phase))
}

fn generation_tail(rl: &ReinforcementLearning) -> Option<Finding> {
    let generation = rl.generation.as_ref()?;
    if generation.idle_share <= MAX_IDLE_SHARE {
        return None;
    }
    let evidence = tr!(
        "The ranks generate for {time}. On average, each has no work for {percent} of that time. {where_longest}",
        time = time(generation.time),
        percent = percent(share(generation.idle, generation.time)),
        where_longest = where_longest(rl)
    );
    let advice = phrase(
        "A few long answers usually cause this. Lower the limit on an answer's length \
        (data.max_response_length in verl), give each replica more prompts, or use an asynchronous trainer, \
        which trains while the last answers are generated.",
    );
    let finding = Finding::new(
        FindingKind::GenerationTail,
        phrase("devices stand idle behind the longest generation"),
    );
    Some(Finding {
        ranks: generation.ranks.iter().map(|rank| rank.rank).collect(),
        ..finding
            .with_cost(generation.idle)
            .with_evidence(evidence)
            .with_advice(advice)
    })
}

fn where_longest(rl: &ReinforcementLearning) -> String {
    let longest = |index: usize| RangeSet::of_ranks(rl.steps[index].longest_generation_ranks.iter().copied());
    if (1..rl.steps.len()).any(|index| longest(index) != longest(0)) {
        return phrase("The longest generation moves from rank to rank.").into();
    }
    let ranks = shorten(&longest(0).labelled("rank"), MAX_RANK_LIST_WIDTH);
    match rl.steps.len() {
        count @ MIN_STEPS_FOR_PATTERN.. => tr!(
            "The longest generation is on {ranks} in all {count} steps, so compare the prompts and the speed there.",
            ranks,
            count
        ),
        _ => tr!(
            "The longest generation is on {ranks}, which may only have had the longest answers.",
            ranks
        ),
    }
}

fn side_phase(phase: &PhaseShare) -> Option<Finding> {
    let (text, advice) = match phase.phase.filter(|_| phase.share > MAX_SIDE_PHASE_SHARE)? {
        RlPhase::Reward => (
            phrase("the job waits for its rewards"),
            phrase(
                "Score each answer as soon as it is finished, and in more processes (reward.num_workers in verl).",
            ),
        ),
        RlPhase::WeightTransfer => (
            phrase("the job waits for the transfer of its weights"),
            phrase(
                "Send larger buckets (update_weights_bucket_megabytes in verl). If the device has room, \
             keep the weights on it and do not offload them.",
            ),
        ),
        RlPhase::Controller | RlPhase::Advantages => (
            phrase("the job waits for its controller"),
            phrase("One process prepares each batch. `npu-trace hang` shows the line that it is running."),
        ),
        _ => return None,
    };
    let evidence = tr!(
        "The phase \"{name}\" takes {time}, in which no rank generates or trains.",
        name = phrase(&phase.name()),
        time = time(phase.time)
    );
    Some(
        Finding::new(FindingKind::SlowPhase, text)
            .with_cost(phase.time)
            .with_evidence(evidence)
            .with_advice(advice),
    )
}
