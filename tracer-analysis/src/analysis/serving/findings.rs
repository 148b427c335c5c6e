//! The findings that only a server has, and the choice of the general ones that apply to it.

use std::collections::BTreeMap;

use strum::IntoEnumIterator;

use super::advice::{self, EngineOptions};
use super::experts::RankExperts;
use super::replica::Replica;
use super::report::Serving;
use super::slow_steps::{SlowDecodeStep, StepCause};
use super::tables::{self, ReplicaLoad, StepGroup};
use crate::analysis::finding::{Cause, Finding, FindingKind};
use crate::analysis::statistics::{lower_median, saturating_sum, share};
use crate::analysis::summary::{EngineStep, RankSummary};
use crate::analysis::typical_steps::MAX_NORMAL_IDLE_SHARE;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::model::serving::{BatchKind, EnginePhase};
use crate::model::text::counted;
use crate::model::{MILLISECOND, RangeSet, Time};

/// A finding about what recurs needs this many steps.
const MIN_STEPS: usize = 5;

/// A server, as the rules see it.
struct Server<'a> {
    serving: &'a Serving,
    replicas: &'a [Replica<'a>],
    options: EngineOptions,
}

/// Applies every rule for servers.
pub(in crate::analysis) fn findings(serving: &Serving, replicas: &[Replica]) -> Vec<Finding> {
    let server = Server {
        serving,
        replicas,
        options: EngineOptions::of(&serving.engine),
    };
    let ranks = replicas.iter().flat_map(|replica| replica.ranks);
    let found = [
        server.uneven_replicas(),
        server.uneven_experts(),
        server.slow_steps(),
        server.graph_fallback(),
        server.prefill_interference(),
        Finding::merged(ranks.filter_map(|rank| server.host_bound(rank))),
    ];
    found.into_iter().flatten().collect()
}

/// Returns a general finding as it applies to a server, if it does. The others assume that all steps are alike, or
/// advise on what only training has.
pub(in crate::analysis) fn adapt(finding: Finding) -> Option<Finding> {
    use FindingKind::*;
    match (finding.kind, finding.cause) {
        (SlowRank, Some(Cause::UnevenWork | Cause::DataLoading)) => None,
        (GarbageCollection, _) | (SlowRank, Some(Cause::GarbageCollection)) => {
            Some(finding.with_advice(phrase(advice::GARBAGE_COLLECTION)))
        }
        (SlowRank | SlowCollective | SlowLink, _)
        | (Compilation | AllocationChurn | MemoryGrowth | Copies | AiCpu | FormatConversion, _)
        | (MisalignedTransfers | Retransmission, _)
        | (CpuContention | CpuThrottling | Frequency | NetworkRetries | Environment, _) => Some(finding),
        _ => None,
    }
}

/// A rank whose experts get most tokens takes longer for the same kernels, although its device is not slow.
pub(in crate::analysis) fn drop_explained(findings: &mut Vec<Finding>) {
    if findings
        .iter()
        .any(|finding| finding.kind == FindingKind::UnevenExperts)
    {
        findings.retain(|finding| finding.cause != Some(Cause::Device));
    }
}

/// Such as `9 to 12 requests`.
fn describe_requests(group: &StepGroup) -> Option<String> {
    let (min, max) = group.min_requests.zip(group.max_requests)?;
    let most = counted(max as usize, "request");
    Some(if min == max {
        most
    } else {
        tr!("{min} to {most}", min, most)
    })
}

