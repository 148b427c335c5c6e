//! Plays one made-up job to a capture that keeps up, and to captures that defer.

use std::path::PathBuf;

use tracer_analysis::model::event::{Entry, Event, ExitSeen, ProbeRole};
use tracer_analysis::model::{Category, MICROSECOND, MILLISECOND, SECOND, StepData, StepRule, Time};
use tracer_common::ring::{Record, kind};
use zerocopy::IntoBytes;

use super::PacedAssembler;
use super::spool::Spool;
use crate::capture::assemble::{Assembler, Watermarks, WindowLength, WindowSpec};
use crate::os::Clock;
use crate::sources::agent::Records;

const START: Time = 1_800_000_000 * SECOND;
const STEP_TIME: Time = 20 * MILLISECOND;
const RECORDED_STEPS: u64 = 50;
const KERNELS_PER_STEP: u64 = 1000;
const TID: u32 = 7;

/// What a capture made of the job.
struct Outcome {
    steps: Vec<StepData>,
    /// How many of them were sealed only after the sources had stopped.
    late_step_count: usize,
    /// The step after which the sources could be stopped.
    drained_after: u64,
    has_replayed: bool,
}

fn records_of_step(step: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    for kernel in 0..KERNELS_PER_STEP {
        let launched = START + step as Time * STEP_TIME + (1 + 10 * kernel as Time) * MICROSECOND;
        let id = 1 + step * KERNELS_PER_STEP + kernel;
        for (kind, name, start) in [
            (kind::RUNTIME_API, "Launch", launched),
            (kind::KERNEL, "MatMul", launched + 5 * MICROSECOND),
        ] {
            let record = Record {
                kind,
                text_bytes: [name.len() as u16, 0, 0],
                start: start as u64,
                end: (start + MICROSECOND) as u64,
                id,
                location: [0, TID],
                ..Record::default()
            };
            bytes.extend(record.as_bytes());
            bytes.extend(name.as_bytes());
        }
    }
    bytes
}

fn calls_of_step(step: u64) -> [Event; 3] {
    let end = START + (step as Time + 1) * STEP_TIME;
    [
        (
            ProbeRole::Backward,
            "backward",
            end - 2 * MILLISECOND,
            ExitSeen::Never,
        ),
        (
            ProbeRole::RangeOpen,
            "Optimizer.step",
            end - MILLISECOND,
            ExitSeen::Usually,
        ),
        (ProbeRole::RangeClose, "", end, ExitSeen::Never),
    ]
    .map(|(role, name, time, exit)| Event::Entry(Entry::unprobed(role, name.into(), TID, time, exit)))
}

/// Without a directory for its spool, the capture may not defer.
fn capture(spool_directory: Option<PathBuf>) -> Outcome {
    let window = WindowSpec {
        first_step: 1,
        length: WindowLength::Steps(RECORDED_STEPS),
    };
    let mut assembler = Assembler::new(StepRule::Optimizer, window, START);
    assembler.device_started(START, 0);
    assembler.on_armed(START);
    assembler.count_from(START);
    let may_defer = spool_directory.is_some();
    let mut paced = PacedAssembler::spooling_in(spool_directory.unwrap_or_default(), assembler, START);
    let clock = Clock::start();

    let mut steps = Vec::new();
    let mut step = 0;
    let mut has_replayed = false;
    loop {
        for call in calls_of_step(step) {
            paced.push(call);
        }
        paced.push_records(Records::new(&records_of_step(step)), &clock);
        let now = START + (step as Time + 1) * STEP_TIME;
        let watermarks = Watermarks {
            probes: now,
            mspti: now,
        };
        paced.advance(watermarks);
        steps.extend(std::iter::from_fn(|| paced.take_ready(watermarks)));
        // A change must reach the assembler in its turn, and not early.
        if step == 45 {
            paced.change(move |assembler| assembler.device_stopped(now));
        }
        paced.pace(now, may_defer);
        while let Some(replayed) = paced.catch_up() {
            has_replayed = true;
            steps.extend(replayed.step);
        }
        if paced.is_drained(watermarks) {
            break;
        }
        step += 1;
    }

    let early_step_count = steps.len();
    paced.hurry();
    steps.extend(std::iter::from_fn(|| paced.catch_up()).filter_map(|replayed| replayed.step));
    paced.change(Assembler::finish);
    steps.extend(std::iter::from_fn(|| paced.change(Assembler::take_finished)));
    Outcome {
        late_step_count: steps.len() - early_step_count,
        steps,
        drained_after: step,
        has_replayed,
    }
}

#[test]
fn a_capture_that_defers_has_the_steps_of_one_that_keeps_up() {
    let live = capture(None);
    let deferred = capture(Some(Spool::default_directory()));

    assert_eq!(live.steps.len() as u64, RECORDED_STEPS);
    for step in &live.steps {
        let kernels = step
            .slices
            .iter()
            .filter(|slice| slice.category == Category::Kernel);
        assert_eq!(kernels.count() as u64, KERNELS_PER_STEP);
    }
    assert!(deferred.has_replayed && !live.has_replayed);
    assert!(deferred.steps == live.steps);
    assert_eq!(deferred.drained_after, live.drained_after);
}

#[test]
fn without_room_for_a_spool_a_capture_keeps_up_and_loses_nothing() {
    let live = capture(None);
    let without_room = capture(Some("/no/such/directory".into()));

    assert!(without_room.steps == live.steps);
    assert_eq!(without_room.late_step_count, live.late_step_count);
}

#[test]
fn a_spool_gives_back_its_bytes_in_order_whatever_the_sizes() {
    let mut random = fastrand::Rng::with_seed(1);
    let bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(6 << 20).collect();
    let mut spool = Spool::new(Spool::default_directory());
    let mut unpushed = &bytes[..];
    let mut taken = Vec::new();
    while taken.len() < bytes.len() {
        let length = random.usize(..900_000).min(unpushed.len());
        spool.push(unpushed.split_off(..length).unwrap());

        let waiting = bytes.len() - unpushed.len() - taken.len();
        let mut part = vec![0; random.usize(..700_000).min(waiting)];
        spool.pop_into(&mut part).unwrap();
        taken.extend(part);
    }
    assert!(taken == bytes);
}
