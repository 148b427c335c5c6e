//! The advice for a server. An engine's option is named only to that engine's users.

use super::slow_steps::StepCause;
use crate::model::language::phrase;
use crate::model::serving::EnginePhase;

/// The options of one engine that the advice refers to. Each is a sentence, or is empty.
#[derive(Clone, Copy, Default)]
pub(super) struct EngineOptions {
    graphs: &'static str,
    graph_sizes: &'static str,
    overlap: &'static str,
    prefill_size: &'static str,
    experts: &'static str,
}

impl EngineOptions {
    pub fn of(engine: &str) -> Self {
        match engine.to_lowercase().as_str() {
            "vllm" => Self {
                graphs: phrase("Leave out --enforce-eager, and set cudagraph_mode to FULL_DECODE_ONLY."),
                graph_sizes: phrase("See cudagraph_capture_sizes and --max-num-seqs."),
                overlap: phrase("See --async-scheduling."),
                prefill_size: phrase("See --max-num-batched-tokens."),
                experts: phrase("See the engine's expert load balancer, EPLB."),
            },
            "sglang" => Self {
                graphs: phrase("Leave out --disable-cuda-graph."),
                graph_sizes: phrase("See --cuda-graph-max-bs and --max-running-requests."),
                overlap: phrase("Leave out --disable-overlap-schedule."),
                prefill_size: phrase("See --chunked-prefill-size."),
                experts: phrase("See --enable-eplb."),
            },
            _ => Self::default(),
        }
    }

    pub fn graph_fallback(self) -> String {
        let advice =
            phrase("Capture graphs for the largest batches too, or let fewer requests run at a time.");
        joined(advice, self.graph_sizes)
    }

    pub fn prefill_interference(self) -> String {
        let advice = phrase(
            "If the time between tokens matters most, read prompts in smaller chunks, or on other devices.",
        );
        joined(advice, self.prefill_size)
    }

    pub fn uneven_experts(self) -> String {
        joined(
            phrase("Move the busiest experts to different ranks, or give them copies."),
            self.experts,
        )
    }

    /// For a device that waits for its host, mostly during this phase.
    pub fn host_bound(self, phase: EnginePhase) -> String {
        match phase {
            EnginePhase::Forward => joined(phrase("Run all of a decode step as one graph."), self.graphs),
            EnginePhase::Scheduling | EnginePhase::Preparing => joined(
                phrase(
                    "Let the engine prepare the next batch while the device runs, and give it cores of its own.",
                ),
                self.overlap,
            ),
            EnginePhase::Sampling => phrase(SAMPLING).into(),
        }
    }

    pub fn slow_step(self, cause: StepCause) -> String {
        match cause {
            StepCause::NoGraph => self.graph_fallback(),
            StepCause::PrefillElsewhere => self.prefill_interference(),
            StepCause::GarbageCollection => phrase(GARBAGE_COLLECTION).into(),
            StepCause::Scheduling => {
                phrase("Look at the process that schedules: whether it has a core of its own, and what it logs.").into()
            }
            StepCause::Computing => phrase("Compare the kernels of that step with those of the next one.").into(),
            StepCause::Communication => phrase("Capture all ranks of the server, and check the links.").into(),
            StepCause::Preparing
            | StepCause::Sampling
            | StepCause::Forward
            | StepCause::LargeBatch
            | StepCause::Unknown => {
                phrase("Capture with --with-stack --gc-detect-threshold 1 --host-sys cpu, to see what the host does then.")
                    .into()
            }
        }
    }
}

pub(super) const GARBAGE_COLLECTION: &str =
    "Call gc.freeze() after the server has warmed up, or raise the collector's thresholds.";
pub(super) const UNEVEN_REPLICAS: &str =
    "Check how requests are routed. Send each to the replica that has fewest, and not by session or in turn.";
const SAMPLING: &str = "Look for requests that make sampling costly: \
    log-probabilities, penalties, structured output and custom logits processors.";

fn joined(advice: &str, option: &str) -> String {
    format!("{advice} {option}").trim_end().into()
}
