//! Logs of real failures, from the tests of the vendor's ascend-faultdiag.

use std::path::PathBuf;

use crate::{default_run, examine_path, outline};

fn dead_jobs() -> Option<PathBuf> {
    let folder =
        std::env::var_os("NPU_TRACE_REAL_DATA").map(|folder| PathBuf::from(folder).join("dead-jobs"));
    if folder.is_none() {
        assert!(std::env::var_os("CI").is_none(), "NPU_TRACE_REAL_DATA is not set");
        eprintln!("SKIPPED: NPU_TRACE_REAL_DATA is not set");
    }
    folder
}

#[test]
fn each_real_failure_has_its_known_root() {
    let Some(folder) = dead_jobs() else { return };
    for (job, expected) in [
        ("job-a", &["rank 9 · npu:1 · worker-1 · pid 114652"][..]),
        (
            "job-b",
            &[
                "rank 0 · npu:0 · worker-0 · pid 59420",
                "rank 1 · npu:0 · worker-1 · pid 26251",
            ],
        ),
        (
            "job-c",
            &[
                "rank 76 · npu:4 · worker-9 · pid 12337",
                "rank 77 · npu:5 · worker-9 · pid 12339",
            ],
        ),
        ("job-d", &["rank 1 · npu:1 · w_1 · pid 69396"]),
    ] {
        let runs = examine_path(&folder.join(job));
        let culprits: Vec<String> = default_run(&runs)
            .culprits
            .iter()
            .map(ToString::to_string)
            .collect();
        assert_eq!(culprits, expected, "{job}");
        assert_eq!(runs.len(), 1, "{job}");
    }
}

#[test]
fn real_logs_of_victims_name_the_peer_whose_logs_are_needed() {
    let Some(folder) = dead_jobs() else { return };
    for (path, expected) in [
        ("job-e", "Undecided timeout: device 4 on 192.0.2.11?"),
        ("job-a/worker-0", "Undecided timeout: rank 10?"),
        ("job-b/worker-1", "Undecided timeout: rank 0?"),
    ] {
        assert_eq!(outline(&examine_path(&folder.join(path))), expected, "{path}");
    }
}
