//! Turns a case into the steps that importing a capture of it would give, and sums them up.

use foldhash::HashMap;
use tracer_analysis::analysis::{RankSummary, Summary};
use tracer_analysis::model::kernels::describe_imported;
use tracer_analysis::model::{
    Category, DeviceCoverage, Name, Names, Slice, StepData, Time, Track, key, name,
};

use crate::case::Case;
use crate::conditions::Activity;
use crate::job::Job;
use crate::metadata::{clock_origin, communicator_hash, communicator_name, describe_rank, device_of, pid_of};
use crate::program::Work;
use crate::run::recorded_steps;
use crate::simulation::{Interval, Step, Timeline};

const FIRST_STEP_NUMBER: u64 = 10;
const COMPUTING_STREAM_ID: u32 = 2;
const BYTES_PER_ELEMENT: u64 = 2;

/// Writes the steps of one rank.
struct Recorder<'a> {
    job: &'a Job,
    rank: usize,
    timeline: &'a Timeline,
    names: &'a mut Names,
    /// What the rank's clock shows at the start of the simulation.
    origin: Time,
    /// By communicator, how many of its tasks the rank has launched.
    sequence_numbers: HashMap<usize, u64>,
    busy_until: Option<Time>,
}

/// The summaries of the captured ranks.
pub fn summarize(case: &Case) -> Vec<RankSummary> {
    let mut names = Names::default();
    let summarize_rank = |&rank: &usize| {
        let mut summary = Summary::default();
        for step in steps_of(case, rank, &mut names) {
            summary.add(&step);
        }
        RankSummary {
            rank: describe_rank(case, rank),
            summary,
        }
    };
    case.captured.iter().map(summarize_rank).collect()
}

/// The recorded steps of one rank, on the clock of its host.
pub fn steps_of(case: &Case, rank: usize, names: &mut Names) -> Vec<StepData> {
    let timeline = &case.run.0[rank];
    let mut recorder = Recorder {
        job: &case.job,
        rank,
        timeline,
        names,
        origin: clock_origin(&case.job, rank),
        sequence_numbers: HashMap::default(),
        busy_until: None,
    };
    for task in timeline.steps[0].tasks.clone() {
        if let Work::Communication { communicator, .. } = timeline.program.tasks[task].work {
            recorder.next_sequence_number(communicator);
        }
    }
    let steps = recorded_steps(timeline).iter().zip(FIRST_STEP_NUMBER..);
    steps.map(|(step, number)| recorder.step(step, number)).collect()
}

