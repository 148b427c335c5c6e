//! What is kept of each step of an inference engine.

use borsh::{BorshDeserialize, BorshSerialize};
use strum::IntoEnumIterator;

use super::gaps::{Gap, MIN_GAP};
use crate::analysis::breakdown::Breakdown;
use crate::analysis::host_activity::{HostActivity, is_graph_launch};
use crate::model::serving::{Batch, EnginePhase};
use crate::model::{Category, Slice, Span, Spans, StepData, Time};

/// A kernel with one of these in its name multiplies the tokens that were sent to a rank's experts.
const EXPERT_KERNELS: [&str; 2] = ["GroupedMatmul", "GroupedMatMul"];

/// A time for each [`EnginePhase`].
pub type PhaseTimes = [Time; EnginePhase::COUNT];

/// The whole steps of one rank's engine, and its waits for work.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub struct EngineSteps {
    /// The steps, in order of time.
    pub steps: Vec<EngineStep>,
    /// How long the engine had no request.
    pub waiting: Time,
    /// How long the rank was recorded.
    pub recorded: Time,
}

/// One whole step of an engine.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub struct EngineStep {
    /// The step's number.
    pub number: u64,
    /// Its start and its end on the host.
    pub span: Span,
    /// What it ran.
    pub batch: Batch,
    /// Its length on the device, or on the host if that is not known. A host that runs ahead of its device waits for
    /// a long step only during the next one.
    pub duration: Time,
    /// Whether it replayed a graph, if the capture can show that.
    pub replays_graph: Option<bool>,
    /// The host's time in each phase.
    pub on_host: PhaseTimes,
    /// For how long the device had nothing to run during each phase, because the host had not launched it yet.
    pub device_idle: Option<PhaseTimes>,
    /// The time in kernels that only compute.
    pub computing: Option<Time>,
    /// The time in which the device communicated, or waited for other ranks.
    pub communication: Option<Time>,
    /// The time in Python's garbage collections. It is 0 unless they were recorded.
    pub garbage_collection: Time,
    /// The duration of each of the experts' kernels, in order.
    pub expert_kernels: Vec<u32>,
}

impl EngineStep {
    /// Returns `None` unless `step` is a whole step of an engine.
    pub fn of(step: &StepData, breakdown: &Breakdown) -> Option<Self> {
        let batch = breakdown.batch?;
        let number = step.whole_step()?;
        let mut work: Vec<&Slice> = step
            .slices
            .iter()
            .filter(|slice| slice.category.is_work())
            .collect();
        work.sort_by_key(|slice| slice.start);
        let phases: Vec<Spans> = EnginePhase::iter().map(|phase| phase.spans(step)).collect();
        let has_replay = step
            .slices
            .iter()
            .any(|slice| slice.category == Category::Api && is_graph_launch(&slice.name));
        let collections = step.slices.iter().filter(|slice| {
            slice.category == Category::Python
                && HostActivity::of(slice.category, &slice.name) == Some(HostActivity::GarbageCollection)
        });
        let is_expert = |kernel: &&&Slice| {
            kernel.is_computing() && EXPERT_KERNELS.iter().any(|name| kernel.name.contains(name))
        };
        Some(Self {
            number,
            span: (step.start, step.end),
            batch,
            duration: breakdown.period(),
            replays_graph: (has_replay || step.device.is_some()).then_some(has_replay),
            on_host: std::array::from_fn(|phase| phases[phase].length()),
            device_idle: breakdown.idle.map(|_| idle_by_phase(step, &work, &phases)),
            computing: breakdown.computing,
            communication: breakdown.exposed_or_fused(),
            garbage_collection: collections.map(Slice::span).collect::<Spans>().length(),
            expert_kernels: work
                .iter()
                .filter(is_expert)
                .map(|kernel| kernel.duration().try_into().unwrap_or(u32::MAX))
                .collect(),
        })
    }

    /// The time in the experts' kernels.
    pub fn expert_time(&self) -> Time {
        self.expert_kernels.iter().copied().map(Time::from).sum()
    }
}

/// Idle time after the step's end on the host is spent waiting for the task queue, and counts for the forward pass.
fn idle_by_phase(step: &StepData, work: &[&Slice], phases: &[Spans]) -> PhaseTimes {
    let waits_for_launch = |gap: &Gap| {
        let (gap_start, _) = gap.span;
        gap.next.is_none_or(|next| {
            let launch = next.cause.and_then(|cause| step.slices.get(cause as usize));
            gap.length() >= MIN_GAP && launch.is_some_and(|launch| launch.end > gap_start)
        })
    };
    let gaps = Gap::all(step, work).into_iter().filter(waits_for_launch);
    let gaps: Spans = gaps.map(|gap| gap.span).collect();
    let mut idle: PhaseTimes = std::array::from_fn(|phase| gaps.overlap(&phases[phase]));
    idle[EnginePhase::Forward as usize] += gaps.length_within((step.end, Time::MAX));
    idle
}
