//! The lines of a JSONL file: msMonitor's, with the rank added to each, and one of our own for each rank and interval.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracer_analysis::formats::ascend::names::vendor_data_type;
use tracer_analysis::model::metrics::{
    ActivityRecord, ActivityTrack, Interval, RankLabel, RankMetrics, TensorRow,
};
use tracer_analysis::model::{ActivityKind, Time};

const RANK_KIND: &str = "rank_device_map";
const INTERVAL_KIND: &str = "Interval";
const TENSOR_KIND: &str = "Tensor";
/// How a line that we wrote can begin, if it is the first of its file.
const LINE_STARTS: [&[u8]; 2] = [b"{\"kind\":", b"{\"device\":"];

/// The line of one activity record.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RecordLine<'a> {
    kind: ActivityKind,
    name: &'a str,
    start_ns: Time,
    end_ns: Time,
    rank: u32,
    #[serde(flatten)]
    location: LocationFields,
    #[serde(flatten)]
    details: KindFields<'a>,
}

/// The fields that say where an activity ran.
#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum LocationFields {
    Host { process_id: u32, thread_id: u32 },
    Device { device_id: u32, stream_id: u32 },
}

/// The fields that depend on the kind of an activity.
#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum KindFields<'a> {
    Kernel {
        r#type: &'a str,
        correlation_id: Option<i64>,
    },
    Communication {
        data_type: String,
        count: i64,
        comm_name: &'a str,
        alg_type: &'a str,
        correlation_id: Option<i64>,
    },
    Api {
        correlation_id: Option<i64>,
    },
    Marker {
        domain: &'a str,
        id: Option<i64>,
        source_kind: &'a str,
    },
}

/// The line of one tensor in one step. JSON has no NaN and no infinity, so those are written as text.
#[derive(Serialize)]
pub(super) struct TensorLine<'a> {
    kind: &'static str,
    rank: u32,
    step: u64,
    tensor_kind: &'a str,
    vpp_stage: u32,
    name: &'a str,
    micro_step: Option<u32>,
    shape: &'a [u64],
    dtype: &'a str,
    statistics: Value,
}

pub(super) fn tensor_line<'a>(label: &RankLabel, step: u64, row: &'a TensorRow) -> TensorLine<'a> {
    let values = row.values.iter().map(|value| {
        if value.is_finite() {
            json!(value)
        } else {
            json!(value.to_string())
        }
    });
    TensorLine {
        kind: TENSOR_KIND,
        rank: label.rank,
        step,
        tensor_kind: &row.kind,
        vpp_stage: row.stage,
        name: &row.name,
        micro_step: row.micro_step,
        shape: &row.shape,
        dtype: &row.data_type,
        statistics: row.columns.iter().map(ToString::to_string).zip(values).collect(),
    }
}

pub(super) fn record_line<'a>(label: &RankLabel, record: &'a ActivityRecord) -> RecordLine<'a> {
    let location = match record.place {
        ActivityTrack::Thread(thread_id) => LocationFields::Host {
            process_id: label.pid,
            thread_id,
        },
        ActivityTrack::Stream { device, id } => LocationFields::Device {
            device_id: device,
            stream_id: id,
        },
    };
    RecordLine {
        kind: record.kind,
        name: &record.name,
        start_ns: record.start,
        end_ns: record.end,
        rank: label.rank,
        location,
        details: kind_fields(record),
    }
}

fn kind_fields(record: &ActivityRecord) -> KindFields<'_> {
    match (&record.transfer, record.kind) {
        (Some(transfer), _) => KindFields::Communication {
            data_type: vendor_data_type(&transfer.data_type),
            count: transfer.count,
            comm_name: &record.class,
            alg_type: &transfer.algorithm,
            correlation_id: record.id,
        },
        (None, ActivityKind::Kernel) => KindFields::Kernel {
            r#type: &record.class,
            correlation_id: record.id,
        },
        (None, ActivityKind::Marker) => KindFields::Marker {
            domain: &record.class,
            id: record.id,
            source_kind: match record.place {
                ActivityTrack::Thread(_) => "Host",
                ActivityTrack::Stream { .. } => "Device",
            },
        },
        (None, _) => KindFields::Api {
            correlation_id: record.id,
        },
    }
}

/// The line that says which device a rank uses.
pub(super) fn rank_line(label: &RankLabel) -> Value {
    json!({ "kind": RANK_KIND, "rank": label.rank, "device": label.device.as_slice() })
}

pub(super) fn interval_line(interval: &Interval, metrics: &RankMetrics) -> Value {
    let mut line = json!(metrics);
    line["kind"] = json!(INTERVAL_KIND);
    line["startNs"] = json!(interval.start_ns);
    line["endNs"] = json!(interval.end_ns);
    line
}

/// Whether the first line of a file is one of ours. A line that is all of its file may be unfinished.
pub(super) fn is_own_line(line: &[u8], is_whole_file: bool) -> bool {
    match serde_json::from_slice::<Value>(line) {
        Ok(line) => (is_own_kind(&line["kind"]) || line["kind"] == TENSOR_KIND) && line["rank"].is_u64(),
        Err(error) => {
            error.is_eof() && is_whole_file && LINE_STARTS.iter().any(|start| line.starts_with(start))
        }
    }
}

fn is_own_kind(kind: &Value) -> bool {
    kind == RANK_KIND || kind == INTERVAL_KIND || ActivityKind::deserialize(kind).is_ok()
}
