//! The members of groups, and the operations and peers of collectives.

use serde_json::json;
use tempfile::tempdir;
use tracer_analysis::model::{MICROSECOND, key};

use super::files::*;
use super::{read, summarize};

#[test]
fn a_gpu_trace_gives_groups_the_stage_and_what_each_send_recv_kernel_does() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("rank.json");
    let experts = json!({"Collective name": "all_to_allv", "Seq": 41, "Process Group Name": "2",
        "Process Group Description": "ep", "Process Group Ranks": "[4, 5, ...]", "Group size": 4});
    let transfer = |name: &str, peer_key: &str, peer: u32| json!({"Collective name": name, "Process Group Name": "1", peer_key: peer});
    let events = [
        step_range(1, 0),
        nccl_kernel("SendRecv", 100, experts),
        nccl_kernel("SendRecv", 200, transfer("recv", "Src Rank", 1)),
        nccl_kernel("SendRecv", 300, transfer("send", "Dst Rank", 9)),
        nccl_kernel("SendRecv", 400, transfer("coalesced", "Rank", 1)),
        // An old torch says nothing on the kernel.
        event("c10d::alltoall_base_", "cpu_op", PYTHON, 10..20, json!({})),
        event(
            "cudaLaunchKernel",
            "cuda_runtime",
            PYTHON,
            12..14,
            json!({"correlation": 1}),
        ),
        nccl_kernel("SendRecv", 500, json!({"correlation": 1})),
    ];
    let config = json!([
        {"pg_name": "0", "pg_desc": "default_pg", "pg_size": 12, "ranks": []},
        {"pg_name": "1", "pg_desc": "PIPELINE_MODEL_PARALLEL_GROUP", "ranks": [1, 5, 9]},
        {"pg_name": "3", "pg_desc": "PIPELINE_MODEL_PARALLEL_GROUP", "ranks": [2, 6, 10]},
    ]);
    let info = json!({"rank": 5, "world_size": 12, "pg_config": config});
    write(&path, &json!({"distributedInfo": info, "traceEvents": events}));

    let ranks = read(&path);
    let details = ranks[0].rank.imported.as_ref().unwrap();
    let all: Vec<u32> = (0..12).collect();
    assert_eq!(
        json!(details.members),
        json!({"group 0": all, "group 1": [1, 5, 9], "group 2": [4, 5, 6, 7]})
    );
    assert_eq!(details.roles["group 2"], "ep");
    assert_eq!(details.stage, Some(1));
    let collectives = ranks[0].collectives();
    let described: Vec<_> = collectives
        .iter()
        .map(|slice| (slice.operation(), slice.number(key::PEER)))
        .collect();
    let expected = [
        ("alltoallv", None),
        ("recv", Some(0)),
        ("send", Some(2)),
        ("sendRecv", None),
        ("alltoall", None),
    ];
    assert_eq!(described, expected);
    assert_eq!(collectives[0].number(key::SEQUENCE), Some(41));
    let summary = &summarize(&path).unwrap().ranks[0].summary;
    assert_eq!(summary.steps[0].bubble, Some(100 * MICROSECOND));
}

#[test]
fn the_vendors_timeline_gives_the_communicator_by_its_row_and_the_peer_by_its_tasks() {
    let directory = tempdir().unwrap();
    let folder = directory.path().join("a_ascend_pt");
    let task = |start: i64, peer: u32| {
        event(
            "Memcpy",
            "",
            PLANE,
            start..start + 5,
            json!({"src rank": 1, "dst rank": peer}),
        )
    };
    let events = vec![
        event("hcom_receive__000_0_1", "", GROUP, 100..200, json!({})),
        event("hcom_send__000_1_1", "", GROUP, 200..300, json!({})),
        task(100, 0),
        task(150, u32::MAX),
        task(200, 1),
        task(250, 2),
    ];
    write_vendor_folder(&folder, 2, events);
    let groups = json!({"pipe": {"group_name": "pp", "group_rank": 1, "global_ranks": [0, 2, 4]}});
    write(
        &folder.join("profiler_metadata.json"),
        &json!({"parallel_group_info": groups}),
    );

    let ranks = read(&folder);
    let collectives = ranks[0].collectives();
    let peers: Vec<_> = collectives.iter().map(|slice| slice.number(key::PEER)).collect();
    assert_eq!(peers, [Some(0), Some(2)]);
    assert_eq!(collectives[0].text(key::COMMUNICATOR).unwrap().as_str(), "pipe");
    assert_eq!(
        ranks[0].rank.imported.as_ref().unwrap().members["pipe"],
        [0, 2, 4]
    );
    assert_eq!(ranks[0].rank.world_size, None, "no group has all ranks");
}
