//! Captures from real machines, against the vendor's figures. Without `NPU_TRACE_REAL_DATA`, these tests are skipped.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::json;
use tempfile::tempdir;
use tracer_analysis::model::Time;

use super::files::{STREAM, event, write_vendor_folder};
use super::{read, summarize};

/// The figures are rounded to 0.1 us, and the vendor's own sums are off by about as much.
const TOLERANCE_US: f64 = 0.25;

pub fn real(name: &str) -> Option<PathBuf> {
    let folder = env::var_os("NPU_TRACE_REAL_DATA");
    if folder.is_none() {
        eprintln!("skipped: NPU_TRACE_REAL_DATA is not set");
    }
    Some(PathBuf::from(folder?).join(name))
}

#[track_caller]
fn assert_near(ours: Option<Time>, vendors_us: f64) {
    let ours_us = ours.unwrap() as f64 / 1e3;
    assert!(
        (ours_us - vendors_us).abs() <= TOLERANCE_US,
        "{ours_us} against {vendors_us}"
    );
}

#[test]
fn single_steps_have_the_vendors_computing_communication_and_free_time() {
    let mut captures = vec![
        (
            "alexnet-text-level1",
            0,
            50,
            [8873.756, 105991.878, 101963.203, 25744.050],
        ),
        (
            "alexnet-text-level1",
            1,
            50,
            [8878.295, 100375.286, 96359.047, 26675.274],
        ),
        (
            "pipeline-llm",
            0,
            13,
            [231290.10, 420174.26, 420174.26, 158558.00],
        ),
        (
            "pipeline-llm",
            1,
            13,
            [400448.26, 277649.66, 277649.66, 131705.28],
        ),
        ("graph-mode", 0, 9, [5947.3, 9019.5, 9019.5, 117.5]),
    ];
    if cfg!(feature = "sqlite") {
        captures.push((
            "alexnet-db-level1",
            0,
            50,
            [8903.431, 102108.100, 98071.947, 25258.144],
        ));
    }
    for (name, rank_index, number, [computing, communication, exposed, free]) in captures {
        let Some(path) = real(name) else { return };
        let capture = summarize(&path).unwrap();
        assert!(capture.outcome.is_complete(), "{name}");
        assert_eq!(capture.whole_steps(rank_index), [number], "{name}");
        let step = capture.ranks[rank_index].summary.whole_steps().next().unwrap();
        assert_near(step.computing, computing);
        assert_near(step.communication, communication);
        assert_near(step.exposed_communication, exposed);
        assert_near(step.free, free);
    }
}

#[test]
fn the_layout_of_2023_gives_every_iteration_of_both_ranks() {
    let Some(path) = real("mindspore-2023") else {
        return;
    };
    let computing = [
        [
            5914.6, 5928.1, 5946.6, 5930.8, 5942.2, 5939.2, 5945.5, 5928.4, 5947.3, 5942.8,
        ],
        [
            5927.6, 5922.9, 5951.2, 5953.9, 5947.2, 5935.2, 5939.1, 5946.3, 5953.1, 5938.1,
        ],
    ];
    let communication = [
        [
            41534.3, 9303.0, 9213.8, 9306.3, 11380.9, 9450.1, 9334.1, 10391.3, 9019.5, 10238.6,
        ],
        [
            51464.5, 10727.5, 9560.2, 9241.3, 11920.3, 9938.4, 9661.1, 10907.1, 9620.9, 10177.9,
        ],
    ];
    let capture = summarize(&path).unwrap();
    assert_eq!(capture.notice_kinds(), []);
    assert_eq!(capture.ranks.len(), 2);
    for (index, rank) in capture.ranks.iter().enumerate() {
        assert_eq!(
            (rank.rank.host.as_str(), rank.rank.device),
            ("host0", Some(index as u32))
        );
        assert_eq!(capture.whole_steps(index), Vec::from_iter(1..=10));
        for (step_index, step) in rank.summary.whole_steps().enumerate() {
            assert_near(step.computing, computing[index][step_index]);
            assert_near(step.communication, communication[index][step_index]);
            assert_eq!(step.overlapped, Some(0));
        }
    }
}

#[test]
fn a_program_with_one_kernel_has_that_kernels_time() {
    let Some(path) = real("msprof-one-kernel") else {
        return;
    };
    let summary = &summarize(&path).unwrap().ranks[0].summary;
    assert_eq!(summary.kernels, 1);
    assert_near(summary.steps[0].computing, 7.84);
}

#[test]
fn pipelines_have_their_stages_and_members_also_in_a_trace() {
    for (name, stages, last_pipeline) in [
        ("pipeline-llm", &[0, 1][..], &[0, 2][..]),
        ("stage-imbalance", &[0, 0, 1, 1, 2, 2, 3, 3], &[1, 3, 5, 7]),
    ] {
        let Some(path) = real(name) else { return };
        let ranks = read(&path);
        let details: Vec<_> = ranks.iter().flat_map(|rank| &rank.rank.imported).collect();
        let read_stages: Vec<u32> = details.iter().filter_map(|details| details.stage).collect();
        assert_eq!(read_stages, stages);
        let last = details[details.len() - 1];
        let (pipeline, _) = last.roles.iter().find(|(_, role)| *role == "pp").unwrap();
        assert_eq!(last.members[pipeline], last_pipeline);
    }
}

#[test]
fn the_clusters_list_of_groups_agrees_with_a_ranks_own_metadata() {
    let Some(path) = real("groups-8-ranks") else {
        return;
    };
    let rank_with = |name: &str| {
        let directory = tempdir().unwrap();
        let folder = directory.path().join("a_ascend_pt");
        write_vendor_folder(&folder, 0, vec![event("Add", "", STREAM, 0..10, json!({}))]);
        fs::copy(path.join(name), folder.join(name)).unwrap();
        read(&folder).remove(0).rank
    };
    let from_cluster = rank_with("communication_group.json");
    assert_eq!(from_cluster.world_size, Some(8));
    let from_cluster = from_cluster.imported.unwrap();
    let own = rank_with("profiler_metadata.json").imported.unwrap();
    assert_eq!((from_cluster.members.len(), own.members.len()), (6, 21));
    for (communicator, members) in &from_cluster.members {
        assert_eq!(own.members[communicator], *members);
        assert_eq!(own.roles[communicator], from_cluster.roles[communicator]);
    }
}
