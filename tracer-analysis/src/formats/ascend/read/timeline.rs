//! Reads the timeline: `trace_view.json`, or msprof's `msprof_*.json`.

use std::borrow::Cow;
use std::rc::Rc;

use anyhow::Result;
use foldhash::HashMap;

use super::peers::has_one_peer;
use super::rank_facts::store_clock_rates;
use super::timeline_peers::{TransferEvent, find_peers};
use crate::formats::ascend::names;
use crate::formats::chrome::{Document, RawJson, TraceEvent, phase};
use crate::formats::draft::{Draft, DraftStep, Link, ThreadTime, UNKNOWN_DEVICE, unnamed_thread};
use crate::model::kernels::carries_collective;
use crate::model::{Category, Name, Names, Slice, Time, Track, key};

/// The category of the arrows from the framework's operators to their kernels.
const OPERATOR_FLOW: &str = "async_npu";

/// What a process of the timeline shows.
#[derive(Clone, Copy, Default, PartialEq)]
enum Layer {
    #[default]
    Framework,
    Cann,
    GarbageCollector,
    Hardware,
    Communication,
    OverlapAnalysis,
    Other,
}

/// A process of the timeline. One with no name is the framework's.
#[derive(Clone, Default)]
struct TimelineProcess {
    layer: Layer,
    name: Name,
}

/// A row of the timeline.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct ThreadKey<'a> {
    pid: &'a str,
    tid: &'a str,
}

/// What all events of one row have in common.
struct Row {
    layer: Layer,
    device: Option<u32>,
    tid: u32,
    name: Name,
    /// The track of its slices that are on no thread and no stream.
    other_track: Track,
}

/// The point at which a slice starts, and so at which an arrow to it ends.
#[derive(Eq, Hash, PartialEq)]
struct SliceStart<'a> {
    thread: ThreadKey<'a>,
    time: Time,
}

/// An arrow from an operator to its kernel. Either end may come first in the file.
#[derive(Default)]
struct OperatorFlow<'a> {
    origin: Option<ThreadTime>,
    target: Option<SliceStart<'a>>,
}

/// What an event becomes in the model.
struct Classification {
    category: Category,
    track: Track,
    link: Option<Link>,
}

struct TimelineReader<'d, 'a> {
    document: &'d Document<'a>,
    names: Names,
    processes_by_pid: HashMap<&'a str, TimelineProcess>,
    devices_by_pid: HashMap<&'a str, u32>,
    thread_names: HashMap<ThreadKey<'a>, Cow<'a, str>>,
    rows: HashMap<ThreadKey<'a>, Rc<Row>>,
    /// The index in the draft of each kernel and collective.
    work_indices: HashMap<SliceStart<'a>, usize>,
    flows_by_id: HashMap<&'a str, OperatorFlow<'a>>,
    megahertz: Vec<f64>,
    /// The iterations of a graph, as the device saw them.
    iterations: Vec<DraftStep>,
    transfers: Vec<TransferEvent<'d, 'a>>,
}

/// Whether a file of trace events is from one of the vendor's profilers.
pub fn is_vendor_timeline(document: &Document) -> bool {
    let is_vendor_process = |name: &str| {
        matches!(
            Layer::of_process(name),
            Layer::Cann | Layer::Hardware | Layer::OverlapAnalysis
        )
    };
    let is_vendor_flow =
        |event: &TraceEvent| matches!(event.category.unquoted(), OPERATOR_FLOW | "async_task_queue");
    document
        .labels("process_name", "name")
        .any(|(_, name)| is_vendor_process(&name))
        || document.events().iter().any(is_vendor_flow)
}

/// Adds the slices and the steps of one file to the draft.
pub fn read(document: &Document, draft: &mut Draft) -> Result<()> {
    let earlier_steps = draft.steps.len();
    let mut reader = TimelineReader::new(document);
    draft
        .slices
        .reserve(document.events().iter().filter(|event| event.is_slice()).count());
    for event in document.events() {
        reader.read_event(event, draft)?;
    }
    for flow in reader.flows_by_id.into_values() {
        if let Some(index) = flow.target.and_then(|target| reader.work_indices.get(&target)) {
            draft.slices[*index].origin = flow.origin;
        }
    }
    // The profiler's own steps, which are on the host, are preferred.
    if draft.steps.len() == earlier_steps {
        draft.steps.extend(reader.iterations);
    }
    find_peers(document, &reader.transfers, draft);
    store_clock_rates(&reader.megahertz, draft);
    Ok(())
}

impl Layer {
    fn of_process(name: &str) -> Self {
        match name {
            "Python" | "MindSpore" | "Scope Layer" | "CPU OP" => Self::Framework,
            "CANN" => Self::Cann,
            "Python GC" => Self::GarbageCollector,
            "Ascend Hardware" => Self::Hardware,
            "HCCL" | "Communication" => Self::Communication,
            "Overlap Analysis" => Self::OverlapAnalysis,
            _ => Self::Other,
        }
    }
}

