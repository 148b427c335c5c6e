use super::jobs::{ACTIVATION_BYTES, GRADIENT_BYTES, job, megatron, name_groups};
use crate::analysis::{Matrix, MatrixSource, PairTransfers, RankSummary, Shape};
use crate::model::MeasuredLink;

fn matrix(ranks: &[RankSummary], transfers: &[PairTransfers]) -> Option<Matrix> {
    Shape::of(ranks, &vec![None; ranks.len()], None, transfers).matrix
}

fn total(matrix: &Matrix) -> u64 {
    matrix.cells.iter().map(|cell| cell.bytes).sum()
}

#[test]
fn a_group_on_one_host_is_a_mesh_and_a_group_across_hosts_is_a_ring() {
    let matrix = matrix(&megatron(8, 4, 1), &[]).unwrap();
    assert_eq!(matrix.source, MatrixSource::Modelled);
    assert!(!matrix.is_partial);
    assert_eq!(matrix.bytes(9, 15), 24 * 2 * ACTIVATION_BYTES as u64 / 8);
    assert_eq!(matrix.bytes(25, 1), 2 * GRADIENT_BYTES as u64 * 3 / 4);
    assert_eq!([matrix.bytes(1, 25), matrix.bytes(9, 9)], [0, 0]);
}

#[test]
fn the_size_of_a_reduce_scatter_is_one_part_on_an_npu_and_the_whole_on_a_gpu() {
    let mut ranks = job(4, |program| program.collective("reduceScatter", (4, 1), 4000));
    assert_eq!(total(&matrix(&ranks, &[]).unwrap()), 4 * 12_000);
    for rank in &mut ranks {
        rank.rank.imported.get_or_insert_default().is_gpu = true;
    }
    assert_eq!(total(&matrix(&ranks, &[]).unwrap()), 4 * 3000);
}

#[test]
fn a_large_job_has_blocks_that_keep_all_bytes() {
    let ranks = job(1024, |program| {
        program.collective("alltoallv", (1024, 1), 1 << 20)
    });
    let matrix = matrix(&ranks, &[]).unwrap();
    assert_eq!((matrix.ranks_per_block, matrix.cells.len()), (16, 64 * 64));
    assert_eq!(total(&matrix), 1024 * 1023 * 1024);
    let coarse = matrix.coarsened(10);
    assert_eq!((coarse.ranks_per_block, total(&coarse)), (128, total(&matrix)));
}

#[test]
fn matched_transfers_count_and_unknown_receivers_are_admitted() {
    let mut ranks = job(8, |program| {
        program.collective("allReduce", (8, 1), GRADIENT_BYTES);
        program.collective("batchSendRecv", (2, 4), 1000);
    });
    ranks.retain(|rank| rank.rank.rank % 4 == 0);
    assert_eq!(matrix(&ranks, &[]), None);

    let transfers = [PairTransfers {
        from: 0,
        to: 1,
        bytes: Some(1000),
        time: 0,
    }];
    let matrix = matrix(&ranks, &transfers).unwrap();
    assert_eq!((matrix.bytes(0, 4), total(&matrix)), (1000, 1000));
    assert!(matrix.is_partial);
}

#[test]
fn measured_links_are_numbered_within_their_group_and_replace_the_model() {
    let mut ranks = megatron(2, 4, 1);
    name_groups(&mut ranks, &[("dp", (4, 2))]);
    let imported = ranks[3].rank.imported.as_mut().unwrap();
    let communicator = imported.members.keys().next().unwrap().clone();
    let link = |to, bytes| MeasuredLink {
        communicator: communicator.clone(),
        from: 1,
        to,
        bytes,
    };
    imported.links = vec![link(1, 5), link(3, 700)];

    let matrix = matrix(&ranks, &[]).unwrap();
    let row: Vec<u64> = (0..8).map(|to| matrix.bytes(3, to)).collect();
    assert_eq!(row, [0, 0, 0, 0, 0, 0, 0, 700]);
    assert_eq!(matrix.source, MatrixSource::Mixed);
}
