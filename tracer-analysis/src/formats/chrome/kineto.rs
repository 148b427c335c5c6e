//! Reads `torch.profiler`'s trace of a job on a GPU. Any other Chrome trace is read as the host side of one.

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::document::Document;
use super::kineto_groups::{KinetoGroup, communicator_name, store_distributed_info};
use super::parser::{RawJson, TraceEvent};
use crate::align::CollectiveKind;
use crate::formats::draft::{Draft, DraftStep, Link, describe_transfers, position_among};
use crate::model::{Category, Name, Names, Slice, Track, key, vocabulary};

/// A kernel with one of these in its name is a collective.
const COLLECTIVE_KERNELS: [&str; 3] = ["ncclKernel", "ncclDevKernel", "rccl"];

struct KinetoReader<'d, 'a> {
    document: &'d Document<'a>,
    thread_names: HashMap<RawJson<'a>, Name>,
    names: Names,
    /// The communicators whose groups have been read from one of their kernels.
    seen_communicators: HashSet<Name>,
    draft: Draft,
}

pub fn read_kineto(document: &Document) -> Result<Draft> {
    let mut reader = KinetoReader {
        document,
        thread_names: document
            .labels("thread_name", "name")
            .map(|(event, name)| (event.tid, Name::new(&name)))
            .collect(),
        names: Names::default(),
        seen_communicators: HashSet::default(),
        draft: Draft::default(),
    };
    reader.read_rank();
    for event in document.events() {
        if event.name.unquoted() == "[memory]" {
            reader.read_memory(event);
        }
        if event.is_slice() {
            reader.read_slice(event)?;
        }
    }
    describe_transfers(&mut reader.draft);
    Ok(reader.draft)
}

