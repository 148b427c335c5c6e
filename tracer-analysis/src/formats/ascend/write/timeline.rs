//! Writes `trace_view.json` or `msprof_*.json`, with the processes, categories and arrows that the vendor's tools look for.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use foldhash::HashMap;
use serde_json::{Map, Value as Json};

use super::work::Work;
use crate::formats::ascend::names;
use crate::formats::ascend::schema::ApiType;
use crate::formats::chrome::{EventWriter, FlowPoint, TimeFormat, ViewerThread, json_args};
use crate::formats::draft::INPUT_DIMS;
use crate::formats::perfetto::layout::{self, annotation};
use crate::model::{Category, Rank, Slice, Spans, StepData, Track, key};

// The framework's process has the job's pid. The others have these, which are above any real one.
const CANN_PID: u64 = 1 << 30;
const HARDWARE_PID: u64 = CANN_PID + 1;
const COMMUNICATION_PID: u64 = CANN_PID + 2;
const OVERLAP_PID: u64 = CANN_PID + 3;
const OTHER_PID: u64 = CANN_PID + 4;

/// The rows of the process `Overlap Analysis`, from which the vendor's tools take their totals.
const OVERLAP_ROWS: [&str; 4] = [
    "Computing",
    "Communication",
    "Communication(Not Overlapped)",
    "Free",
];
/// The argument that a launch shares with its work.
const CONNECTION_ID: &str = "connection_id";
const TASK_TYPE: &str = "Task Type";

/// The timeline of one rank.
pub struct TimelineWriter {
    events: EventWriter<BufWriter<File>>,
    framework_pid: u64,
    /// The thread of each track that has been named, within each pid.
    tids: HashMap<(u64, Track), u64>,
    /// How many slices the earlier steps had. A slice's number in the whole file is its id as a cause.
    earlier_slices: u64,
}

impl TimelineWriter {
    pub fn create(path: &Path, rank: &Rank) -> io::Result<Self> {
        let file = BufWriter::new(File::create(path)?);
        let mut events = EventWriter::open(file, TimeFormat::Quoted)?;
        let framework_pid = rank.pid.into();
        let device = rank.device.map_or("NPU".into(), |device| format!("NPU {device}"));
        let processes = [
            (framework_pid, "Python", "CPU"),
            (CANN_PID, "CANN", "CPU"),
            (HARDWARE_PID, "Ascend Hardware", &device),
            (COMMUNICATION_PID, "Communication", &device),
            (OVERLAP_PID, "Overlap Analysis", &device),
            (OTHER_PID, "Other", "CPU"),
        ];
        for (sort_index, (pid, name, label)) in processes.into_iter().enumerate() {
            let process = ViewerThread::of_process(pid);
            events.label("process_name", process, "name", name)?;
            events.label("process_labels", process, "labels", label)?;
            events.label("process_sort_index", process, "sort_index", sort_index)?;
        }
        for (name, tid) in OVERLAP_ROWS.into_iter().zip(0..) {
            events.label(
                "thread_name",
                ViewerThread {
                    pid: OVERLAP_PID,
                    tid,
                },
                "name",
                name,
            )?;
        }
        Ok(Self {
            events,
            framework_pid,
            tids: HashMap::default(),
            earlier_slices: 0,
        })
    }

    pub fn write(&mut self, step: &StepData, all_work: &[Work]) -> io::Result<()> {
        self.write_profiler_step(step)?;
        for value in &step.counter_values {
            self.events.counter_value(OTHER_PID, value)?;
        }
        let mut work_by_slice: Vec<Option<&Work>> = vec![None; step.slices.len()];
        for work in all_work {
            work_by_slice[work.slice_index] = Some(work);
        }
        for (index, (slice, work)) in step.slices.iter().zip(work_by_slice).enumerate() {
            match work {
                // The tools would count an imported capture's own analysis and steps beside ours.
                _ if slice.category == Category::Derived || slice.name.starts_with("ProfilerStep#") => {}
                Some(work) => self.write_work(step, work)?,
                None => self.write_other_slice(slice, self.id_of(index))?,
            }
        }
        self.earlier_slices += step.slices.len() as u64;
        self.write_overlap_analysis(step, all_work)
    }

    pub fn finish(self) -> io::Result<()> {
        self.events.close()?.flush()
    }

    fn id_of(&self, slice_index: usize) -> u64 {
        self.earlier_slices + slice_index as u64
    }

    fn write_profiler_step(&mut self, step: &StepData) -> io::Result<()> {
        let Some(number) = step.step.filter(|_| !step.is_inferred) else {
            return Ok(());
        };
        let mut args = Map::new();
        if step.partial {
            args.insert(annotation::PARTIAL.to_string(), true.into());
        }
        if let Some(device) = step.device.filter(|device| device.missing > 0) {
            args.insert(annotation::MISSING.to_string(), device.missing.into());
        }
        let thread = ViewerThread::of_process(self.framework_pid);
        self.events.slice(
            &format!("ProfilerStep#{number}"),
            "cpu_op",
            thread,
            (step.start, step.end),
            args,
        )
    }

