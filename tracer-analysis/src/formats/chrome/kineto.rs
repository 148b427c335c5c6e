//! `torch.profiler`'s trace of a job on a GPU. Any other Chrome trace is read as its host side.

use anyhow::Result;
use foldhash::HashMap;
use serde::Deserialize;

use super::events::{Document, Event, Raw};
use crate::formats::import::draft::{self, Draft, Link};
use crate::model::{Category, Name, Names, Slice, Track, key, vocabulary};

/// torch's words for a type, and ours.
const DATA_TYPES: [(&str, &str); 10] = [
    ("Float", "fp32"),
    ("Half", "fp16"),
    ("BFloat16", "bf16"),
    ("Double", "fp64"),
    ("Long", "int64"),
    ("Int", "int32"),
    ("Short", "int16"),
    ("Char", "int8"),
    ("Byte", "uint8"),
    ("Bool", "uint8"),
];

#[derive(Default, Deserialize)]
struct Distributed {
    rank: Option<u32>,
    world_size: Option<u32>,
}

pub fn read(document: &Document) -> Result<Draft> {
    let (mut draft, mut names) = (Draft::default(), Names::default());
    let distributed: Distributed = document
        .field("distributedInfo")
        .and_then(Raw::parse)
        .unwrap_or_default();
    draft.set_rank(distributed.rank);
    draft.rank.world_size = distributed.world_size;
    draft.rank.host = document
        .field("host_name")
        .map(|name| name.text().into())
        .unwrap_or_default();
    draft.imported().is_gpu = true;
    let thread_names: HashMap<Raw, Name> = document
        .labels("thread_name", "name")
        .map(|(event, name)| (event.tid, Name::new(&name)))
        .collect();

    for event in &document.events {
        if event.name.bare() == "[memory]" {
            note_memory(document, event, &mut draft);
        }
        if !event.is_slice() {
            continue;
        }
        let correlation = document.number(event, "correlation");
        let place = |arg, raw: Raw| {
            document
                .arg(event, arg)
                .and_then(Raw::number)
                .or(raw.number())
                .unwrap_or(0)
        };
        let stream = || Track::Stream {
            device: place("device", event.pid),
            id: place("stream", event.tid),
        };
        let host = || match event.tid.number::<i64>() {
            Some(tid) => Track::Thread {
                id: tid as u32,
                name: thread_names.get(&event.tid).cloned().unwrap_or_default(),
            },
            None => Track::Other(event.tid.text().as_ref().into()),
        };
        // Before torch 1.13 the categories had capitals.
        let (category, track, link) = match event.category.bare() {
            "kernel" | "Kernel" => (Category::Kernel, stream(), correlation.map(Link::Launched)),
            "gpu_memcpy" | "gpu_memset" | "Memcpy" | "Memset" => {
                (Category::Task, stream(), correlation.map(Link::Launched))
            }
            "cuda_sync" => (Category::Task, stream(), None),
            "gpu_user_annotation" => (Category::Marker, stream(), None),
            "cuda_runtime" | "cuda_driver" | "Runtime" => {
                (Category::Api, host(), correlation.map(Link::Launch))
            }
            "python_function" => (Category::Python, host(), None),
            "Trace" | "overhead" => (Category::Derived, host(), None),
            _ => (Category::Framework, host(), None),
        };
        let mut slice = document.slice(event, category, track, &mut names)?;
        if category == Category::Kernel
            && ["ncclKernel", "ncclDevKernel", "rccl"]
                .iter()
                .any(|it| slice.name.contains(it))
        {
            describe_collective(document, event, &mut slice, &mut draft);
        }
        if category == Category::Framework && draft.rank.pid == 0 {
            draft.rank.pid = event.pid.number().unwrap_or(0);
        }
        draft.steps.extend(draft::profiler_step(&slice));
        draft.push(slice, link);
    }
    Ok(draft)
}

/// Before torch 2.2 a kernel does not say whose it is. Each communicator has a stream of its own, though.
fn describe_collective(document: &Document, event: &Event, slice: &mut Slice, draft: &mut Draft) {
    let Track::Stream { device, id } = slice.track else {
        return;
    };
    let text = |name| document.arg(event, name).map(Raw::text);
    let communicator =
        text("Process Group Name").map_or_else(|| format!("stream {id}"), |name| format!("group {name}"));
    if let Some(role) = text("Process Group Description") {
        draft.imported().roles.insert(communicator.clone(), role.into());
    }
    (slice.category, slice.track) = (
        Category::Collective,
        Track::Communicator(Name::new(&communicator)),
    );
    slice.set(key::COMMUNICATOR, Name::from(communicator));
    slice.set(key::DEVICE, device);
    slice.set(key::STREAM, id);
    let count = document.arg(event, "In msg nelems").and_then(Raw::number::<u64>);
    let data_type = text("dtype").and_then(|word| DATA_TYPES.iter().find(|(theirs, _)| *theirs == word));
    if let Some((count, (_, word))) = count.zip(data_type) {
        slice.set(key::COUNT, count);
        slice.set(key::DATA_TYPE, Name::new(word));
        let bytes = vocabulary::data_type_number(word).and_then(|it| vocabulary::data_bytes(it, count));
        bytes.into_iter().for_each(|bytes| slice.set(key::BYTES, bytes));
    }
}

fn note_memory(document: &Document, event: &Event, draft: &mut Draft) {
    const ON_THE_HOST: i64 = 0;
    if document
        .number(event, "Device Type")
        .is_some_and(|kind| kind != ON_THE_HOST)
    {
        let (imported, bytes) = (draft.imported(), |name| {
            document.arg(event, name).and_then(Raw::number)
        });
        imported.peak_allocated_bytes = imported.peak_allocated_bytes.max(bytes("Total Allocated"));
        imported.peak_reserved_bytes = imported.peak_reserved_bytes.max(bytes("Total Reserved"));
    }
}
