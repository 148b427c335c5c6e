//! `trace_view.json`, and msprof's `msprof_*.json`.

use anyhow::Result;
use foldhash::HashMap;

use crate::formats::ascend::names;
use crate::formats::chrome::events::{Document, Event, Raw};
use crate::formats::import::draft::{self, Draft, Link, UNKNOWN_DEVICE};
use crate::formats::perfetto::layout::annotation;
use crate::model::kernels::carries_collective;
use crate::model::{Category, Name, Names, Slice, Time, Track, key};

#[derive(Clone, Copy, Default, PartialEq)]
enum Process {
    #[default]
    Framework,
    Cann,
    Collector,
    Hardware,
    Communication,
    Derived,
    Other,
}

impl Process {
    fn named(name: &str) -> Self {
        match name {
            "Python" | "MindSpore" | "Scope Layer" | "CPU OP" => Self::Framework,
            "CANN" => Self::Cann,
            "Python GC" => Self::Collector,
            "Ascend Hardware" => Self::Hardware,
            "HCCL" | "Communication" => Self::Communication,
            "Overlap Analysis" => Self::Derived,
            _ => Self::Other,
        }
    }
}

pub fn is_vendors(document: &Document) -> bool {
    let is_own = |name: &str| {
        matches!(
            Process::named(name),
            Process::Cann | Process::Hardware | Process::Derived
        )
    };
    document
        .labels("process_name", "name")
        .any(|(_, name)| is_own(&name))
        || document
            .events
            .iter()
            .any(|event| matches!(event.category.bare(), "async_npu" | "async_task_queue"))
}

pub fn read(document: &Document, draft: &mut Draft) -> Result<()> {
    let (mut names, earlier_steps) = (Names::default(), draft.steps.len());
    let processes: HashMap<&str, (Process, Name)> = document
        .labels("process_name", "name")
        .map(|(it, name)| (it.pid.bare(), (Process::named(&name), Name::new(&name))))
        .collect();
    let threads: HashMap<_, _> = document
        .labels("thread_name", "name")
        .map(|(it, name)| ((it.pid.bare(), it.tid.bare()), name))
        .collect();
    let devices: HashMap<&str, u32> = document
        .labels("process_labels", "labels")
        .filter_map(|(it, label)| Some((it.pid.bare(), label.strip_prefix("NPU ")?.parse().ok()?)))
        .collect();
    let (mut on_device, mut arrows) = (HashMap::default(), HashMap::<&str, Arrow>::default());
    let (mut clocks, mut iterations) = (Vec::new(), Vec::new());

    for event in &document.events {
        let row = (event.pid.bare(), event.tid.bare());
        match (event.phase, event.category.bare()) {
            (b's', "async_npu") => {
                arrows.entry(event.id.bare()).or_default().0 =
                    event.tid.number().zip(Some(document.time(event)?))
            }
            (b'f', "async_npu") => {
                arrows.entry(event.id.bare()).or_default().1 = Some((row, document.time(event)?))
            }
            (b'C', _) if event.name.bare() == "AI Core Freq" => {
                clocks.extend(document.arg(event, "MHz").and_then(Raw::number::<f64>))
            }
            _ => {}
        }
        if !event.is_slice() {
            continue;
        }
        let (process, process_name) = processes.get(row.0).cloned().unwrap_or_default();
        let (tid, device) = (
            event.tid.number::<i64>().unwrap_or(0) as u32,
            devices.get(row.0).copied(),
        );
        let (name, thread_name) = (event.name.bare(), || threads.get(&row).map_or(row.1, |name| name));
        let mut other = || Track::Other(names.get(format!("{process_name} {}", thread_name())));
        let id = |name| document.number(event, name);
        let (category, track, link) = match (process, event.category.bare()) {
            (Process::Framework, "python_function") | (Process::Collector, _) => {
                (Category::Python, draft::thread(tid), None)
            }
            (Process::Framework, "enqueue") => (
                Category::Framework,
                draft::thread(tid),
                id("correlation_id").map(Link::Enqueue),
            ),
            (Process::Framework, "dequeue") => (
                Category::Framework,
                draft::thread(tid),
                id("correlation_id").map(Link::Dequeue),
            ),
            (Process::Framework, "mstx") => (Category::Marker, draft::thread(tid), None),
            (Process::Framework, _) => (Category::Framework, draft::thread(tid), None),
            (Process::Cann, _) => (
                Category::Api,
                draft::thread(tid),
                id("connection_id").map(Link::Launch),
            ),
            // It marks a graph's iterations and their phases, and is no stream.
            (Process::Hardware, _) if thread_name().starts_with("Step Trace") => {
                (Category::Derived, other(), None)
            }
            (Process::Hardware, _) => {
                let category = classify(name, document.arg(event, "Task Type").map_or("", Raw::bare));
                let link =
                    id("connection_id").filter(|_| category == Category::Kernel || name == "MEMCPY_ASYNC");
                (
                    category,
                    Track::Stream {
                        device: device.unwrap_or(UNKNOWN_DEVICE),
                        id: tid,
                    },
                    link.map(Link::Launched),
                )
            }
            (Process::Communication, _)
                if names::is_collective(name) || thread_name().contains("Communication") =>
            {
                (
                    Category::Collective,
                    Track::Communicator(Name::default()),
                    id("connection_id").map(Link::Launched),
                )
            }
            (Process::Communication, _) => (Category::Task, other(), None),
            (Process::Derived | Process::Other, _) => (Category::Derived, other(), None),
        };
        let mut slice = document.slice(event, category, track, &mut names)?;
        describe(document, event, &mut slice, device, &mut names);
        if category.is_work() {
            on_device.insert((row, slice.start), draft.pieces.len());
        }
        if let Some(step) = draft::profiler_step(&slice) {
            let partial = document.arg(event, &annotation::PARTIAL).is_some();
            let missing = document
                .arg(event, &annotation::MISSING)
                .and_then(Raw::number)
                .unwrap_or(0);
            draft.steps.push(draft::Step {
                partial,
                missing,
                ..step
            });
        }
        if let (Process::Hardware, "Iteration Time") = (process, event.category.bare()) {
            let number = document.arg(event, "Iteration ID").and_then(Raw::number);
            iterations.push(draft::Step {
                number,
                start: slice.start,
                end: slice.end,
                ..draft::Step::default()
            });
        }
        if process == Process::Framework && draft.rank.pid == 0 {
            draft.rank.pid = event.pid.number().unwrap_or(0);
        }
        draft.push(slice, link);
    }

    for (origin, target) in arrows.into_values() {
        target
            .and_then(|it| on_device.get(&it))
            .into_iter()
            .for_each(|it| draft.pieces[*it].origin = origin);
    }
    // The profiler's own marks of steps, which are on the host, go first.
    if draft.steps.len() == earlier_steps {
        draft.steps.extend(iterations);
    }
    note_clocks(clocks, draft);
    Ok(())
}

