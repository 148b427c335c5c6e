//! `report` and `convert` on `monitor_output` folders, ours and the real msprobe's.

use std::process::Command;

use harness::{Process, settings};

use super::*;
use crate::support::read_with;

fn on(folder: &Path, arguments: &str) -> Outcome {
    Tracer::new(arguments).arg(folder).run()
}

/// Runs a script with the real msprobe, in `directory`.
fn with_msprobe(directory: &Path, arguments: &[&str]) {
    let mut command = Command::new(settings::tool("msprobe/bin/python"));
    Process::output_of(
        command
            .args(arguments)
            .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
            .current_dir(directory),
    );
}

#[test]
#[ignore = "slow tier"]
fn msprobes_own_folder_gives_the_nan_its_tensorboard_files_and_its_order_of_anomalies() {
    require!(Torch, Msprobe);
    let scratch = harness::scratch_directory();
    let config = json!({
        "targets": {}, "ops": ["norm", "max"], "wg_distribution": true, "xy_distribution": true, "all_xy": true,
        "step_count_per_record": 4, "alert": { "rules": [{ "rule_name": "AnomalyNan" }], "dump": true },
    });
    fs::write(scratch.path().join("c.json"), config.to_string()).unwrap();
    let arguments = format!(
        "--accumulate 2 --step-ms 0 --steps 7 --nan-at 5 --msprobe {}/c.json",
        scratch.path().display()
    );
    let job = Job::script("msprobe/bin/python", "tensor_job.py", &arguments)
        .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        .spawn();
    assert!(job.process().wait().success());
    let folder = job.directory().join("monitor_output");

    // msprobe has also recorded a NaN in every step for the gradient of the batch, which has none.
    let report = on(&folder, "report --json --fail-on-finding --html page.html").expect_status(4);
    assert_eq!(
        report.json()["first"]["NaN"],
        "first NaN: rank 0, step 5, layers.1.mlp, forward (its output)"
    );
    assert_eq!(report.json()["recorded"][0]["step"], 5);
    let page = fs::read_to_string(report.directory().join("page.html")).unwrap();
    assert!(page.contains(">layers.2<") && page.contains(r#"class="broken" title="5: NaN""#));
    assert_eq!(
        on(&folder, "report --json --steps 0-4").expect_status(0).json()["anomaly_count"],
        0
    );

    let script = "import sys; sys.modules['torch_npu'] = None
from msprobe.pytorch.monitor.csv2tb import csv2tensorboard_by_step
csv2tensorboard_by_step('monitor_output', data_type_list=['actv', 'grad_reduced'], output_dirpath='board')";
    with_msprobe(job.directory(), &["-c", script]);
    let board = scratch.path().join("board");
    for _ in 0..2 {
        on(
            &folder,
            &format!(
                "convert --to tensorboard --kinds actv,grad_reduced -o {}",
                board.display()
            ),
        )
        .expect_status(0);
    }
    let ours = read_with("tensorboard", &board, &[]);
    assert_eq!(
        ours["rank0/actv"]["vp0:stem.output:micro1/norm"]
            .as_array()
            .unwrap()
            .len(),
        7
    );
    assert_eq!(
        ours,
        read_with("tensorboard", &job.directory().join("board"), &[])
    );

    let options = "-d monitor_output/anomaly_detected -k 6 -s [5,6]";
    let module = ["-m", "msprobe.core.monitor.anomaly_processor"];
    with_msprobe(
        job.directory(),
        &[&module[..], &Vec::from_iter(options.split(' '))].concat(),
    );
    let analysis = || -> Value {
        serde_json::from_slice(&fs::read(folder.join("anomaly_detected/anomaly_analyse.json")).unwrap())
            .unwrap()
    };
    let theirs = analysis();
    let options = options.replace("monitor_output", folder.to_str().unwrap());
    Tracer::new(&format!("anomaly_processor {options}"))
        .run()
        .expect_status(0)
        .expect_message("Anomalies: ");
    assert_eq!(theirs.as_object().unwrap().len(), 6);
    assert_eq!(analysis(), theirs);
}

#[test]
fn our_own_folder_gives_afterwards_what_the_rules_find_live() {
    require!(Root, Torch);
    let job = Job::tensors(2, "--like ddp").start();
    let running = tensors(&job, "--grads --activations --alert turbulence=20 --until-alert").start();
    running.wait_for("sampled step");
    fs::write(job.directory().join("spike"), "").unwrap();
    let live = running.wait().expect_status(0);
    drop(job);
    let folder = live.directory().join("monitor_output");

    let later = on(&folder, "report --json --alert turbulence=20")
        .expect_status(0)
        .json();
    assert!(
        later["first"]["turbulence"]
            .as_str()
            .unwrap()
            .contains("rank 1, "),
        "{later}"
    );
    for key in ["first", "anomaly_count", "rows", "steps"] {
        assert_eq!(later[key], live.json()[key], "{key}");
    }

    let database = live.directory().join("tensors.db");
    for _ in 0..2 {
        on(&folder, &format!("convert --ranks 1 -o {}", database.display())).expect_status(0);
    }
    let count = &read_with(
        "sqlite",
        &database,
        &["SELECT count(*) FROM TENSORS WHERE kind != 'training'"],
    )[0][0];
    assert_eq!(*count, table_of(&live, 1).len());
    on(&folder, "convert --to text -o out")
        .expect_status(2)
        .expect_message("--to tensorboard");
    on(&folder, "report --kinds update")
        .expect_status(1)
        .expect_message("grad_reduced");
    on(&folder, "report --ranks 7")
        .expect_status(1)
        .expect_message("ranks 0-1");
}

#[test]
fn a_table_that_a_spreadsheet_saved_reads_the_same_and_a_damaged_one_is_named() {
    let clean = "vpp_stage,name,step,norm,shape,dtype\n0,a.weight,3,1.5,\"[2, 2]\",torch.float32\n0,a.weight,4,inf,[4],torch.float32\n";
    let resaved = "Gradients\r\n\r\nVPP Stage;Name;Step;Norm;Shape;Dtype\r\n0;a.weight;4;Inf;[4];torch.float32\r\n;;;;;\r\n0;a.weight;3;1,5;[2, 2];torch.float32\r\n";
    let report = |content: &str| {
        let scratch = harness::scratch_directory();
        let folder = scratch.path().join("Dec03_21-34-40-rank0-0a");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("grad_reduced_0-9.csv"), content).unwrap();
        on(scratch.path(), "report --json --alert nan=1")
    };

    let expected = report(clean).expect_status(0).json();
    assert_eq!(expected["anomaly_count"], 2);
    assert_eq!(report(resaved).expect_status(0).json(), expected);
    let damaged = report(&clean.replace("inf", "#NAME?"))
        .expect_status(3)
        .expect_message("line 3 has \"#NAME?\" as its norm");
    assert_eq!(damaged.json()["anomaly_count"], 1);
}