impl Server<'_> {
    fn on_all_ranks(&self, finding: Finding) -> Finding {
        Finding {
            ranks: self
                .replicas
                .iter()
                .flat_map(|replica| replica.rank_numbers())
                .collect(),
            ..finding
        }
    }

    fn uneven_replicas(&self) -> Option<Finding> {
        const MIN_FACTOR: f64 = 1.5;
        const MIN_MORE_REQUESTS: f64 = 2.0;

        let loads = &self.serving.replicas;
        let requests = |load: &ReplicaLoad| load.mean_requests.unwrap_or(0.0);
        let by_requests = |a: &&ReplicaLoad, b: &&ReplicaLoad| requests(a).total_cmp(&requests(b));
        // A replica that neither steps nor waits is stuck, which says nothing of the routing.
        let known = loads
            .iter()
            .filter(|load| load.mean_requests.is_some() && (load.steps > 0 || load.waiting_share > 0.5));
        let busiest = known.clone().max_by(by_requests)?;
        let lightest = known.min_by(by_requests)?;
        let least_uneven = (MIN_FACTOR * requests(lightest)).max(requests(lightest) + MIN_MORE_REQUESTS);
        if requests(busiest) < least_uneven || busiest.steps < MIN_STEPS {
            return None;
        }
        let label = |load: &ReplicaLoad| RangeSet::of_ranks(load.ranks.iter().copied()).labelled("rank");
        let mut evidence = tr!(
            "The replica on {label} runs {requests} requests at a time, and the one on {other_label} runs {other_requests}.",
            label = label(busiest),
            requests = format_args!("{:.1}", requests(busiest)),
            other_label = label(lightest),
            other_requests = format_args!("{:.1}", requests(lightest))
        );
        if lightest.dummy_steps > 0 {
            evidence += &tr!(
                " {dummy_steps} of its {steps} steps are dummy batches.",
                dummy_steps = lightest.dummy_steps,
                steps = lightest.steps
            );
        }
        let text = tr!(
            "the data-parallel ranks are unevenly loaded, with most requests on {label}",
            label = label(busiest)
        );
        Some(Finding {
            rank: busiest.ranks.first().copied(),
            ranks: busiest.ranks.clone(),
            ..Finding::new(FindingKind::UnevenReplicas, text)
                .with_evidence(evidence)
                .with_advice(phrase(advice::UNEVEN_REPLICAS))
        })
    }

    fn uneven_experts(&self) -> Option<Finding> {
        const MIN_IMBALANCE: f64 = 1.2;
        const MIN_COST_SHARE: f64 = 0.05;

        let experts = self.serving.experts.as_ref()?;
        let busiest = experts.ranks.iter().max_by_key(|rank| rank.time)?;
        let lightest = experts.ranks.iter().min_by_key(|rank| rank.time)?;
        // A device that is slow for all its kernels has experts that only look busy.
        let expert_share = |rank: &RankExperts| share(rank.time, rank.time + rank.other_time);
        let is_slow_device = share(busiest.time, lightest.time) >= MIN_IMBALANCE
            && expert_share(busiest) < 1.05 * expert_share(lightest);
        if experts.imbalance < MIN_IMBALANCE
            || share(experts.cost, experts.step) < MIN_COST_SHARE
            || is_slow_device
        {
            return None;
        }
        let evidence = tr!(
            "The busiest rank of a layer computes {imbalance} times as long as the mean one. \
             In a step, the experts take {time} on rank {rank} and {other_time} on rank {other_rank}.",
            imbalance = format_args!("{:.1}", experts.imbalance),
            time = time(busiest.time),
            rank = busiest.rank,
            other_time = time(lightest.time),
            other_rank = lightest.rank
        );
        Some(
            Finding::new(
                FindingKind::UnevenExperts,
                phrase("the experts are unevenly loaded"),
            )
            .on_rank(busiest.rank)
            .with_cost(experts.cost)
            .with_share_of(experts.step)
            .with_evidence(evidence)
            .with_advice(self.options.uneven_experts()),
        )
    }

    /// A large batch is no fault, and steps without a graph have a finding of their own.
    fn slow_steps(&self) -> Option<Finding> {
        const MIN_SHARE: f64 = 0.01;
        const LONG_STALL: Time = 100 * MILLISECOND;

        let is_stall = |step: &&SlowDecodeStep| {
            !matches!(step.cause, StepCause::LargeBatch | StepCause::NoGraph)
                && step.duration / 2 > step.usual
        };
        let stalls: Vec<&SlowDecodeStep> = self.serving.slow_decode_steps.iter().filter(is_stall).collect();
        let slowest = stalls.first()?;
        let decode = self.serving.kind(BatchKind::Decode)?;
        let lost_in =
            |steps: &[&SlowDecodeStep]| saturating_sum(steps.iter().map(|step| step.duration - step.usual));
        if share(lost_in(&stalls), decode.total) < MIN_SHARE && slowest.duration - slowest.usual < LONG_STALL
        {
            return None;
        }
        let mut by_cause: BTreeMap<(StepCause, Option<u32>), Vec<&SlowDecodeStep>> = BTreeMap::new();
        for step in &stalls {
            by_cause
                .entry((step.cause, step.cause_rank))
                .or_default()
                .push(step);
        }
        let main = by_cause.values().max_by_key(|steps| lost_in(steps))?;

        let text = tr!(
            "{count} of {steps} decode steps took over twice as long as usual, mostly because of {cause}",
            count = stalls.len(),
            steps = decode.steps,
            cause = main[0].describe_cause()
        );
        let evidence = tr!(
            "The slowest is step {step}, with {time} instead of {other_time}, because of {cause}.",
            step = slowest.step,
            time = time(slowest.duration),
            other_time = time(slowest.usual),
            cause = slowest.describe_cause()
        );
        let finding = Finding::new(FindingKind::SlowStep, text)
            .with_cost(lost_in(&stalls) / decode.steps as Time)
            .with_share_of(decode.total / decode.steps as Time)
            .with_evidence(evidence)
            .with_advice(self.options.slow_step(main[0].cause));
        Some(Finding {
            rank: main[0].cause_rank,
            ..self.on_all_ranks(finding)
        })
    }

    fn graph_fallback(&self) -> Option<Finding> {
        let decode_steps = self
            .replicas
            .iter()
            .flat_map(|replica| replica.steps_of_kind(BatchKind::Decode));
        let with_graph = |replays| -> Vec<&EngineStep> {
            decode_steps
                .clone()
                .filter(|step| step.replays_graph == Some(replays))
                .collect()
        };
        let eager_steps = with_graph(false);
        let graph_steps = with_graph(true);
        let eager = StepGroup::of(&eager_steps)?;
        let graph = StepGroup::of(&graph_steps)?;
        let count = eager.steps + graph.steps;
        let describe = |group: &StepGroup| match describe_requests(group) {
            Some(requests) => tr!("{time} with {requests}", time = time(group.median), requests),
            None => time(group.median),
        };
        let evidence = tr!(
            "They take {times}. Steps that replay a graph take {other_times}.",
            times = describe(&eager),
            other_times = describe(&graph)
        );
        let advice = if eager.min_requests > graph.max_requests {
            self.options.graph_fallback()
        } else {
            phrase("They are not larger than the graphs. Look for requests that use a feature which graphs lack, \
             and for a prefill on another data-parallel rank at the same time.")
                .into()
        };
        // Their kernels would take as long in a graph. Only the waits for their launches would go.
        let usual_idle = |steps: &[&EngineStep]| {
            lower_median(
                steps
                    .iter()
                    .filter_map(|step| Some(step.device_idle?[EnginePhase::Forward as usize])),
            )
        };
        let cost = usual_idle(&eager_steps)
            .zip(usual_idle(&graph_steps))
            .map(|(without, with)| {
                (without - with).max(0).saturating_mul(eager.steps as Time) / count as Time
            });
        let text = tr!(
            "{steps} of {count} decode steps fell out of graph mode",
            steps = eager.steps,
            count
        );
        let finding = Finding::new(FindingKind::GraphFallback, text)
            .with_cost(cost)
            .with_share_of(eager.total.saturating_add(graph.total) / count as Time)
            .with_evidence(evidence)
            .with_advice(advice);
        Some(self.on_all_ranks(finding))
    }

    fn prefill_interference(&self) -> Option<Finding> {
        const MIN_FACTOR: Time = 3;
        const MIN_SHARE_OF_STEPS: f64 = 0.01;

        let decode = self.serving.kind(BatchKind::Decode)?;
        let mixed = self.serving.kind(BatchKind::Mixed)?;
        let count = decode.steps + mixed.steps;
        if mixed.median / MIN_FACTOR < decode.median
            || (mixed.steps as f64) < MIN_SHARE_OF_STEPS * count as f64
        {
            return None;
        }
        let evidence = tr!(
            "In {steps} of {count} steps that generate, prompts are read too. Those take {time}, and a decode step {other_time}.",
            steps = mixed.steps,
            count,
            time = time(mixed.median),
            other_time = time(decode.median)
        );
        let finding = Finding::new(
            FindingKind::PrefillInterference,
            phrase("new prompts delay the requests that are generating"),
        )
        .with_evidence(evidence)
        .with_advice(self.options.prefill_interference());
        Some(self.on_all_ranks(finding))
    }

    /// It looks at the usual decode step, because slow steps and those outside the graphs have findings of their own.
    fn host_bound(&self, rank: &RankSummary) -> Option<Finding> {
        let main = self.serving.main_steps()?;
        let is_measured = |step: &&EngineStep| step.batch.kind == main.kind && step.device_idle.is_some();
        let steps: Vec<&EngineStep> = rank.summary.engine.steps.iter().filter(is_measured).collect();
        let by_graph = tables::grouped(&steps, |step| step.replays_graph);
        let (replays_graph, steps) = by_graph.last_key_value()?;
        let idle_in = |phase: EnginePhase| {
            lower_median(
                steps
                    .iter()
                    .filter_map(|step| Some(step.device_idle?[phase as usize])),
            )
            .unwrap_or(0)
        };
        let mut phases: Vec<(EnginePhase, Time)> =
            EnginePhase::iter().map(|phase| (phase, idle_in(phase))).collect();
        phases.sort_by_key(|(_, idle)| -idle);
        let idle = saturating_sum(phases.iter().map(|(_, idle)| *idle));
        let duration = lower_median(steps.iter().map(|step| step.duration))?;
        if steps.len() < MIN_STEPS || share(idle, duration) <= MAX_NORMAL_IDLE_SHARE {
            return None;
        }

        let (worst, _) = phases[0];
        let parts: Vec<String> = phases
            .iter()
            .filter(|(_, part)| *part > idle / 20)
            .map(|(phase, part)| {
                tr!(
                    "{time} during {name}",
                    time = time(*part),
                    name = phrase(&phase.name())
                )
            })
            .collect();
        let mut evidence = tr!("The device is idle for {parts}.", parts = parts.join(", "));
        if *replays_graph == Some(false) {
            evidence += phrase(" No step replays a graph.");
        }
        if let Some((line, _)) = rank.summary.idleness.idle_lines.costliest() {
            evidence += &tr!(" The host is most often at {line} then.", line);
        }
        let text = tr!(
            "host-bound: the device waits for the host, mostly for {name}",
            name = phrase(&worst.name())
        );
        Some(
            Finding::new(FindingKind::HostBound, text)
                .on_rank(rank.rank.rank)
                .with_cost(idle.min(duration))
                .with_share_of(duration)
                .with_evidence(evidence)
                .with_advice(self.options.host_bound(worst)),
        )
    }
}