    /// Writes a kernel or a collective, with the arrow from its launch.
    fn write_work(&mut self, step: &StepData, work: &Work) -> io::Result<()> {
        let slice = work.slice;
        let thread = self.thread_of(slice)?;
        let mut args = timeline_args(slice);
        if let Some(launch_index) = slice.cause {
            let launch = &step.slices[launch_index as usize];
            let from = FlowPoint {
                thread: self.thread_of(launch)?,
                time: launch.start,
            };
            let to = FlowPoint {
                thread,
                time: slice.start,
            };
            let id = self.id_of(work.slice_index);
            self.events.flow(
                &format!("HostToDevice{id}"),
                "HostToDevice",
                format_args!("\"{id}\""),
                from,
                to,
            )?;
            args.insert(CONNECTION_ID.into(), self.id_of(launch_index as usize).into());
        }
        if work.group_hash.is_none() {
            args.insert(TASK_TYPE.into(), work.kernel_core().into());
        }
        if let Some(data_type) = slice.text(key::DATA_TYPE) {
            args.insert("data_type".into(), names::vendor_data_type(data_type).into());
        }
        if let Some(algorithm) = args.remove(key::ALGORITHM.as_str()) {
            args.insert("alg_type".into(), algorithm);
        }
        self.events
            .slice(&work.name, "", thread, (slice.start, slice.end), args)
    }

    fn write_other_slice(&mut self, slice: &Slice, id: u64) -> io::Result<()> {
        let thread = self.thread_of(slice)?;
        let mut args = timeline_args(slice);
        let mut name = slice.name.to_string();
        match slice.category {
            Category::Api => {
                let (api_type, call) = ApiType::of_call(&slice.name);
                name = format!("{}@{call}", api_type.timeline_prefix());
                args.insert("level".into(), api_type.name().into());
                args.insert(CONNECTION_ID.into(), id.into());
            }
            Category::Framework => {
                if let Some(shapes) = slice.text(key::INPUT_SHAPES) {
                    args.entry(INPUT_DIMS)
                        .or_insert(shapes.replace(';', names::INPUT_SEPARATOR).into());
                }
                if let Some(types) = slice.text(key::INPUT_TYPES) {
                    args.entry("Input type")
                        .or_insert(names::operator_data_types(types).into());
                }
            }
            Category::Marker => {
                args.insert(TASK_TYPE.into(), "MsTx".into());
            }
            Category::Task => {
                args.entry(TASK_TYPE).or_insert(name.as_str().into());
            }
            _ => {}
        }
        self.events.slice(
            &name,
            vendor_category(slice),
            thread,
            (slice.start, slice.end),
            args,
        )
    }

    fn write_overlap_analysis(&mut self, step: &StepData, all_work: &[Work]) -> io::Result<()> {
        let spans_of = |is_wanted: fn(&Slice) -> bool| -> Spans {
            let slices = all_work.iter().map(|work| work.slice);
            slices
                .filter(|slice| is_wanted(slice))
                .map(|slice| (slice.start, slice.end))
                .collect()
        };
        let computing = spans_of(Slice::is_computing);
        let communication = spans_of(|slice| !slice.is_computing());
        let exposed = communication.without(&computing);
        // With records missing, a gap is not known to be free.
        let has_all_records = step.device.is_some_and(|device| device.missing == 0);
        let free = if has_all_records {
            spans_of(|_| true).gaps()
        } else {
            Spans::default()
        };

        let rows = OVERLAP_ROWS
            .into_iter()
            .zip([computing, communication, exposed, free]);
        for ((name, spans), tid) in rows.zip(0..) {
            let thread = ViewerThread {
                pid: OVERLAP_PID,
                tid,
            };
            for span in spans.iter() {
                self.events.slice(name, "", thread, span, Map::new())?;
            }
        }
        Ok(())
    }

    /// The row that a slice is drawn in. A new row is named first.
    fn thread_of(&mut self, slice: &Slice) -> io::Result<ViewerThread> {
        let unused_tid = self.tids.len() as u64;
        let (pid, tid) = match (&slice.track, slice.category) {
            (Track::Thread { id, .. }, Category::Api) => (CANN_PID, (*id).into()),
            (_, Category::System) => (OTHER_PID, unused_tid),
            (Track::Thread { id, .. }, _) => (self.framework_pid, (*id).into()),
            (Track::Stream { id, .. }, _) => (HARDWARE_PID, (*id).into()),
            (Track::Communicator(_), _) => (COMMUNICATION_PID, unused_tid),
            (Track::Health | Track::Other(_), _) => (OTHER_PID, unused_tid),
        };
        let key = (pid, slice.track.clone());
        if let Some(&tid) = self.tids.get(&key) {
            return Ok(ViewerThread { pid, tid });
        }
        self.tids.insert(key, tid);
        let thread = ViewerThread { pid, tid };
        self.events
            .label("thread_name", thread, "name", thread_name(&slice.track))?;
        self.events
            .label("thread_sort_index", thread, "sort_index", tid)?;
        Ok(thread)
    }
}

/// An imported slice has the connection id of its first file, which means nothing in this one. Its row is in the table.
fn timeline_args(slice: &Slice) -> Map<String, Json> {
    let mut args = json_args(&slice.args);
    args.remove(CONNECTION_ID);
    args.remove(key::TABLE_CELLS.as_str());
    args
}

fn vendor_category(slice: &Slice) -> &'static str {
    match slice.category {
        Category::Framework if slice.name.starts_with("Enqueue") => "enqueue",
        Category::Framework if slice.name.starts_with("Dequeue") => "dequeue",
        Category::Framework => "cpu_op",
        Category::Python => "python_function",
        Category::Marker => "mstx",
        _ => "",
    }
}

fn thread_name(track: &Track) -> String {
    match track {
        Track::Thread { id, .. } => format!("Thread {id}"),
        Track::Stream { id, .. } => format!("Stream {id}"),
        Track::Communicator(name) => format!("Group {name} Communication"),
        other => layout::track_name(other),
    }
}