impl<'a> ThreadKey<'a> {
    fn of(event: &TraceEvent<'a>) -> Self {
        Self {
            pid: event.pid.unquoted(),
            tid: event.tid.unquoted(),
        }
    }
}

impl<'d, 'a> TimelineReader<'d, 'a> {
    fn new(document: &'d Document<'a>) -> Self {
        let process = |name: &str| TimelineProcess {
            layer: Layer::of_process(name),
            name: Name::new(name),
        };
        let device = |label: &str| label.strip_prefix("NPU ")?.parse().ok();
        Self {
            document,
            names: Names::default(),
            processes_by_pid: document
                .labels("process_name", "name")
                .map(|(event, name)| (event.pid.unquoted(), process(&name)))
                .collect(),
            devices_by_pid: document
                .labels("process_labels", "labels")
                .filter_map(|(event, label)| Some((event.pid.unquoted(), device(&label)?)))
                .collect(),
            thread_names: document
                .labels("thread_name", "name")
                .map(|(event, name)| (ThreadKey::of(event), name))
                .collect(),
            rows: HashMap::default(),
            work_indices: HashMap::default(),
            flows_by_id: HashMap::default(),
            megahertz: Vec::new(),
            iterations: Vec::new(),
            transfers: Vec::new(),
        }
    }

    fn read_event(&mut self, event: &'d TraceEvent<'a>, draft: &mut Draft) -> Result<()> {
        match event.phase {
            phase::FLOW_START | phase::FLOW_END if event.category.unquoted() == OPERATOR_FLOW => {
                let time = self.document.time(event)?;
                let flow = self.flows_by_id.entry(event.id.unquoted()).or_default();
                if event.phase == phase::FLOW_START {
                    flow.origin = event.tid.number().map(|thread| ThreadTime { thread, time });
                } else {
                    flow.target = Some(SliceStart {
                        thread: ThreadKey::of(event),
                        time,
                    });
                }
            }
            phase::COUNTER if event.name.unquoted() == "AI Core Freq" => {
                self.megahertz
                    .extend(self.document.number_arg::<f64>(event, "MHz"));
            }
            _ if event.is_slice() => self.read_slice(event, draft)?,
            _ => {}
        }
        Ok(())
    }

    fn row_of(&mut self, event: &TraceEvent<'a>) -> Rc<Row> {
        let thread = ThreadKey::of(event);
        let row = self.rows.entry(thread).or_insert_with(|| {
            let process = self.processes_by_pid.get(thread.pid).cloned().unwrap_or_default();
            let name = self.thread_names.get(&thread).map_or(thread.tid, |name| name);
            Rc::new(Row {
                layer: process.layer,
                device: self.devices_by_pid.get(thread.pid).copied(),
                tid: event.tid.number::<i64>().unwrap_or(0) as u32,
                name: Name::new(name),
                other_track: Track::Other(self.names.get(format!("{} {name}", process.name))),
            })
        });
        Rc::clone(row)
    }

    fn read_slice(&mut self, event: &'d TraceEvent<'a>, draft: &mut Draft) -> Result<()> {
        let row = self.row_of(event);
        let Classification {
            category,
            track,
            link,
        } = self.classify(event, &row);
        let mut slice = self.document.slice(event, category, track, &mut self.names)?;
        match category {
            Category::Kernel => self.describe_kernel(event, &mut slice),
            Category::Collective => self.describe_collective(event, &mut slice, row.device),
            Category::Marker if let Some(domain) = self.text_arg(event, "domain") => {
                slice.set(key::DOMAIN, self.names.get(domain));
            }
            _ => {}
        }

        if category == Category::Collective && has_one_peer(&slice) {
            let index = draft.slices.len();
            self.transfers.push(TransferEvent { event, index });
        }
        if category.is_work() {
            self.work_indices.insert(
                SliceStart {
                    thread: ThreadKey::of(event),
                    time: slice.start,
                },
                draft.slices.len(),
            );
        }
        if let Some(step) = DraftStep::of_profiler_range(&slice) {
            draft.steps.push(self.document.with_completeness(event, step));
        }
        if row.layer == Layer::Hardware && event.category.unquoted() == "Iteration Time" {
            let number = self.document.number_arg(event, "Iteration ID");
            self.iterations.push(DraftStep::spanning(&slice, number));
        }
        if row.layer == Layer::Framework && draft.rank.pid == 0 {
            draft.rank.pid = event.pid.number().unwrap_or(0);
        }
        draft.push(slice, link);
        Ok(())
    }

