//! Writes npu-trace's export as Chrome JSON.
//!
//! Each rank is a process. Viewers drop slices that overlap on one thread without nesting, so each lane of a track is a
//! thread of its own.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Map;

use super::writer::{EventWriter, FlowPoint, TimeFormat, ViewerThread, json_args};
use crate::formats::output::Output;
use crate::formats::perfetto::lanes::Lanes;
use crate::formats::perfetto::layout::{self, annotation};
use crate::model::{CaptureOutcome, Notice, Rank, SECOND, Slice, StepData, Time, Track};

/// The key of the [`ExportHeader`] in the file's outermost object.
pub const HEADER_KEY: &str = "npuTrace";
/// The name and the category of every arrow.
const ARROW: &str = "arrow";
/// Times count from this long before the first step that is written, which is early enough for every other rank.
const BASE_TIME_MARGIN: Time = 3600 * SECOND;

/// What the events cannot say about a trace.
#[derive(Deserialize, Serialize)]
pub struct ExportHeader {
    /// The first is the process with pid 1.
    pub ranks: Vec<Rank>,
    pub notices: Vec<Notice>,
}

/// A Chrome JSON file that is being written.
pub struct ChromeExport {
    output: Output,
    events: EventWriter<BufWriter<File>>,
    ranks: Vec<Rank>,
    /// The lanes of each track of each pid. A lane's id is its thread.
    tracks: HashMap<(u64, Track), Lanes>,
    /// Threads and arrows are numbered together.
    last_id: u64,
}

impl ChromeExport {
    pub fn create(path: &Path) -> Result<Self> {
        let (output, file) = Output::create(path)?;
        let mut file = BufWriter::new(file);
        file.write_all(b"{\"traceEvents\":")?;
        Ok(Self {
            output,
            // The first step sets the format, before any time is written.
            events: EventWriter::open(file, TimeFormat::Quoted)?,
            ranks: Vec::new(),
            tracks: HashMap::default(),
            last_id: 0,
        })
    }

    /// Returns the index by which the rank's steps are written.
    pub fn add_rank(&mut self, rank: Rank) -> Result<usize> {
        let index = self.ranks.len();
        self.describe_process(pid_of(index), &rank)
            .map_err(|error| self.output.write_failure(&error))?;
        self.ranks.push(rank);
        Ok(index)
    }

    pub fn write(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        self.write_step(pid_of(rank_index), step)
            .map_err(|error| self.output.write_failure(&error).into())
    }

    /// Returns the file's path.
    pub fn finish(self, outcome: &CaptureOutcome) -> Result<PathBuf> {
        let header = ExportHeader {
            ranks: self.ranks,
            notices: outcome.notices.clone(),
        };
        if let Err(error) = write_end(self.events, &header) {
            let failure = self.output.write_failure(&error);
            self.output.discard();
            bail!(failure);
        }
        self.output.finish()
    }

    pub fn discard(self) {
        self.output.discard();
    }

    fn describe_process(&mut self, pid: u64, rank: &Rank) -> io::Result<()> {
        let process = ViewerThread::of_process(pid);
        self.events.label("process_name", process, "name", rank.title())?;
        self.events
            .label("process_sort_index", process, "sort_index", rank.rank)?;
        self.events
            .label("thread_name", process, "name", layout::STEP_TRACK)
    }

    fn write_step(&mut self, pid: u64, step: &StepData) -> io::Result<()> {
        if let TimeFormat::Quoted = self.events.time_format {
            let whole_second = step.start / SECOND * SECOND;
            self.events.time_format = TimeFormat::Since((whole_second - BASE_TIME_MARGIN).max(0));
        }
        self.write_step_slice(pid, step)?;
        for value in &step.counter_values {
            self.events.counter_value(pid, value)?;
        }

        let slices = &step.slices;
        let mut order: Vec<usize> = (0..slices.len()).collect();
        order.sort_by_key(|index| (slices[*index].start, Reverse(slices[*index].end)));
        let mut threads = vec![ViewerThread::of_process(pid); slices.len()];
        for index in order {
            threads[index] = self.choose_thread(pid, &slices[index])?;
            self.write_slice(threads[index], &slices[index], step.step)?;
        }

        let start_of = |index: usize| FlowPoint {
            thread: threads[index],
            time: slices[index].start,
        };
        for (index, slice) in slices.iter().enumerate() {
            if let Some(cause) = slice.cause {
                self.last_id += 1;
                self.events.flow(
                    ARROW,
                    ARROW,
                    self.last_id,
                    start_of(cause as usize),
                    start_of(index),
                )?;
            }
        }
        Ok(())
    }

    /// Writes the slice that stands for the step itself.
    fn write_step_slice(&mut self, pid: u64, step: &StepData) -> io::Result<()> {
        let mut args = Map::new();
        if let Some(number) = step.step {
            args.insert(annotation::STEP.to_string(), number.into());
        }
        if step.partial {
            args.insert(annotation::PARTIAL.to_string(), true.into());
        }
        if let Some(device) = step.device {
            args.insert(annotation::MISSING.to_string(), device.missing.into());
        }
        if step.is_inferred {
            args.insert(annotation::INFERRED.to_string(), layout::INFERRED_STEP.into());
        }
        let name = layout::step_name(step.step);
        let thread = ViewerThread::of_process(pid);
        self.events
            .slice(&name, layout::STEP_CATEGORY, thread, (step.start, step.end), args)
    }

    /// Places a slice in a lane of its track, and names the lane's thread if it is new.
    fn choose_thread(&mut self, pid: u64, slice: &Slice) -> io::Result<ViewerThread> {
        let lanes = self.tracks.entry((pid, slice.track.clone())).or_default();
        let lane = lanes.place(slice.start, slice.end).lane;
        if let Some(&tid) = lanes.ids.get(lane) {
            return Ok(ViewerThread { pid, tid });
        }
        self.last_id += 1;
        lanes.ids.push(self.last_id);
        let thread = ViewerThread {
            pid,
            tid: self.last_id,
        };
        self.events
            .label("thread_name", thread, "name", layout::track_name(&slice.track))?;
        Ok(thread)
    }

    fn write_slice(
        &mut self,
        thread: ViewerThread,
        slice: &Slice,
        step_number: Option<u64>,
    ) -> io::Result<()> {
        let mut args = json_args(&slice.args);
        if let Some(number) = step_number {
            args.insert(annotation::STEP.to_string(), number.into());
        }
        if let Some(inferred) = layout::inferred_text(slice.inferred) {
            args.insert(annotation::INFERRED.to_string(), inferred.into());
        }
        self.events.slice(
            &slice.name,
            &slice.category.name(),
            thread,
            (slice.start, slice.end),
            args,
        )
    }
}

fn pid_of(rank_index: usize) -> u64 {
    rank_index as u64 + 1
}

fn write_end(events: EventWriter<BufWriter<File>>, header: &ExportHeader) -> io::Result<()> {
    let base_time = match events.time_format {
        TimeFormat::Since(base_time) => base_time,
        TimeFormat::Quoted => 0,
    };
    let header = serde_json::to_string(header)?;
    let mut out = events.close()?;
    writeln!(
        out,
        ",\n\"displayTimeUnit\":\"ns\",\"baseTimeNanoseconds\":{base_time},\"{HEADER_KEY}\":{header}}}"
    )?;
    out.flush()
}
