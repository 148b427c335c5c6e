use super::jobs::{ACTIVATION_BYTES, Axis, GRADIENT_BYTES, job, megatron, name_groups};
use crate::analysis::{JobLayout, LayoutSource, RankSummary, Shape};

/// The groups that metadata names.
type Roles<'a> = &'a [(&'a str, Axis)];

/// The degrees in the order tensor, pipeline, data, context, expert. A 0 stands for an unknown one.
fn degrees(layout: JobLayout) -> [u32; 5] {
    layout.degrees.degrees().map(|degree| degree.unwrap_or(0))
}

fn layout(ranks: &[RankSummary]) -> JobLayout {
    Shape::of(ranks, &vec![None; ranks.len()], None, &[]).layout
}

fn stated(world_size: u32, roles: Roles) -> JobLayout {
    let mut ranks = job(world_size, |_| {});
    ranks.truncate(1);
    name_groups(&mut ranks, roles);
    layout(&ranks)
}

#[test]
fn the_names_of_one_ranks_groups_give_the_layout_in_each_stacks_spelling() {
    let cases: [(Roles, [u32; 5]); 7] = [
        (&[("tp", (2, 1)), ("dp", (4, 2)), ("pp", (2, 8))], [2, 2, 4, 1, 0]),
        (
            &[("dp_cp", (8, 2)), ("cp", (2, 2)), ("tp", (2, 1)), ("exp", (4, 2))],
            [2, 1, 4, 2, 4],
        ),
        (
            &[
                ("TENSOR_MODEL_PARALLEL_GROUP", (8, 1)),
                ("PIPELINE_MODEL_PARALLEL_GROUP", (2, 8)),
            ],
            [8, 2, 1, 1, 0],
        ),
        (
            &[("mesh_dp_shard", (8, 1)), ("mesh_dp_replicate", (2, 8))],
            [1, 1, 16, 1, 0],
        ),
        (&[("mesh_dp_shard", (8, 1))], [0; 5]),
        (&[("tp", (4, 1)), ("embd", (2, 8))], [4, 0, 0, 0, 0]),
        (&[("tp", (4, 1)), ("tp", (2, 1)), ("dp", (4, 4))], [0; 5]),
    ];
    for (roles, expected) in cases {
        let layout = stated(16, roles);
        assert_eq!(degrees(layout), expected, "{roles:?}");
        assert_eq!(
            layout.source,
            (expected != [0; 5]).then_some(LayoutSource::Metadata)
        );
    }
}

#[test]
fn the_traffic_gives_tensor_and_data_parallelism_beside_the_stages() {
    for (tensor, data) in [(4, 2), (1, 8), (8, 1)] {
        let layout = layout(&megatron(tensor, data, 1));
        assert_eq!(degrees(layout), [tensor, 1, data, 1, 0]);
        assert_eq!(layout.source, Some(LayoutSource::Inferred));
    }
    let stages: Vec<Option<u32>> = (0..24).map(|rank| Some(rank / 8)).collect();
    let shape = Shape::of(&megatron(2, 4, 3), &stages, Some(3), &[]);
    assert_eq!(degrees(shape.layout), [2, 3, 4, 1, 0]);
}

#[test]
fn fsdp_is_data_parallelism_and_sequence_parallelism_is_not() {
    let hybrid_shards = job(8, |program| {
        for _ in 0..8 {
            program.passes(|program, is_backward| {
                program.collective("allGather", (4, 1), ACTIVATION_BYTES);
                if is_backward {
                    program.collective("reduceScatter", (4, 1), ACTIVATION_BYTES);
                }
            });
        }
        program.collective("allReduce", (2, 4), GRADIENT_BYTES);
        program.kernel("ApplyAdamW");
    });
    assert_eq!(degrees(layout(&hybrid_shards)), [1, 1, 8, 1, 0]);

    let sequence_parallel = job(8, |program| {
        program.passes(|program, _| {
            program.collective("reduceScatter", (8, 1), ACTIVATION_BYTES);
            program.collective("allGather", (8, 1), ACTIVATION_BYTES);
        });
    });
    assert_eq!(degrees(layout(&sequence_parallel)), [8, 1, 1, 1, 0]);
}

#[test]
fn the_exchange_in_each_layer_tells_expert_from_context_parallelism() {
    let with_exchange = |operation: &str, kernel: &str| {
        degrees(layout(&job(8, |program| {
            program.kernel(kernel);
            program.passes(|program, _| program.collective(operation, (4, 1), ACTIVATION_BYTES));
            program.collective("allReduce", (8, 1), GRADIENT_BYTES);
            program.kernel("ApplyAdamW");
        })))
    };
    assert_eq!(with_exchange("alltoallv", "Add"), [1, 1, 8, 1, 4]);
    assert_eq!(with_exchange("alltoall", "GroupedMatmul"), [1, 1, 8, 1, 4]);
    assert_eq!(with_exchange("alltoall", "Add"), [0; 5]);
    assert_eq!(with_exchange("batchSendRecv", "Add"), [1, 1, 2, 4, 0]);
}

#[test]
fn no_choice_of_captured_ranks_gives_a_wrong_degree() {
    let mut known_count = 0;
    for (tensor, data) in [(4, 2), (2, 4), (1, 8), (8, 1)] {
        for captured in 1..256_u32 {
            for world_size in [Some(8), None] {
                let mut ranks = megatron(tensor, data, 1);
                ranks.retain(|rank| captured >> rank.rank.rank & 1 == 1);
                for rank in &mut ranks {
                    rank.rank.world_size = world_size;
                }
                let found = degrees(layout(&ranks));
                for (found, truth) in found.into_iter().zip([tensor, 1, data, 1, 0]) {
                    assert!(
                        found == 0 || found == truth,
                        "{tensor} by {data}, ranks {captured:08b}"
                    );
                }
                known_count += u32::from(found[0] > 1);
            }
        }
    }
    assert!(known_count > 100, "{known_count}");
}

#[test]
fn metadata_is_completed_by_the_traffic_and_never_overruled() {
    let mut ranks = megatron(4, 2, 1);
    name_groups(&mut ranks, &[("tp", (4, 1))]);
    assert_eq!(degrees(layout(&ranks)), [4, 1, 2, 1, 0]);
    assert_eq!(layout(&ranks).source, Some(LayoutSource::Inferred));

    name_groups(&mut ranks, &[("tp", (4, 1)), ("cp", (2, 4))]);
    assert_eq!(degrees(layout(&ranks)), [4, 1, 1, 2, 0]);
    assert_eq!(layout(&ranks).source, Some(LayoutSource::Metadata));
}

#[test]
fn a_named_group_has_no_second_role_and_gradients_need_an_optimizer() {
    let ending_in_all_reduce = |has_optimizer: bool| {
        let mut ranks = job(4, |program| {
            program.passes(|_, _| {});
            program.collective("allReduce", (4, 1), GRADIENT_BYTES);
            if has_optimizer {
                program.kernel("ApplyAdamW");
            }
        });
        let inferred = degrees(layout(&ranks));
        name_groups(&mut ranks, &[("tp", (4, 1))]);
        for rank in &mut ranks {
            rank.rank.world_size = None;
        }
        assert_eq!(degrees(layout(&ranks)), [4, 0, 0, 0, 0]);
        inferred
    };
    assert_eq!(ending_in_all_reduce(true), [1, 1, 4, 1, 0]);
    assert_eq!(ending_in_all_reduce(false), [0; 5]);
}

#[test]
fn without_the_world_size_a_pipeline_counts_only_if_its_last_stage_is_an_end() {
    let pipeline_of_first = |count: u32| {
        let mut ranks = job(4, |program| {
            let neighbours = if matches!(program.rank, 0 | 3) { 1 } else { 2 };
            for _ in 0..4 * neighbours {
                program.collective("batchSendRecv", (4, 1), ACTIVATION_BYTES);
            }
        });
        ranks.truncate(count as usize);
        for rank in &mut ranks {
            rank.rank.world_size = None;
        }
        let stages: Vec<Option<u32>> = (0..count).map(Some).collect();
        Shape::of(&ranks, &stages, Some(count), &[])
            .layout
            .degrees
            .pipeline
    };
    assert_eq!([2, 3, 4].map(pipeline_of_first), [None, None, Some(4)]);
}