    fn classify(&self, event: &TraceEvent<'a>, row: &Row) -> Classification {
        let name = event.name.unquoted();
        let correlation_id = || self.document.number_arg(event, "correlation_id");
        let connection_id = || self.document.number_arg(event, "connection_id");
        let on_thread = |category, link| Classification {
            category,
            track: unnamed_thread(row.tid),
            link,
        };
        let on_other_track = |category| Classification {
            category,
            track: row.other_track.clone(),
            link: None,
        };

        match row.layer {
            Layer::Framework => match event.category.unquoted() {
                "python_function" => on_thread(Category::Python, None),
                "enqueue" => on_thread(Category::Framework, correlation_id().map(Link::Enqueue)),
                "dequeue" => on_thread(Category::Framework, correlation_id().map(Link::Dequeue)),
                "mstx" => on_thread(Category::Marker, None),
                _ => on_thread(Category::Framework, None),
            },
            Layer::GarbageCollector => on_thread(Category::Python, None),
            Layer::Cann => on_thread(Category::Api, connection_id().map(Link::Launch)),
            // This row shows a graph's iterations and their phases, and is no stream.
            Layer::Hardware if row.name.starts_with("Step Trace") => on_other_track(Category::Derived),
            Layer::Hardware => {
                let task_type = self
                    .document
                    .arg(event, "Task Type")
                    .map_or("", RawJson::unquoted);
                let category = category_of_task(name, task_type);
                let has_launch = category == Category::Kernel || name == "MEMCPY_ASYNC";
                Classification {
                    category,
                    track: Track::Stream {
                        device: row.device.unwrap_or(UNKNOWN_DEVICE),
                        id: row.tid,
                    },
                    link: connection_id().filter(|_| has_launch).map(Link::Launched),
                }
            }
            Layer::Communication if names::is_collective(name) || row.name.contains("Communication") => {
                Classification {
                    category: Category::Collective,
                    track: Track::Communicator(Name::default()),
                    link: connection_id().map(Link::Launched),
                }
            }
            Layer::Communication => on_other_track(Category::Task),
            Layer::OverlapAnalysis | Layer::Other => on_other_track(Category::Derived),
        }
    }

    fn describe_kernel(&mut self, event: &TraceEvent, kernel: &mut Slice) {
        // A timeline calls vector cores `AI_CORE` too, so that name says nothing.
        if let Some(core) = self.text_arg(event, "Task Type")
            && names::is_computing_core(core)
            && core != "AI_CORE"
        {
            kernel.set(key::KERNEL_TYPE, self.names.get(names::kernel_type(core)));
        }
        if carries_collective(&kernel.name) || self.text_arg(event, "in_collective").is_some() {
            kernel.set(key::IN_COLLECTIVE, true);
        }
    }

    fn describe_collective(&mut self, event: &TraceEvent<'a>, collective: &mut Slice, device: Option<u32>) {
        let count = self.text_arg(event, "count").and_then(|count| count.parse().ok());
        names::set_size(collective, self.text_arg(event, "data_type"), count);
        if let Some(algorithm) = self.text_arg(event, "alg_type") {
            collective.set(key::ALGORITHM, self.names.get(algorithm));
        }
        let row_name = self.thread_names.get(&ThreadKey::of(event));
        if let Some(group) =
            row_name.and_then(|name| name.strip_prefix("Group ")?.strip_suffix(" Communication"))
        {
            collective.set(key::COMMUNICATOR, self.names.get(group));
        }
        if let Some(communicator) = self.document.arg(event, "communicator") {
            collective.track = Track::Communicator(self.names.get(&*communicator.text()));
        }
        if let Some(device) = device {
            collective.set(key::DEVICE, device);
        }
    }

    fn text_arg(&self, event: &TraceEvent, name: &str) -> Option<&'a str> {
        names::known_value(self.document.arg(event, name)?.unquoted())
    }
}

/// Streams show kernels, and also copies, waits and the parts of collectives.
fn category_of_task(name: &str, task_type: &str) -> Category {
    if task_type.eq_ignore_ascii_case("mstx") {
        return Category::Marker;
    }
    if name == task_type || (names::is_collective(name) && !carries_collective(name)) {
        return Category::Task;
    }
    // Files of 2023 call most kernels' type `Other`.
    let is_type_vague = matches!(task_type, "" | "Other" | "FFTS_PLUS" | "DVPP");
    if names::is_computing_core(task_type) || (is_type_vague && !is_runtime_command(name)) {
        Category::Kernel
    } else {
        Category::Task
    }
}

/// The runtime's own tasks have names such as `EVENT_WAIT` or `Notify_Record`.
fn is_runtime_command(name: &str) -> bool {
    let has_lowercase_or_digit = name
        .bytes()
        .any(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
    (name.len() > 3 && !has_lowercase_or_digit) || name.starts_with("Notify")
}
