//! `report` and `convert` on one rank's `trace_view.json` of 10 GB, which is a real step repeated.

use std::env;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::context::Bench;
use super::results::{MEGABYTES, MEGABYTES_PER_SECOND, Target};
use super::tracer::Tracer;
use crate::paths;

const REAL_TIMELINE: &str = "alexnet-text-level1/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json";
const FILE: &str = "trace_view.json";
const BYTES: u64 = 10_000_000_000;
/// The time from one copy of the step to the next.
const PERIOD_MICROSECONDS: u64 = 160_000;
/// The ids of the step are below this, apart from those that are times.
const IDS_PER_COPY: u64 = 100_000;
/// These stand in a template where a number goes that differs from copy to copy.
const MARK: char = '\u{1}';
/// These stand next to quotes that are to be removed, because the value is a number.
const UNQUOTE: &str = "\u{2}";

/// The text of some events, cut at the numbers that differ from copy to copy.
#[derive(Default)]
struct Template {
    pieces: Vec<Piece>,
    end: String,
}

/// Text, and the number that follows it.
struct Piece {
    text: String,
    /// Some ids have more than 64 bits.
    first_number: u128,
    increment: u128,
}

pub fn report_and_convert(bench: &mut Bench) -> Result<()> {
    let real_data = env::var_os("NPU_TRACE_REAL_DATA").context("NPU_TRACE_REAL_DATA is not set")?;
    let original = paths::repository().join(real_data).join(REAL_TIMELINE);
    let copies = if bench.quick { BYTES / 10 } else { BYTES } / fs::metadata(&original)?.len();
    write_copies(&original, copies)?;
    let megabytes = fs::metadata(FILE)?.len() as f64 / 1e6;

    let report = Tracer::on_files("report", FILE, bench.cores.all)?;
    let report_usage = report.finish_with_usage()?;
    let convert = Tracer::convert(FILE, bench.cores.all)?;
    let convert_usage = convert.finish_with_usage()?;
    for tracer in [&report, &convert] {
        let step_count = tracer.summary()?.step_count()?;
        ensure!(
            step_count as u64 == copies,
            "{step_count} of {copies} steps were read"
        );
    }
    fs::remove_file(&convert.file)?;
    fs::remove_file(FILE)?;

    let results = &mut bench.results;
    results.section(&format!(
        "One rank's timeline of {megabytes:.0} MB, with {copies} steps"
    ));
    for (command, usage) in [("report", report_usage), ("convert", convert_usage)] {
        results.add(
            command,
            [megabytes / usage.seconds],
            MEGABYTES_PER_SECOND,
            Target::AtLeast(200.0),
        );
        results.add(
            "  its peak memory",
            [usage.peak_megabytes],
            MEGABYTES,
            Target::AtMost(1000.0),
        );
    }
    Ok(())
}

/// Writes one process after another as the profiler does, so that each step is spread over the whole file.
fn write_copies(original: &Path, copies: u64) -> Result<()> {
    let mut events: Vec<Value> = serde_json::from_str(&fs::read_to_string(original)?)?;
    let labels: Vec<Value> = events.extract_if(.., |event| event["ph"] == "M").collect();
    events.sort_by_key(|event| event["pid"].as_u64());
    let mut file = BufWriter::with_capacity(1 << 20, File::create(FILE)?);
    file.write_all(b"[")?;
    for events_of_process in events.chunk_by(|first, second| first["pid"] == second["pid"]) {
        let template = Template::of(events_of_process);
        for copy in 0..copies {
            template.write(copy, &mut file)?;
        }
    }
    file.write_all(&serde_json::to_vec(&labels)?[1..])?;
    Ok(file.flush()?)
}

/// Marks the number that stands in a text after `prefix`.
fn mark_number(value: &mut Value, prefix: &str, increment: u64) {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let Some(rest) = text.strip_prefix(prefix) else {
        return;
    };
    let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    if !digits.is_empty() {
        let edge = if value.is_string() { "" } else { UNQUOTE };
        *value = format!("{edge}{prefix}{MARK}{digits} {increment}{MARK}{after}{edge}").into();
    }
}

fn mark_numbers(event: &mut Value) {
    for (pointer, increment) in [
        ("/ts", PERIOD_MICROSECONDS),
        ("/id", IDS_PER_COPY),
        ("/args/connection_id", IDS_PER_COPY),
        ("/args/correlation_id", IDS_PER_COPY),
    ] {
        // The id of an arrow to a kernel is the kernel's start in nanoseconds.
        let is_time = pointer == "/id" && event["cat"] == "async_npu";
        if let Some(value) = event.pointer_mut(pointer) {
            mark_number(
                value,
                "",
                if is_time {
                    1000 * PERIOD_MICROSECONDS
                } else {
                    increment
                },
            );
        }
    }
    mark_number(&mut event["name"], "ProfilerStep#", 1);
}

impl Template {
    fn of(events: &[Value]) -> Self {
        let mut template = Self::default();
        let mut text = String::new();
        for event in events {
            let mut event = event.clone();
            mark_numbers(&mut event);
            // The profiler puts a space after each comma and colon.
            let json = format!("{event}, ").replace("\":", "\": ").replace(",\"", ", \"");
            let json = json.replace("\"\\u0002", "").replace("\\u0002\"", "");
            for (index, part) in json.split("\\u0001").enumerate() {
                let numbers = part.split_once(' ').filter(|_| index % 2 == 1);
                match numbers.and_then(|(first, increment)| first.parse().ok().zip(increment.parse().ok())) {
                    Some((first_number, increment)) => template.pieces.push(Piece {
                        text: std::mem::take(&mut text),
                        first_number,
                        increment,
                    }),
                    None => text += part,
                }
            }
        }
        template.end = text;
        template
    }

    fn write(&self, copy: u64, out: &mut impl Write) -> Result<()> {
        for piece in &self.pieces {
            write!(
                out,
                "{}{}",
                piece.text,
                piece.first_number + u128::from(copy) * piece.increment
            )?;
        }
        Ok(out.write_all(self.end.as_bytes())?)
    }
}