impl<'a> KinetoReader<'_, 'a> {
    fn read_rank(&mut self) {
        let info = self.document.field("distributedInfo").and_then(RawJson::parse);
        store_distributed_info(&info.unwrap_or_default(), &mut self.draft);
        if let Some(host) = self.document.field("host_name") {
            self.draft.rank.host = host.text().into();
        }
        self.draft.imported().is_gpu = true;
    }

    fn read_slice(&mut self, event: &TraceEvent<'a>) -> Result<()> {
        let correlation = self.document.number_arg(event, "correlation");
        let launch = correlation.map(Link::Launch);
        let launched = correlation.map(Link::Launched);
        // Before torch 1.13 the categories had capitals.
        let (category, track, link) = match event.category.unquoted() {
            "kernel" | "Kernel" => (Category::Kernel, self.stream(event), launched),
            "gpu_memcpy" | "gpu_memset" | "Memcpy" | "Memset" => {
                (Category::Task, self.stream(event), launched)
            }
            "cuda_sync" => (Category::Task, self.stream(event), None),
            "gpu_user_annotation" => (Category::Marker, self.stream(event), None),
            "cuda_runtime" | "cuda_driver" | "Runtime" => (Category::Api, self.thread(event), launch),
            "python_function" => (Category::Python, self.thread(event), None),
            "Trace" | "overhead" => (Category::Derived, self.thread(event), None),
            _ => (Category::Framework, self.thread(event), None),
        };
        let mut slice = self.document.slice(event, category, track, &mut self.names)?;
        if category == Category::Kernel && COLLECTIVE_KERNELS.iter().any(|part| slice.name.contains(part)) {
            self.make_collective(event, &mut slice);
        }
        if category == Category::Framework
            && let Some(flops) = self.document.number_arg::<i64>(event, "flops")
        {
            slice.set(key::FLOPS, flops);
        }
        if category == Category::Framework && self.draft.rank.pid == 0 {
            self.draft.rank.pid = event.pid.number().unwrap_or(0);
        }
        self.draft.steps.extend(DraftStep::of_profiler_range(&slice));
        self.draft.push(slice, link);
        Ok(())
    }

    fn stream(&self, event: &TraceEvent) -> Track {
        let device = self.document.number_arg(event, "device").or(event.pid.number());
        let id = self.document.number_arg(event, "stream").or(event.tid.number());
        Track::Stream {
            device: device.unwrap_or(0),
            id: id.unwrap_or(0),
        }
    }

    fn thread(&self, event: &TraceEvent<'a>) -> Track {
        match event.tid.number::<i64>() {
            Some(tid) => Track::Thread {
                id: tid as u32,
                name: self.thread_names.get(&event.tid).cloned().unwrap_or_default(),
            },
            None => Track::Other(Name::new(&event.tid.text())),
        }
    }

    /// Turns a kernel into a collective.
    fn make_collective(&mut self, event: &TraceEvent, slice: &mut Slice) {
        let Track::Stream { device, id: stream } = slice.track else {
            return;
        };
        let text_arg = |name| self.document.arg(event, name).map(RawJson::text);
        // Before torch 2.2 a kernel does not name its communicator. Each has a stream of its own, though.
        let group_name = text_arg("Process Group Name");
        let communicator = self.names.get(match &group_name {
            Some(name) => communicator_name(name),
            None => format!("stream {stream}"),
        });
        if let Some(name) = &group_name
            && self.seen_communicators.insert(communicator.clone())
        {
            let group = KinetoGroup {
                name,
                description: &text_arg("Process Group Description").unwrap_or_default(),
                ranks: &text_arg("Process Group Ranks").unwrap_or_default(),
                size: self.document.number_arg(event, "Group size"),
            };
            group.store_in(&mut self.draft);
        }
        if let Some(operation) =
            text_arg("Collective name").and_then(|name| vocabulary::hidden_operation(&slice.name, &name))
        {
            slice.set(key::OPERATION, self.names.get(operation));
        }
        if CollectiveKind::of(slice.operation()).involves_all() {
            if let Some(sequence) = self.document.number_arg::<i64>(event, "Seq") {
                slice.set(key::SEQUENCE, sequence);
            }
        } else if let Some(peer) = self.peer(event, &communicator) {
            slice.set(key::PEER, peer);
        }
        slice.category = Category::Collective;
        slice.track = Track::Communicator(communicator.clone());
        slice.set(key::COMMUNICATOR, communicator);
        slice.set(key::DEVICE, device);
        slice.set(key::STREAM, stream);

        if let Some(count) = self.document.number_arg::<u64>(event, "In msg nelems")
            && let Some(data_type) = text_arg("dtype").and_then(|name| our_data_type(&name))
        {
            slice.set(key::COUNT, count);
            slice.set(key::DATA_TYPE, Name::new(data_type));
            let type_number = vocabulary::data_type_number(data_type);
            if let Some(bytes) = type_number.and_then(|number| vocabulary::data_bytes(number, count)) {
                slice.set(key::BYTES, bytes);
            }
        }
    }

    /// The other end of a send or a receive, as the group numbers it. The file gives its global rank.
    fn peer(&self, event: &TraceEvent, communicator: &str) -> Option<u32> {
        let number_arg = |name| self.document.number_arg(event, name);
        let peer = number_arg("Dst Rank").or_else(|| number_arg("Src Rank"))?;
        let members = self.draft.rank.imported.as_ref()?.members.get(communicator)?;
        position_among(members, peer)
    }

    fn read_memory(&mut self, event: &TraceEvent) {
        const HOST_DEVICE_TYPE: i64 = 0;
        let device_type = self.document.number_arg::<i64>(event, "Device Type");
        if device_type.is_none_or(|device_type| device_type == HOST_DEVICE_TYPE) {
            return;
        }
        let allocated = self.document.number_arg(event, "Total Allocated");
        let reserved = self.document.number_arg(event, "Total Reserved");
        let imported = self.draft.imported();
        imported.peak_allocated_bytes = imported.peak_allocated_bytes.max(allocated);
        imported.peak_reserved_bytes = imported.peak_reserved_bytes.max(reserved);
    }
}

fn our_data_type(torch_name: &str) -> Option<&'static str> {
    match torch_name {
        "Float" => Some("fp32"),
        "Half" => Some("fp16"),
        "BFloat16" => Some("bf16"),
        "Double" => Some("fp64"),
        "Long" => Some("int64"),
        "Int" => Some("int32"),
        "Short" => Some("int16"),
        "Char" => Some("int8"),
        "Byte" | "Bool" => Some("uint8"),
        _ => None,
    }
}
