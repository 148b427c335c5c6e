//! Makes small captures. Times are in microseconds.

use std::fs;
use std::ops::Range;
use std::path::Path;

use serde_json::{Value, json};

/// The length of every step.
pub const STEP: i64 = 1000;
/// The rows of the vendor's timeline, each as its process and its thread.
pub const PYTHON: [i64; 2] = [7, 7];
pub const CANN: [i64; 2] = [100, 7];
pub const STREAM: [i64; 2] = [200, 2];
pub const GROUP: [i64; 2] = [300, 0];
pub const PLANE: [i64; 2] = [300, 1];

pub fn event(name: &str, category: &str, [pid, tid]: [i64; 2], time: Range<i64>, args: Value) -> Value {
    json!({"ph": "X", "name": name, "cat": category, "pid": pid, "tid": tid,
           "ts": time.start, "dur": time.end - time.start, "args": args})
}

pub fn step_range(number: i64, start: i64) -> Value {
    event(
        &format!("ProfilerStep#{number}"),
        "cpu_op",
        PYTHON,
        start..start + STEP,
        json!({}),
    )
}

pub fn nccl_kernel(name: &str, start: i64, args: Value) -> Value {
    event(
        &format!("ncclDevKernel_{name}(args)"),
        "kernel",
        [0, 20],
        start..start + 100,
        args,
    )
}

/// A trace of one of two ranks on a GPU. Each step has a kernel and an all-reduce, whose numbers count from 0.
pub fn kineto_trace(rank: u32, steps: Range<i64>, first_start: i64) -> Value {
    let mut events = Vec::new();
    for (number, index) in steps.zip(0..) {
        let start = first_start + index * STEP;
        let link = json!({"correlation": index});
        events.extend([
            step_range(number, start),
            event(
                "cudaLaunchKernel",
                "cuda_runtime",
                PYTHON,
                start + 5..start + 9,
                link.clone(),
            ),
            event("gemm", "kernel", [0, 7], start + 10..start + 800, link),
            nccl_kernel(
                "AllReduce",
                start + 810,
                json!({"Process Group Name": "0", "Seq": index}),
            ),
        ]);
    }
    json!({"distributedInfo": {"rank": rank, "world_size": 2}, "host_name": "node0", "traceEvents": events})
}

/// The vendor's timeline, with these events after the names of its rows.
pub fn vendor_timeline(events: Vec<Value>) -> Value {
    let label = |kind: &str, [pid, tid]: [i64; 2], name: &str| json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}});
    let labels = [
        label("process_name", CANN, "CANN"),
        label("process_name", STREAM, "Ascend Hardware"),
        label("process_name", GROUP, "Communication"),
        label("thread_name", GROUP, "Group pipe Communication"),
        label("thread_name", PLANE, "Plane 0"),
    ];
    labels.into_iter().chain(events).collect()
}

/// Writes a rank's folder of the vendor's profiler, which has only a timeline.
pub fn write_vendor_folder(folder: &Path, rank: u32, events: Vec<Value>) {
    let output = folder.join("ASCEND_PROFILER_OUTPUT");
    fs::create_dir_all(&output).unwrap();
    write(&output.join("trace_view.json"), &vendor_timeline(events));
    write(&folder.join(format!("profiler_info_{rank}.json")), &json!({}));
}

pub fn write(path: &Path, json: &Value) {
    fs::write(path, json.to_string()).unwrap();
}
