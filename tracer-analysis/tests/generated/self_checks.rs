//! Checks of the simulation against what is known without it.

use tracer_analysis::model::Names;

use crate::capture::steps_of;
use crate::case::{Case, MIN_COST_SHARE};
use crate::conditions::{Activity, Conditions, SlowTransfers, Stall};
use crate::job::{Job, Machine, Model, Noise, TensorStyle, TransferStyle};
use crate::layout::{Communicators, Layout, Role};
use crate::random::Random;
use crate::run::Run;

const LAYER_TIME: f64 = 1000.0;
/// One layer's forward and backward pass.
const PASSES: f64 = 3.0 * LAYER_TIME;
/// The gradient norm and the optimizer of one layer.
const UPDATE: f64 = 0.12 * LAYER_TIME;
/// The embedding's forward and backward pass.
const EMBEDDING: f64 = 0.03 * LAYER_TIME;

fn layout(tensor: usize, data: usize, pipeline: usize) -> Layout {
    Layout {
        tensor,
        context: 1,
        data,
        pipeline,
        expert: 1,
        is_data_outermost: false,
    }
}

/// A job with one layer in each chunk, no noise and no loss, in which only computing takes time.
fn plain_job(layout: Layout, micro_batches: usize, chunks: usize) -> Job {
    Job {
        layout,
        communicators: Communicators::of(&layout),
        model: Model {
            micro_batches,
            chunks,
            layers: 1,
            layer_time: LAYER_TIME,
            loss_share: 0.0,
            loss_replaces_layer: false,
            gradient_bytes_per_layer: 1e6,
        },
        machine: Machine {
            launch_time: 0.0,
            loading_time: 0.0,
            collection_time: 0.0,
            queue_depth: 1024,
            start_delay: 0.0,
            latency: 0.0,
            bytes_per_us_in_host: f64::INFINITY,
            bytes_per_us_between_hosts: f64::INFINITY,
            noise: Noise::default(),
        },
        steps: 3,
        ..Job::draw(8, usize::MAX, &mut Random::new(0))
    }
}

fn step_time(job: &Job, conditions: &Conditions) -> f64 {
    Run::of(job, conditions).mean_step()
}

fn cost(job: &Job, conditions: &Conditions) -> f64 {
    step_time(job, conditions) - step_time(job, &Conditions::default())
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 1e-3, "{actual} is not {expected}");
}

#[test]
fn both_schedules_have_the_bubble_of_their_closed_form() {
    let styles = [
        (TransferStyle::Batched, false),
        (TransferStyle::Single, false),
        (TransferStyle::Single, true),
        (TransferStyle::SingleInPairs, false),
        (TransferStyle::SingleInPairs, true),
    ];
    for (stages, micro_batches) in [(2, 4), (3, 9), (4, 8), (8, 16)] {
        for chunks in 1..=3 {
            for (style, overlaps) in styles {
                let mut job = plain_job(layout(1, 1, stages), micro_batches, chunks);
                job.habits.transfer_style = style;
                job.habits.overlaps_transfers = overlaps;
                let work = (micro_batches * chunks) as f64 * PASSES;
                let bubble = work * (stages - 1) as f64 / (micro_batches * chunks) as f64;
                let excess = step_time(&job, &Conditions::default()) - work - bubble - chunks as f64 * UPDATE;
                // Only the first stage has the embedding, which delays the others at most once for each micro-batch.
                assert!(
                    (0.0..=micro_batches as f64 * EMBEDDING + 1e-3).contains(&excess),
                    "{job}: {excess} us more than the closed form"
                );
            }
        }
    }
}

#[test]
fn a_slow_device_sets_the_pace_however_its_peers_wait() {
    use TensorStyle::{AllReduce, KnownFused, SequenceParallel, UnknownFused, UnknownKernel};

    let conditions = Conditions {
        device_factors: [(5, 1.5)].into(),
        ..Conditions::default()
    };
    for style in [
        AllReduce,
        SequenceParallel,
        KnownFused,
        UnknownFused,
        UnknownKernel,
    ] {
        let mut job = plain_job(layout(4, 2, 1), 2, 1);
        job.habits.tensor_style = style;
        job.habits.shards_optimizer = true;
        assert_close(
            cost(&job, &conditions),
            0.5 * (2.0 * (PASSES + EMBEDDING) + UPDATE),
        );
    }
}

#[test]
fn a_stall_costs_only_what_the_queue_does_not_hide() {
    let stall_before = |pass| Conditions {
        stalls: vec![Stall {
            rank: 3,
            step: None,
            pass: Some(pass),
            activity: Activity::Unrecorded,
            time: 2000.0,
        }],
        ..Conditions::default()
    };
    let mut job = plain_job(layout(1, 8, 1), 2, 1);
    assert_close(cost(&job, &stall_before(0)), 2000.0);
    assert_close(cost(&job, &stall_before(1)), 0.0);
    // The queue then holds only the last kernel of the backward pass, which is the embedding's.
    job.machine.queue_depth = 1;
    assert_close(cost(&job, &stall_before(1)), 2000.0 - EMBEDDING * 2.0 / 3.0);
}

#[test]
fn buckets_hide_behind_the_backward_pass_until_they_queue() {
    let mut job = plain_job(layout(1, 8, 1), 1, 1);
    job.model.layers = 4;
    job.habits.overlaps_gradients = true;
    let cost_of_first_bucket = |extra_time| {
        let slow_transfers = Some(SlowTransfers::Collective {
            communicator: job.communicators.id(Role::Data, 0).unwrap(),
            index: 0,
            extra_time,
        });
        let conditions = Conditions {
            slow_transfers,
            ..Conditions::default()
        };
        cost(&job, &conditions)
    };
    let rest_of_pass = (3.0 * PASSES + EMBEDDING) * 2.0 / 3.0;
    assert_close(cost_of_first_bucket(rest_of_pass), 0.0);
    assert_close(cost_of_first_bucket(rest_of_pass + 500.0), 500.0);
}

#[test]
fn groups_are_those_of_megatrons_own_example() {
    let communicators = Communicators::of(&layout(2, 2, 4));
    assert_eq!(communicators.members(Role::Tensor, 5), [4, 5]);
    assert_eq!(communicators.members(Role::Data, 5), [5, 7]);
    assert_eq!(communicators.members(Role::Pipeline, 5), [1, 5, 9, 13]);
}

#[test]
fn a_seed_always_gives_the_same_capture_and_a_fault_that_matters() {
    for seed in 0..8 {
        let case = Case::of_seed(seed);
        let rank = *case.captured.first().unwrap();
        let steps = steps_of(&case, rank, &mut Names::default());
        assert!(steps == steps_of(&Case::of_seed(seed), rank, &mut Names::default()));
        assert_eq!(steps.len(), case.job.steps);
        if case.fault.is_some() {
            assert!(case.cost >= MIN_COST_SHARE * case.run.mean_step());
            assert!(!case.culprits.is_empty() && case.culprits.is_subset(&case.captured));
        }
    }
}
