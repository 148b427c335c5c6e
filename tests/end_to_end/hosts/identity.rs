//! Ranks and installations as real clusters have them.

use std::env::consts::ARCH;
use std::fs;

use harness::{Host, Job, JobBuilder, StandIn, Trace, Tracer, now, require, scratch_directory, settings};
use serde_json::{Value, json};

use crate::support::{assert_same_steps, capture, light_trainer};

/// The variables that a pod's processes inherit. The Ascend operator counts chips, and lists the pod's chips in
/// `LOCAL_RANK`. Kubeflow and Slurm give no such hint.
const POD_VARIABLES: [&[(&str, &str)]; 4] = [
    &[("RANK", "1"), ("LOCAL_RANK", "0,1")],
    &[("RANK", "1")],
    &[("RANK", "1"), ("LOCAL_RANK", "0")],
    &[("SLURM_PROCID", "1"), ("SLURM_NTASKS", "2")],
];

fn in_pod(job: JobBuilder, variables: &[(&str, &str)]) -> JobBuilder {
    let rendezvous = [
        ("WORLD_SIZE", "2"),
        ("MASTER_ADDR", "127.0.0.1"),
        ("MASTER_PORT", "29500"),
    ];
    let job = rendezvous
        .iter()
        .chain(variables)
        .fold(job, |job, (name, value)| job.env(name, value));
    job.env("TORCHELASTIC_RUN_ID", now().to_string())
}

fn list(pid: u32) -> Tracer {
    Tracer::new(&format!("list --json --pid {pid}"))
}

fn listed_rank(pid: u32) -> Value {
    list(pid).run().expect_status(0).json()["trainers"][0]["rank"].take()
}

#[test]
fn trainers_that_have_inherited_their_pods_rank_are_one_job_and_numbered_by_their_communicators() {
    require!(Root);
    for variables in POD_VARIABLES {
        let job = in_pod(light_trainer("--ranks 2 --spawn"), variables).start();
        assert_eq!(listed_rank(job.pid_of_rank(0)), Value::Null, "{variables:?}");
        let trace = Tracer::attach(&job, "--iterations 2")
            .run()
            .expect_status(0)
            .trace();

        assert_same_steps(&trace, &job.finish(), &[0, 1]);
    }
}

#[test]
fn a_rank_that_a_launcher_in_a_pod_has_set_is_kept() {
    require!(Root);
    let launcher = r#"RANK=0 "$@" & RANK=1 "$@"; wait"#;
    let job = in_pod(
        light_trainer("").under(&["sh", "-c", launcher, "sh"]),
        &[("RANK", "1")],
    )
    .start();

    assert_eq!([0, 1].map(|rank| listed_rank(job.pid_of_rank(rank))), [0, 1]);
}

#[test]
fn run_and_hang_tell_the_ranks_of_such_a_pod_apart() {
    require!(Root);
    let run = [
        settings::tracer().to_str().unwrap(),
        "run",
        "-o",
        "job.pftrace",
        "--",
    ]
    .map(String::from);
    let job = in_pod(
        light_trainer("--ranks 2 --spawn --steps 4").under(&run),
        POD_VARIABLES[0],
    )
    .spawn();
    assert!(job.process().wait().success());
    assert_eq!(Trace::load(&job.directory().join("job.pftrace")).ranks(), [0, 1]);

    let job = in_pod(light_trainer("--ranks 2 --spawn --hang-rank 1"), POD_VARIABLES[2]).spawn();
    job.wait_until_steps(6);
    let hang = || {
        Tracer::new(&format!("hang --json --pid {}", job.pid()))
            .run()
            .expect_status(0)
            .json()
    };
    let answer = harness::wait_until("the job is hung", || {
        Some(hang()).filter(|result| result["verdict"] == "hung")
    });
    assert_eq!(answer["reason"], "held_up");
    assert_eq!(answer["culprits"], json!([1]));
}

#[test]
fn tensors_numbers_ranks_that_no_variable_names_by_their_process_groups() {
    require!(Root, Torch, Cluster);
    let host = Host::boot("node");
    let job = Job::torchrun(2, "--all-reduce --forget-rank --step-ms 20")
        .inside(&host)
        .start();
    job.wait_for_steps(4);
    let outcome = Tracer::new(&format!("tensors --iterations 2 --pid {}", job.process().child())).run();

    let entries = fs::read_dir(outcome.directory().join("monitor_output")).unwrap();
    let folders: String = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    assert!(folders.contains("-rank0-"), "{folders}: {}", outcome.stderr);
    assert!(folders.contains("-rank1-"), "{folders}: {}", outcome.stderr);
}

#[test]
fn a_rank_table_gives_its_rank_however_it_was_saved_or_the_reason_why_not() {
    require!(Root);
    let directory = scratch_directory();
    let path = directory.path().join("table.json");
    let job = light_trainer("")
        .env("RANK_TABLE_FILE", &path)
        .env("ASCEND_DEVICE_ID", "1")
        .start();
    list(job.pid())
        .run()
        .expect_status(3)
        .expect_message("table.json gives no rank: there is no such file");
    let outcome = Tracer::attach(&job, "").run().expect_status(3);
    assert!(outcome.trace().notice_kinds().contains(&"rank_table_unusable"));

    let table = r#"{"server_list": [{"device": [{"device_id": "1", "rank_id": "5"}]}]}"#;
    let with_bom = format!("\u{feff}{table}");
    let utf16 =
        [u16::to_le_bytes, u16::to_be_bytes].map(|bytes| with_bom.encode_utf16().flat_map(bytes).collect());
    for bytes in [with_bom.clone().into_bytes()].into_iter().chain(utf16) {
        fs::write(&path, bytes).unwrap();
        assert_eq!(listed_rank(job.pid()), 5);
    }
    let faulty = [
        (table.replace("}]}]", "},]}]"), "trailing comma at line 1"),
        (format!("// rack 7\n{table}"), "no comments"),
        ("\n".into(), "it is empty"),
        ("{}".into(), "no server_list"),
        (table.replace("\"1\"", "\"2\""), "no device_id 1"),
        (table.replace('5', "five"), "no whole number"),
    ];
    for (text, message) in faulty {
        fs::write(&path, text).unwrap();
        list(job.pid()).run().expect_status(3).expect_message(message);
    }
    job.finish();
}

#[test]
fn cann_is_found_with_its_mspti_whichever_package_it_came_in() {
    require!(Root);
    let files = [
        "ascend_nnae_install.info".into(),
        format!("{ARCH}-linux/ascend_nnrt_install.info"),
        "notes".into(),
    ];
    for (file, version) in files.iter().zip(["9.1.0", "9.1.0", "unknown"]) {
        let stand_in = StandIn::private();
        let root = stand_in.cann();
        fs::rename(
            root.join(format!("{ARCH}-linux/ascend_toolkit_install.info")),
            root.join(file),
        )
        .unwrap();
        fs::remove_dir_all(root.join("share")).unwrap();
        fs::remove_file(root.join("lib64/libmspti.so")).unwrap();
        let capture = capture(light_trainer("").on(&stand_in), "--json", 0);

        capture.compare().assert_everything();
        assert_eq!(capture.outcome.json()["ranks"][0]["versions"]["CANN"], version);
    }
}