impl Recorder<'_> {
    fn step(&mut self, step: &Step, number: u64) -> StepData {
        let has_host = self.job.recording.has_host;
        let mut slices = Vec::new();
        if has_host {
            let name = format!("ProfilerStep#{number}").into();
            slices.push(self.on_host(Category::Framework, name, step.interval));
            slices.extend(
                step.pauses
                    .iter()
                    .filter_map(|pause| self.pause(pause.activity, pause.interval)),
            );
        }
        for task in step.tasks.clone() {
            let mut work = self.work(task);
            if has_host {
                self.add_launch(task, &mut work, &mut slices);
            }
            slices.push(work);
        }

        let work = || slices.iter().filter(|slice| slice.category.is_work());
        let work_start = work().map(|slice| slice.start).min().expect("a step has work");
        let work_end = work().map(|slice| slice.end).max().expect("a step has work");
        let busy_until = self.busy_until.replace(work_end);
        let (start, end) = if has_host {
            (self.time(step.interval.start), self.time(step.interval.end))
        } else {
            (busy_until.unwrap_or(work_start), work_end)
        };
        StepData {
            step: Some(number),
            start,
            end,
            is_inferred: !has_host,
            device: Some(DeviceCoverage {
                missing: 0,
                busy_until,
            }),
            slices,
            ..StepData::default()
        }
    }

    fn pause(&self, activity: Activity, interval: Interval) -> Option<Slice> {
        let (category, name) = match activity {
            Activity::Loading => (
                Category::Framework,
                name!("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"),
            ),
            Activity::Collecting => (Category::Python, name!("GC")),
            Activity::Synchronising => (Category::Api, name!("AscendCL@aclrtSynchronizeDevice")),
            Activity::Unrecorded => return None,
        };
        Some(self.on_host(category, name, interval))
    }

    /// The launch is the end of its operator. It takes long only while the stream's queue is full.
    fn add_launch(&mut self, task: usize, work: &mut Slice, slices: &mut Vec<Slice>) {
        let operator = self.timeline.launches[task];
        if self.job.recording.has_operators {
            let name = match self.timeline.program.tasks[task].work {
                Work::Kernel { kernel, .. } => self.names.get(kernel.operator),
                Work::Communication { operation, .. } => self
                    .names
                    .get(format!("c10d::{}_", operation.to_ascii_lowercase())),
            };
            work.set(key::OPERATOR, name.clone());
            slices.push(self.on_host(Category::Framework, name, operator));
        }
        let launch = Interval {
            start: operator.start + 0.7 * self.timeline.program.tasks[task].launch_time,
            end: operator.end,
        };
        work.cause = Some(slices.len() as u32);
        slices.push(self.on_host(Category::Api, name!("Node@launch"), launch));
    }

    fn work(&mut self, task: usize) -> Slice {
        let run = self.timeline.runs[task];
        match self.timeline.program.tasks[task].work {
            Work::Kernel {
                kernel,
                direction,
                tokens,
            } => {
                let track = Track::Stream {
                    device: device_of(self.rank),
                    id: COMPUTING_STREAM_ID,
                };
                let name = self.names.get(kernel.name(direction));
                let mut slice = self.slice(Category::Kernel, name, track, run);
                if self.job.recording.has_shapes {
                    slice.set(
                        key::INPUT_SHAPES,
                        self.names.get(format!("{tokens},{}", kernel.shapes)),
                    );
                }
                describe_imported(&mut slice);
                slice
            }
            Work::Communication {
                operation,
                communicator,
                bytes,
                peer,
            } => {
                let mut slice = self.collective(operation, communicator, run);
                if let Some(bytes) = bytes.filter(|_| self.job.recording.has_sizes) {
                    let count = bytes / BYTES_PER_ELEMENT;
                    slice.set(key::COUNT, count);
                    slice.set(key::DATA_TYPE, name!("bf16"));
                    slice.set(key::BYTES, count * BYTES_PER_ELEMENT);
                }
                if let Some(peer) = peer.filter(|_| self.job.recording.has_peers) {
                    let group = &self.job.communicators.all[communicator];
                    slice.set(key::PEER, group.number_of(peer) as u64);
                    slice.set(key::RANK_IN_GROUP, group.number_of(self.rank) as u64);
                }
                slice
            }
        }
    }

    fn collective(&mut self, operation: &str, id: usize, run: Interval) -> Slice {
        let number = self.next_sequence_number(id);
        let number = self.job.recording.has_sequence_numbers.then_some(number);
        let name = match number {
            Some(number) => format!(
                "hcom_{operation}__{:03}_{number}_1",
                communicator_hash(self.job, id) % 1000
            ),
            None => format!("hcom_{operation}_"),
        };
        let communicator = self.names.get(communicator_name(self.job, id));
        let track = Track::Communicator(communicator.clone());
        let mut slice = self.slice(Category::Collective, name.into(), track, run);
        slice.set(key::COMMUNICATOR, communicator);
        slice.set(key::DEVICE, device_of(self.rank));
        if let Some(number) = number {
            slice.set(key::SEQUENCE, number);
        }
        slice
    }

    /// Each rank counts for itself, so the two ends of a pipeline's transfer may have different numbers.
    fn next_sequence_number(&mut self, communicator: usize) -> u64 {
        let count = self.sequence_numbers.entry(communicator).or_default();
        *count += 1;
        *count - 1
    }

    fn on_host(&self, category: Category, name: Name, interval: Interval) -> Slice {
        let track = Track::Thread {
            id: pid_of(self.rank),
            name: Name::default(),
        };
        self.slice(category, name, track, interval)
    }

    fn slice(&self, category: Category, name: Name, track: Track, interval: Interval) -> Slice {
        Slice::new(
            category,
            name,
            track,
            self.time(interval.start),
            self.time(interval.end),
        )
    }

    fn time(&self, microseconds: f64) -> Time {
        self.origin + (microseconds * 1e3) as Time
    }
}
