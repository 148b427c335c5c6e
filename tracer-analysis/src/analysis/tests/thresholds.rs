//! For each kind of finding, one job that shows it and one that just misses its threshold.

use strum::IntoEnumIterator;

use super::builder::{
    StepBuilder, busy_step, finding_kinds, idle_step, imported, in_stages, job, late_step, milliseconds,
    rank, step, twice,
};
use super::rl;
use super::server_builder::{DECODE, ServerStep, after_usual_steps, worker};
use crate::analysis::{FindingKind, RankSummary};
use crate::model::serving::BatchKind;
use crate::model::{Category, Name, counter, kernels, key, phase};

/// A job with one parameter, and a value of it on each side of a threshold.
struct Case {
    fires_at: f64,
    silent_at: f64,
    build: fn(f64) -> Vec<RankSummary>,
}

fn case(fires_at: f64, silent_at: f64, build: fn(f64) -> Vec<RankSummary>) -> Case {
    Case {
        fires_at,
        silent_at,
        build,
    }
}

/// This match has no wildcard, so a new kind does not compile until it has a case.
fn case_for(kind: FindingKind) -> Case {
    match kind {
        FindingKind::SlowRank => case(5.1, 4.9, |delay| {
            job([
                ending_in_all_reduce("world", 20.0),
                ending_in_all_reduce("world", 20.0 - delay),
            ])
        }),
        FindingKind::UnevenStages => case(44.9, 44.5, |last| {
            in_stages(job([stage_step(40.0, last), stage_step(last, last)]))
        }),
        FindingKind::UnevenReplicas => case(13.0, 11.0, |requests| {
            let busy = ServerStep {
                requests: requests as u32,
                ..DECODE
            };
            vec![worker(0, 0, [DECODE; 20]), worker(1, 1, [busy; 20])]
        }),
        FindingKind::UnevenExperts => case(15.2, 14.8, |busiest| {
            let with_experts = |experts| ServerStep {
                experts,
                communication: 16.0 - experts,
                ..DECODE
            };
            vec![
                worker(0, 0, [with_experts(10.0); 20]),
                worker(1, 1, [with_experts(busiest); 20]),
            ]
        }),
        FindingKind::GraphFallback => case(1.0, 0.0, |count| {
            let eager = ServerStep {
                replays_graph: false,
                ..DECODE
            };
            vec![worker(0, 0, after_usual_steps(&vec![eager; count as usize]))]
        }),
        FindingKind::PrefillInterference => case(30.1, 29.9, |computing| {
            let mixed = ServerStep {
                kind: BatchKind::Mixed,
                computing,
                ..DECODE
            };
            vec![worker(0, 0, after_usual_steps(&[mixed]))]
        }),
        FindingKind::GenerationTail => case(398.0, 400.0, |early| rl::job_with(early as i64, 0)),
        FindingKind::SlowPhase => case(101.0, 100.0, |reward| rl::job_with(500, reward as i64)),
        FindingKind::MovingStraggler => case(91.0, 88.0, |slowest| {
            let with_turn = |number: u32| {
                let length = |step: u32| if step == number { slowest } else { 80.0 };
                rank(
                    number,
                    (0..4).map(|step| ending_in_all_reduce("world", 100.0 - length(step))),
                )
            };
            (0..4).map(with_turn).collect()
        }),
        FindingKind::SlowCollective => case(10.1, 9.9, |second| {
            let mut step = step(100.0).kernel("MatMul", 0.0, 50.0);
            for (start, length) in [(50.0, 5.0), (60.0, second), (80.0, 5.0)] {
                step = step
                    .all_reduce("world", start, start + length)
                    .with(key::BYTES, 64_u32 << 20);
            }
            job([step.clone(), step])
        }),
        FindingKind::SlowLink => case(1.31, 1.29, |slowdown| {
            let slow = ending_in_all_reduce("a", 20.0 * slowdown);
            let usual = ending_in_all_reduce("b", 20.0);
            job([slow.clone(), slow, usual.clone(), usual])
        }),

        FindingKind::SkippedSteps => case(0.001, 0.0, |length| {
            job([busy_step().phase(phase::SKIPPED, length)])
        }),
        FindingKind::StartUp => case(101.0, 99.0, |delay| {
            let first = step(100.0 + delay).kernel("MatMul", delay, 100.0 + delay);
            let later = vec![busy_step(); 19];
            imported(vec![rank(0, [first].into_iter().chain(later))])
        }),
        FindingKind::SlowStep => case(201.0, 199.0, |length| {
            let slow = step(length).kernel("MatMul", 0.0, length);
            vec![rank(0, [busy_step(), slow, busy_step()])]
        }),
        FindingKind::Evaluation => case(0.001, 0.0, |length| {
            job([busy_step().phase(phase::EVALUATION, length)])
        }),
        FindingKind::Checkpoint => case(0.001, 0.0, |length| {
            job([busy_step().phase(phase::CHECKPOINT, length)])
        }),

        FindingKind::DeviceWaits => case(10.1, 9.9, |gap| {
            let step = step(100.0)
                .on_host(Category::Api, "Launch", 0.0, 0.1)
                .kernel("MatMul", 0.0, 50.0)
                .kernel("Add", 50.0 + gap, 100.0)
                .launched_by_first_slice();
            twice(step)
        }),
        FindingKind::DeviceIdle => case(10.1, 9.9, |idle| twice(idle_step(idle))),
        FindingKind::HostBound => case(10.1, 9.9, |idle| twice(late_step(idle))),
        FindingKind::DataLoading => case(5.1, 4.9, |idle| {
            job([idle_step(idle).on_host(Category::Marker, "dataloader", 0.0, idle)])
        }),
        FindingKind::GarbageCollection => case(1.0, 0.99, |length| {
            job([busy_step().on_host(Category::Python, "GC", 0.0, length)])
        }),
        FindingKind::HostPause => case(200.0, 199.0, |gap| {
            let step = step(1000.0)
                .on_host(Category::Api, "Launch", gap, gap)
                .kernel("MatMul", gap, 1000.0);
            twice(step)
        }),
        FindingKind::Synchronisation => case(3.0, 2.0, |count| {
            twice(busy_step().repeat_on_host(Category::Api, "aclrtSynchronizeStream", count))
        }),
        FindingKind::Compilation => case(20.0, 19.0, |count| {
            job([busy_step().repeat_on_host(Category::Api, "aclopCompileAndExecute", count)])
        }),
        FindingKind::AllocationChurn => case(20.0, 19.0, |count| {
            twice(busy_step().repeat_on_host(Category::Api, "aclrtMalloc", count))
        }),
        FindingKind::SyncBatchNorm => case(20.0, 19.0, |count| {
            job([busy_step().repeat_on_host(Category::Framework, "SyncBatchNorm", count)])
        }),

        FindingKind::Copies => case(5.1, 4.9, |length| {
            let step = idle_step(length)
                .on_host(Category::Api, "aclrtMemcpy", 0.0, length)
                .with(key::BYTES, 1_u32 << 20);
            twice(step)
        }),
        FindingKind::AiCpu => case(0.020, 0.019, |length| {
            let step = busy_step()
                .kernel("Sort", 0.0, length)
                .with(key::KERNEL_TYPE, Name::new(kernels::AI_CPU));
            job([step])
        }),
        FindingKind::FormatConversion => case(5.1, 4.9, |length| {
            job([idle_step(length).kernel("TransData", 0.0, length)])
        }),
        FindingKind::UnboundKernels => case(759.0, 761.0, |permille| {
            job([busy_step().with(key::PIPE_PERMILLE, permille as i64)])
        }),
        FindingKind::FusedForms => case(0.6, 0.4, |length| {
            let step = idle_step(2.0 * length).kernel("Swish", 0.0, length);
            job([step.kernel("Mul", length, 2.0 * length)])
        }),
        FindingKind::IdleCores => case(22.0, 23.0, |blocks| {
            let step = busy_step().with(key::BLOCK_DIM, blocks as i64);
            let mut ranks = job([step.with(key::KERNEL_TYPE, Name::new("KERNEL_AICORE"))]);
            ranks[0].rank.chip.cores = Some(24);
            ranks
        }),
        FindingKind::UnalignedShapes => case(1000.0, 1024.0, |size| {
            job([busy_step().with(key::INPUT_SHAPES, Name::from(format!("100,512;512,{size}")))])
        }),
        FindingKind::ChangingShapes => case(4.0, 3.0, |count| {
            let with_length = |length: u32| {
                let mut step = idle_step(4.0);
                for nth in 0..count as u32 {
                    step = step
                        .kernel("Add", nth.into(), f64::from(nth + 1))
                        .with(key::INPUT_SHAPES, Name::from(format!("{nth},{length}")));
                }
                step
            };
            vec![rank(0, [10, 11, 12].map(with_length))]
        }),
        FindingKind::FusibleRun => case(6.0, 5.0, |count| {
            let mut step = idle_step(20.0);
            for start in (0..count as u32).map(|nth| 2.0 * f64::from(nth)) {
                step = step
                    .kernel("Mul", start, start + 0.1)
                    .kernel("Add", start + 1.0, start + 1.1);
            }
            twice(step)
        }),

        FindingKind::PoorOverlap => case(5.1, 4.9, |length| job([ending_in_all_reduce("world", length)])),
        FindingKind::SmallCollectives => case(8.0, 7.0, |count| {
            let mut step = busy_step();
            for start in (0..count as u32).map(f64::from) {
                step = step
                    .all_reduce("world", start, start + 0.1)
                    .with(key::BYTES, 1024_u32);
            }
            job([step])
        }),
        FindingKind::MisalignedTransfers => case(1.1, 0.9, |length| {
            job([ending_in_all_reduce("world", length).with(key::BYTES, 1000_u32)])
        }),
        FindingKind::Retransmission => case(4001.0, 3999.0, |transit| {
            let step = step(5000.0)
                .all_reduce("world", 0.0, 5000.0)
                .with(key::TRANSIT, milliseconds(transit));
            job([step])
        }),
        // Over 10 ms of a step of 100 ms, a rate of 14,256 MB/s costs 0.1%.
        FindingKind::BandwidthContention => case(14_250.0, 14_260.0, |rate| {
            let step = busy_step()
                .all_reduce("world", 0.0, 10.0)
                .with(key::TRANSIT, milliseconds(10.0))
                .with(key::SDMA_RATE, rate as i64);
            job([step])
        }),

        FindingKind::CpuContention => case(5.1, 4.9, |percent| {
            let run_queue = format!("{}main", counter::RUN_QUEUE);
            job([busy_step().counter(run_queue.into(), percent)])
        }),
        FindingKind::CpuThrottling => case(5.1, 4.9, |percent| {
            job([busy_step().counter(counter::THROTTLED, percent)])
        }),
        FindingKind::Frequency => case(1709.0, 1711.0, |megahertz| {
            let steps = [1800.0, megahertz].map(|clock| busy_step().counter(counter::CLOCK, clock));
            vec![rank(0, steps)]
        }),
        FindingKind::NetworkRetries => case(1.0, 0.9, |rate| {
            job([busy_step().counter(counter::RETRIES, rate)])
        }),
        FindingKind::MemoryGrowth => case(256.0, 255.0, |kibibytes| {
            let steps = (0..2).map(|_| busy_step().keeping((kibibytes * 1024.0) as u64));
            vec![rank(0, steps)]
        }),
        FindingKind::Environment => case(9_999.0, 10_000.0, |limit| {
            let mut ranks = job([busy_step()]);
            let settings = &mut ranks[0].rank.settings;
            settings.insert("ACLNN_CACHE_LIMIT".into(), limit.to_string());
            ranks
        }),
    }
}

