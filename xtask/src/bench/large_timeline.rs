//! `report` and `convert` on one rank's `trace_view.json` of 10 GB, which is a real step repeated. Also `convert` on
//! that rank's folder, whose large tables are repeated too.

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

const REAL_OUTPUT: &str = "alexnet-text-level1/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT";
const FOLDER: &str = "ASCEND_PROFILER_OUTPUT";
const FILE: &str = "trace_view.json";
/// The tables that npu-trace reads, and that grow with the steps.
const TABLES: [&str; 2] = ["kernel_details.csv", "memory_record.csv"];
const BYTES: u64 = 10_000_000_000;
/// The time from one copy of the step to the next.
const PERIOD_MICROSECONDS: u64 = 160_000;
/// The ids of the step are below this, apart from those that are times.
const IDS_PER_COPY: u64 = 100_000;
/// These stand in a template where a number goes that differs from copy to copy.
const MARK: char = '\u{1}';
/// These stand next to quotes that are to be removed, because the value is a number.
const UNQUOTE: &str = "\u{2}";

/// The text of some events or rows, cut at the numbers that differ from copy to copy.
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
    let real_output = paths::repository().join(real_data).join(REAL_OUTPUT);
    let original = real_output.join(FILE);
    let copies = if bench.quick { BYTES / 10 } else { BYTES } / fs::metadata(&original)?.len();
    write_copies(&original, copies)?;
    let megabytes = fs::metadata(FILE)?.len() as f64 / 1e6;

    let report = Tracer::on_files("report", FILE, bench.cores.all)?;
    let report_usage = report.finish_with_usage()?;
    let convert = Tracer::convert(FILE, bench.cores.all)?;
    let convert_usage = convert.finish_with_usage()?;
    fs::remove_file(&convert.file)?;

    fs::create_dir(FOLDER)?;
    fs::rename(FILE, Path::new(FOLDER).join(FILE))?;
    for table in TABLES {
        write_table_copies(&real_output.join(table), &Path::new(FOLDER).join(table), copies)?;
    }
    let of_folder = Tracer::convert(FOLDER, bench.cores.all)?;
    let folder_usage = of_folder.finish_with_usage()?;
    for tracer in [&report, &convert, &of_folder] {
        let step_count = tracer.summary()?.step_count()?;
        ensure!(
            step_count as u64 == copies,
            "{step_count} of {copies} steps were read"
        );
    }
    fs::remove_file(&of_folder.file)?;
    fs::remove_dir_all(FOLDER)?;

    let results = &mut bench.results;
    results.section(&format!(
        "One rank's timeline of {megabytes:.0} MB, with {copies} steps"
    ));
    let fast = Target::AtLeast(200.0);
    for (command, usage, target) in [
        ("report", report_usage, fast),
        ("convert", convert_usage, fast),
        (
            "convert of its folder, with the tables",
            folder_usage,
            Target::None,
        ),
    ] {
        results.add(command, [megabytes / usage.seconds], MEGABYTES_PER_SECOND, target);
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

/// Repeats a table's rows, with later times and step numbers. In the real tables, no cell before the time has a comma.
fn write_table_copies(original: &Path, path: &Path, copies: u64) -> Result<()> {
    let text = fs::read_to_string(original)?;
    let (header, rows) = text.split_once('\n').context("the table has no rows")?;
    let increment_of = |column| match column {
        "Step Id" => 1,
        "Start Time(us)" | "Timestamp(us)" => PERIOD_MICROSECONDS,
        _ => 0,
    };
    let increments: Vec<u64> = header.split(',').map(increment_of).collect();
    let mut marked = String::new();
    for row in rows.lines() {
        let mark = |(index, cell): (usize, &str)| match increments.get(index) {
            None | Some(0) => cell.to_owned(),
            Some(increment) => with_marked_number(cell, *increment).unwrap_or_else(|| cell.to_owned()),
        };
        marked += &row.split(',').enumerate().map(mark).collect::<Vec<_>>().join(",");
        marked.push('\n');
    }

    let template = Template::of_marked(&marked);
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "{header}")?;
    for copy in 0..copies {
        template.write(copy, &mut file)?;
    }
    Ok(file.flush()?)
}

/// Marks the digits with which a text begins, if it has any.
fn with_marked_number(text: &str, increment: u64) -> Option<String> {
    let (digits, after) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    (!digits.is_empty()).then(|| format!("{MARK}{digits} {increment}{MARK}{after}"))
}

/// Marks the number that stands in a text after `prefix`.
fn mark_number(value: &mut Value, prefix: &str, increment: u64) {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let rest = text.strip_prefix(prefix);
    if let Some(marked) = rest.and_then(|rest| with_marked_number(rest, increment)) {
        let edge = if value.is_string() { "" } else { UNQUOTE };
        *value = format!("{edge}{prefix}{marked}{edge}").into();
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
        let mut marked = String::new();
        for event in events {
            let mut event = event.clone();
            mark_numbers(&mut event);
            // The profiler puts a space after each comma and colon.
            let json = format!("{event}, ").replace("\":", "\": ").replace(",\"", ", \"");
            let json = json.replace("\"\\u0002", "").replace("\\u0002\"", "");
            marked += &json.replace("\\u0001", &MARK.to_string());
        }
        Self::of_marked(&marked)
    }

    fn of_marked(marked: &str) -> Self {
        let mut template = Self::default();
        for (index, part) in marked.split(MARK).enumerate() {
            let numbers = part.split_once(' ').filter(|_| index % 2 == 1);
            match numbers.and_then(|(first, increment)| first.parse().ok().zip(increment.parse().ok())) {
                Some((first_number, increment)) => template.pieces.push(Piece {
                    text: std::mem::take(&mut template.end),
                    first_number,
                    increment,
                }),
                None => template.end += part,
            }
        }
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
