//! Builds steps and ranks for tests. All times are in milliseconds, from the start of the step.

use crate::analysis::{FindingKind, RankSummary, Report, Summary};
use crate::model::{
    Category, CounterValue, DeviceCoverage, ImportedDetails, MILLISECOND, Name, Rank, Slice, StepData, Time,
    Track, Value, key, memory, name, phase,
};

/// A step under construction.
#[derive(Clone)]
pub struct StepBuilder(StepData);

pub fn milliseconds(time: f64) -> Time {
    (time * MILLISECOND as f64).round() as Time
}

/// An empty step.
pub fn step(length: f64) -> StepBuilder {
    StepBuilder(StepData {
        end: milliseconds(length),
        device: Some(DeviceCoverage::default()),
        ..StepData::default()
    })
}

/// A step of 100 ms in which the device always computes. In such a step, 1 ms is 1%.
pub fn busy_step() -> StepBuilder {
    idle_step(0.0)
}

/// A step of 100 ms in which the device is idle at first, and then computes.
pub fn idle_step(idle: f64) -> StepBuilder {
    step(100.0).kernel("MatMul", idle, 100.0)
}

/// The same step, in which the host launches the kernel only at the end of the idle time.
pub fn late_step(idle: f64) -> StepBuilder {
    step(100.0).launched_kernel("MatMul", idle, 100.0)
}

impl StepBuilder {
    fn slice(mut self, category: Category, name: &str, track: Track, start: f64, end: f64) -> Self {
        self.0.slices.push(Slice::new(
            category,
            name.into(),
            track,
            milliseconds(start),
            milliseconds(end),
        ));
        self
    }

    pub fn kernel(self, name: &str, start: f64, end: f64) -> Self {
        self.slice(
            Category::Kernel,
            name,
            Track::Stream { device: 0, id: 1 },
            start,
            end,
        )
    }

    /// Adds a kernel, and its launch at the moment of its start.
    pub fn launched_kernel(self, name: &str, start: f64, end: f64) -> Self {
        let launch = self.0.slices.len() as u32;
        let mut built = self
            .on_host(Category::Api, "Launch", start, start)
            .kernel(name, start, end);
        built.0.slices.last_mut().unwrap().cause = Some(launch);
        built
    }

    pub fn all_reduce(self, communicator: &str, start: f64, end: f64) -> Self {
        self.collective("hcom_allReduce_", communicator, start, end)
    }

    pub fn collective(self, name: &str, communicator: &str, start: f64, end: f64) -> Self {
        let track = Track::Communicator(communicator.into());
        self.slice(Category::Collective, name, track, start, end)
    }

    pub fn on_host(self, category: Category, name: &str, start: f64, end: f64) -> Self {
        self.slice(
            category,
            name,
            Track::Thread {
                id: 1,
                name: name!("main"),
            },
            start,
            end,
        )
    }

    /// Adds `count` short slices on the host.
    pub fn repeat_on_host(mut self, category: Category, name: &str, count: f64) -> Self {
        for start in (0..count as u32).map(f64::from) {
            self = self.on_host(category, name, start, start + 0.01);
        }
        self
    }

    /// Adds a phase at the start of the step.
    pub fn phase(mut self, name: Name, length: f64) -> Self {
        self.0.slices.push(phase::slice(name, 0, milliseconds(length)));
        self
    }

    pub fn with_slices(mut self, slices: impl IntoIterator<Item = Slice>) -> Self {
        self.0.slices.extend(slices);
        self
    }

    /// Sets an argument of the last slice.
    pub fn with(mut self, key: Name, value: impl Into<Value>) -> Self {
        self.0.slices.last_mut().unwrap().set(key, value);
        self
    }

    /// Makes the step's first slice the launch of its last slice.
    pub fn launched_by_first_slice(mut self) -> Self {
        self.0.slices.last_mut().unwrap().cause = Some(0);
        self
    }

    /// Says that a line holds one more block of memory than after the step before.
    pub fn keeping(mut self, bytes: u64) -> Self {
        for name in [memory::COMPARED, memory::KEPT] {
            let track = Track::Other(memory::TRACK);
            self.0
                .slices
                .push(Slice::new(Category::Derived, name, track, 0, 0));
        }
        self.with(key::BYTES, bytes).with(key::BLOCKS, 1_u64)
    }

    pub fn counter(mut self, counter: Name, value: f64) -> Self {
        self.0.counter_values.push(CounterValue {
            counter,
            time: 0,
            value,
        });
        self
    }
}

/// A rank that runs these steps one after another.
pub fn rank(number: u32, steps: impl IntoIterator<Item = StepBuilder>) -> RankSummary {
    let mut summary = Summary::default();
    let mut start = 0;
    for (StepBuilder(mut data), step) in steps.into_iter().zip(1..) {
        data.step = Some(step);
        data.shift(start);
        start = data.end;
        summary.add(&data);
    }
    RankSummary {
        rank: Rank {
            rank: number,
            ..Rank::default()
        },
        summary,
    }
}

/// A job whose only rank runs this step twice.
pub fn twice(step: StepBuilder) -> Vec<RankSummary> {
    vec![rank(0, [step.clone(), step])]
}

/// The same ranks, as if another profiler had recorded them.
pub fn imported(mut ranks: Vec<RankSummary>) -> Vec<RankSummary> {
    for captured in &mut ranks {
        captured.rank.imported = Some(ImportedDetails::default());
    }
    ranks
}

/// Another profiler's capture of a whole program that has no steps.
pub fn program(StepBuilder(mut data): StepBuilder) -> Vec<RankSummary> {
    data.is_inferred = true;
    let mut summary = Summary::default();
    summary.add(&data);
    imported(vec![RankSummary {
        rank: Rank::default(),
        summary,
    }])
}

/// A job in which each rank runs one of these steps.
pub fn job(steps: impl IntoIterator<Item = StepBuilder>) -> Vec<RankSummary> {
    steps
        .into_iter()
        .zip(0..)
        .map(|(step, number)| rank(number, [step]))
        .collect()
}

/// Makes each rank a stage of its own.
pub fn in_stages(mut ranks: Vec<RankSummary>) -> Vec<RankSummary> {
    for RankSummary { rank, .. } in &mut ranks {
        rank.imported.get_or_insert_default().stage = Some(rank.rank);
    }
    ranks
}

/// The kinds of the findings in a job's report, in order.
pub fn finding_kinds(ranks: &[RankSummary]) -> Vec<FindingKind> {
    Report::of(ranks)
        .findings
        .iter()
        .map(|finding| finding.kind)
        .collect()
}
