//! `trace_view.json`, with the processes, categories and arrows that the vendor's tools look for.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use foldhash::HashMap;
use serde_json::Map;

use super::{Row, api_level, overlap};
use crate::formats::ascend::names;
use crate::formats::chrome::writer::{self, Events, Times, json_args};
use crate::formats::perfetto::layout::{self, annotation};
use crate::model::{Category, Rank, Slice, StepData, Track, key};

/// The processes after the framework's own, which has the job's pid.
const PROCESSES: [&str; 5] = [
    "CANN",
    "Ascend Hardware",
    "Communication",
    "Overlap Analysis",
    "Other",
];
const FIRST_PID: u64 = 1 << 30;
const CANN: u64 = FIRST_PID;
const HARDWARE: u64 = FIRST_PID + 1;
const COMMUNICATION: u64 = FIRST_PID + 2;
const OVERLAP: u64 = FIRST_PID + 3;
const OTHER: u64 = FIRST_PID + 4;

pub struct Timeline {
    events: Events<BufWriter<File>>,
    pid: u64,
    threads: HashMap<(u64, Track), u64>,
    /// Slices so far. A slice's number is its id as a cause.
    count: u64,
}

impl Timeline {
    pub fn create(folder: &Path, rank: &Rank) -> io::Result<Self> {
        let mut events = Events::open(
            BufWriter::new(File::create(folder.join("trace_view.json"))?),
            Times::Quoted,
        )?;
        let (pid, device) = (
            rank.pid.into(),
            rank.device.map_or("NPU".into(), |device| format!("NPU {device}")),
        );
        for ((pid, name), place) in [(pid, "Python")]
            .into_iter()
            .chain((FIRST_PID..).zip(PROCESSES))
            .zip(0..)
        {
            events.label("process_name", (pid, 0), "name", name)?;
            events.label(
                "process_labels",
                (pid, 0),
                "labels",
                if (HARDWARE..OTHER).contains(&pid) {
                    &device
                } else {
                    "CPU"
                },
            )?;
            events.label("process_sort_index", (pid, 0), "sort_index", place)?;
        }
        overlap::NAMES
            .into_iter()
            .zip(0..)
            .try_for_each(|(name, tid)| events.label("thread_name", (OVERLAP, tid), "name", name))?;
        Ok(Self {
            events,
            pid,
            threads: HashMap::default(),
            count: 0,
        })
    }

    fn row_of(&mut self, slice: &Slice) -> io::Result<writer::Row> {
        let next = self.threads.len() as u64;
        let (pid, tid) = match (&slice.track, slice.category) {
            (Track::Thread { id, .. }, Category::Api) => (CANN, (*id).into()),
            (_, Category::System) => (OTHER, next),
            (Track::Thread { id, .. }, _) => (self.pid, (*id).into()),
            (Track::Stream { id, .. }, _) => (HARDWARE, (*id).into()),
            (Track::Communicator(_), _) => (COMMUNICATION, next),
            (Track::Health | Track::Other(_), _) => (OTHER, next),
        };
        if let Some(tid) = self.threads.get(&(pid, slice.track.clone())) {
            return Ok((pid, *tid));
        }
        let name = match &slice.track {
            Track::Thread { id, .. } => format!("Thread {id}"),
            Track::Stream { id, .. } => format!("Stream {id}"),
            Track::Communicator(name) => format!("Group {name} Communication"),
            other => layout::track_name(other),
        };
        self.threads.insert((pid, slice.track.clone()), tid);
        self.events.label("thread_name", (pid, tid), "name", name)?;
        self.events
            .label("thread_sort_index", (pid, tid), "sort_index", tid)
            .map(|()| (pid, tid))
    }

