//! Checks the job's shape from the files of other profilers to the text, the JSON and the page.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use tracer_analysis::analysis::Report;
use tracer_analysis::merge::{Inputs, Selection};
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::render::report::{self, AnalysedCapture};

/// One step of 2 ms, with a product of 2^37 FLOPs whose cycles are those of 20 cores at 1800 MHz.
const KERNEL_TABLE: &str = "\
Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Block Dim,Input Shapes,Output Shapes,aicore_time(us),aic_total_cycles
1,MatMul,MatMulV3,AI_CORE,1000,1000,20,\"4096,4096;4096,4096\",\"4096,4096\",900,32400000
1,Add,Add,AI_VECTOR_CORE,2000,1000,40,N/A,N/A,0,0
";
const MIB_IN_MB: f64 = 1.048576;

fn analyse(folder: &Path) -> AnalysedCapture {
    let inputs = Inputs::find(&[folder.into()], None).unwrap();
    let (ranks, outcome) = inputs.summarize(&Selection::default()).unwrap();
    AnalysedCapture {
        report: Bilingual::of(|| Report::of(&ranks)),
        ranks,
        outcome,
    }
}

fn report_json(folder: &Path) -> Value {
    serde_json::from_str(&report::json(&analyse(folder), 5)).unwrap()
}

/// Writes the folder of one rank, with the kernel table and these JSON files.
fn write_rank(folder: &Path, rank: u32, files: &[(&str, Value)]) {
    let root = folder.join(format!("rank{rank}_ascend_pt"));
    fs::create_dir_all(root.join("ASCEND_PROFILER_OUTPUT")).unwrap();
    fs::write(
        root.join("ASCEND_PROFILER_OUTPUT/kernel_details.csv"),
        KERNEL_TABLE,
    )
    .unwrap();
    fs::write(root.join(format!("profiler_info_{rank}.json")), "{}").unwrap();
    for (name, content) in files {
        fs::write(root.join(name), content.to_string()).unwrap();
    }
}

/// Two steps in which a member sends 2 MiB and then 4 MiB to its partner. A sample repeats one collective.
fn links(position: u32) -> (&'static str, Value) {
    let sent = |mebibytes: f64| {
        json!({
            format!("{position}-{position}"): {"Transit Size(MB)": 50},
            format!("{position}-{}", 1 - position): {"Transit Size(MB)": mebibytes * MIB_IN_MB},
        })
    };
    let step =
        |total| json!({"collective": {"allreduce-top1@77": sent(1.0), "allreduce-total@77": sent(total)}});
    let steps = json!({"step1": step(2.0), "step2": step(4.0)});
    ("ASCEND_PROFILER_OUTPUT/communication_matrix.json", steps)
}

#[test]
fn each_form_of_the_report_has_the_layout_the_mfu_and_the_measured_links() {
    let folder = TempDir::new().unwrap();
    let arguments = json!({"tensor_model_parallel_size": 4, "data_parallel_size": 2, "world_size": 8});
    let metadata = ("profiler_metadata.json", json!({"distributed_args": arguments}));
    write_rank(folder.path(), 1, &[metadata.clone(), links(0)]);
    write_rank(folder.path(), 5, &[metadata, links(1)]);

    let result = report_json(folder.path());
    let layout = json!({
        "tensor": 4, "pipeline": 1, "data": 2, "expert": null, "context": 1, "source": "metadata", "world_size": 8,
    });
    assert_eq!(result["layout"], layout);
    let cells = json!([{"from": 1, "to": 5, "bytes": 3 << 20}, {"from": 5, "to": 1, "bytes": 3 << 20}]);
    assert_eq!(result["communication_matrix"]["cells"], cells);
    assert_eq!(result["mfu"]["flops_per_step"], 2_f64.powi(37));

    let capture = analyse(folder.path());
    let text = report::text(&capture, 5, usize::MAX);
    let page = report::html(&capture, 5);
    for sentence in [
        "Layout: tensor 4 × data 2, from the",
        "MFU: 23%. The mean rank does 68.7 TFLOP/s, against a peak of 294.9 TFLOP/s (20 cores at 1800 MHz).",
        "The profiler measured these bytes.",
    ] {
        assert!(
            text.contains(sentence) && page.contains(sentence),
            "{sentence}\n{text}"
        );
    }
    assert!(
        text.contains("in KiB\nfrom    to 1    to 5\n1          -  3072.0\n"),
        "{text}"
    );
    assert!(page.contains("from 5 to 1: 3.0 MiB"));
}

#[test]
fn the_devices_own_description_is_preferred_and_nonsense_in_it_is_not() {
    for (device, cores, megahertz) in [
        (json!({"ai_core_num": 24, "aic_frequency": "1850"}), 24, 1850),
        (json!({"ai_core_num": 0, "aic_frequency": "fast"}), 20, 1800),
    ] {
        let folder = TempDir::new().unwrap();
        write_rank(
            folder.path(),
            0,
            &[("info.json.0", json!({"DeviceInfo": [device]}))],
        );
        let chip = json!({"name": null, "cores": cores, "megahertz": megahertz});
        assert_eq!(report_json(folder.path())["mfu"]["chip"], chip);
    }
}

#[test]
fn a_gpu_has_a_rate_but_no_mfu() {
    let folder = TempDir::new().unwrap();
    let event = |category: &str, name: &str, args: Value| json!({"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": 0, "dur": 1000, "args": args});
    let events = [
        event("user_annotation", "ProfilerStep#1", json!({})),
        event("cpu_op", "aten::mm", json!({"flops": 5_000_000_000_u64})),
        event("kernel", "gemm", json!({})),
    ];
    let trace = json!({"traceEvents": events}).to_string();
    fs::write(folder.path().join("rank0.pt.trace.json"), trace).unwrap();

    assert_eq!(report_json(folder.path())["mfu"]["mfu"], Value::Null);
    let text = report::text(&analyse(folder.path()), 5, usize::MAX);
    assert!(
        text.contains("at least 5.0 TFLOP/s") && text.contains("--peak-tflops"),
        "{text}"
    );
}