/// From a thread at a time, to a row at a time.
type Arrow<'a> = (Option<(u32, Time)>, Option<((&'a str, &'a str), Time)>);

/// Streams also show copies, waits and the parts of collectives. Files of 2023 call most kernels' type `Other`.
fn classify(name: &str, task_type: &str) -> Category {
    let is_command = name == task_type
        || (name.len() > 3
            && !name
                .bytes()
                .any(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit()));
    match task_type {
        _ if task_type.eq_ignore_ascii_case("mstx") => Category::Marker,
        _ if names::is_collective(name) && !carries_collective(name) => Category::Task,
        _ if names::is_computing_core(task_type) && name != task_type => Category::Kernel,
        "" | "Other" | "FFTS_PLUS" | "DVPP" if !is_command && !name.starts_with("Notify") => Category::Kernel,
        _ => Category::Task,
    }
}

fn describe(document: &Document, event: &Event, slice: &mut Slice, device: Option<u32>, names: &mut Names) {
    let text = |name| document.arg(event, name).map(Raw::bare).and_then(names::known);
    if slice.category == Category::Kernel {
        // A timeline calls vector cores AI Cores too, so only these are taken from it.
        let core = text("Task Type").filter(|core| names::is_computing_core(core) && *core != "AI_CORE");
        core.into_iter()
            .for_each(|core| slice.set(key::KERNEL_TYPE, names.get(names::kernel_type(core))));
        if carries_collective(&slice.name) || text("in_collective").is_some() {
            slice.set(key::IN_COLLECTIVE, true);
        }
    } else if slice.category == Category::Collective {
        names::set_size(
            slice,
            text("data_type"),
            text("count").and_then(|count| count.parse().ok()),
        );
        text("alg_type")
            .into_iter()
            .for_each(|it| slice.set(key::ALGORITHM, names.get(it)));
        document
            .arg(event, "communicator")
            .into_iter()
            .for_each(|it| slice.track = Track::Communicator(names.get(&*it.text())));
        device
            .into_iter()
            .for_each(|device| slice.set(key::DEVICE, device));
    }
}

/// An idle core runs at 800 MHz.
pub fn note_clocks(mut megahertz: Vec<f64>, draft: &mut Draft) {
    megahertz.retain(|it| *it > 0.0 && *it != 800.0);
    let whole = || megahertz.iter().map(|it| *it as u32);
    draft.imported().megahertz = whole().min().zip(whole().max());
}