/// A step of 100 ms that computes, and then spends its last `length` ms in a large all-reduce.
fn ending_in_all_reduce(communicator: &str, length: f64) -> StepBuilder {
    let start = 100.0 - length;
    step(100.0)
        .kernel("MatMul", 0.0, start)
        .all_reduce(communicator, start, 100.0)
        .with(key::BYTES, 64_u32 << 20)
}

/// A stage that computes for `own`, and then waits until the stage that computes for `longest` has finished.
fn stage_step(own: f64, longest: f64) -> StepBuilder {
    step(longest + 1.0)
        .kernel("MatMul", 0.0, own)
        .all_reduce("world", own, longest + 1.0)
}

fn is_found(kind: FindingKind, ranks: &[RankSummary]) -> bool {
    finding_kinds(ranks).contains(&kind)
}

#[test]
fn every_kind_of_finding_fires_just_above_its_threshold() {
    for kind in FindingKind::iter() {
        let Case { fires_at, build, .. } = case_for(kind);
        assert!(is_found(kind, &build(fires_at)), "no {kind} at {fires_at}");
    }
}

#[test]
fn no_kind_of_finding_fires_just_below_its_threshold() {
    for kind in FindingKind::iter() {
        let Case { silent_at, build, .. } = case_for(kind);
        assert!(!is_found(kind, &build(silent_at)), "{kind} at {silent_at}");
    }
}