    pub fn write(&mut self, unit: &StepData, rows: &[Row]) -> io::Result<()> {
        self.write_step(unit)?;
        unit.counter_values
            .iter()
            .try_for_each(|reading| self.events.reading(OTHER, reading))?;
        let mut work: Vec<Option<&Row>> = vec![None; unit.slices.len()];
        rows.iter().for_each(|row| work[row.index] = Some(row));
        // The tools would count an imported capture's own analysis beside ours.
        let is_kept = |(_, slice): &(usize, &Slice)| {
            slice.category != Category::Derived && !slice.name.starts_with("ProfilerStep#")
        };
        for (index, slice) in unit.slices.iter().enumerate().filter(is_kept) {
            let (row, mut args) = (self.row_of(slice)?, json_args(&slice.args));
            let id = self.count
                + slice
                    .cause
                    .filter(|_| slice.category != Category::Api)
                    .map_or(index as u64, u64::from);
            let (mut name, mut category) = (work[index].map_or(&slice.name, |row| &row.name).to_string(), "");
            args.remove("connection_id");
            match slice.category {
                Category::Api => {
                    let (level, bare) = api_level(&slice.name);
                    let prefix = [
                        ("acl", "AscendCL"),
                        ("hccl", "Hccl"),
                        ("node", "Node"),
                        ("model", "Model"),
                    ];
                    name = format!(
                        "{}@{bare}",
                        prefix
                            .iter()
                            .find(|it| it.0 == level)
                            .map_or("Runtime", |it| it.1)
                    );
                    args.extend([
                        ("level".into(), level.into()),
                        ("connection_id".into(), id.into()),
                    ]);
                }
                Category::Framework if slice.name.starts_with("Enqueue") => category = "enqueue",
                Category::Framework if slice.name.starts_with("Dequeue") => category = "dequeue",
                Category::Framework => category = "cpu_op",
                Category::Python => category = "python_function",
                Category::Marker => (category, _) = ("mstx", args.insert("Task Type".into(), "MsTx".into())),
                Category::Task => _ = args.entry("Task Type").or_insert(name.clone().into()),
                _ => {}
            }
            if let Some(work) = work[index] {
                self.write_arrows(unit, slice, row, self.count + index as u64)?;
                args.extend(slice.cause.map(|_| ("connection_id".into(), id.into())));
                args.extend(work.hash.is_none().then(|| {
                    (
                        "Task Type".into(),
                        slice
                            .text(key::KERNEL_TYPE)
                            .map_or("", |it| names::core(it))
                            .into(),
                    )
                }));
                args.extend(
                    slice
                        .text(key::DATA_TYPE)
                        .map(|it| ("data_type".into(), names::data_type_word(it).into())),
                );
                let algorithm = args.remove(&*key::ALGORITHM);
                args.extend(algorithm.map(|it| ("alg_type".into(), it)));
            }
            self.events
                .slice(&name, category, row, (slice.start, slice.end), args)?;
        }
        self.count += unit.slices.len() as u64;

        let is_whole = unit.device.is_some_and(|device| device.missing == 0);
        for ((spans, name), tid) in overlap::of(rows, is_whole)
            .into_iter()
            .zip(overlap::NAMES)
            .zip(0..)
        {
            spans
                .iter()
                .try_for_each(|span| self.events.slice(name, "", (OVERLAP, tid), span, Map::new()))?;
        }
        Ok(())
    }

    fn write_step(&mut self, unit: &StepData) -> io::Result<()> {
        let Some(step) = unit.step.filter(|_| !unit.is_inferred) else {
            return Ok(());
        };
        let mut args = Map::new();
        args.extend(
            unit.partial
                .then(|| (annotation::PARTIAL.to_string(), true.into())),
        );
        args.extend(
            unit.device
                .filter(|it| it.missing > 0)
                .map(|it| (annotation::MISSING.to_string(), it.missing.into())),
        );
        self.events.slice(
            &format!("ProfilerStep#{step}"),
            "cpu_op",
            (self.pid, 0),
            (unit.start, unit.end),
            args,
        )
    }

    fn write_arrows(&mut self, unit: &StepData, work: &Slice, row: writer::Row, id: u64) -> io::Result<()> {
        let Some(launch) = work.cause.map(|it| &unit.slices[it as usize]) else {
            return Ok(());
        };
        let ends = [(self.row_of(launch)?, launch.start), (row, work.start)];
        self.events.arrow(
            &format!("HostToDevice{id}"),
            "HostToDevice",
            format_args!("\"{id}\""),
            ends,
        )
    }

    pub fn finish(self) -> io::Result<()> {
        self.events.close()?.flush()
    }
}
