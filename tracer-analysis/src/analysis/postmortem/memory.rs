//! Says why a device ran out of memory, from the figures in torch_npu's message.

use serde::Serialize;

use crate::model::language::{phrase, tr};
use crate::model::logs::AllocatorState;
use crate::model::quantity::size;

/// A request for this share of the device is too large in any case.
const HUGE_REQUEST: f64 = 0.5;
/// A request for this share is the thing to look at, if no memory is wasted.
const LARGE_REQUEST: f64 = 0.15;
/// The allocator always holds some memory that no tensor uses. From this share on, that is a problem.
const MUCH_UNUSED: f64 = 0.05;
/// CANN and HCCL always take some memory. From this share on, that is a problem.
const MUCH_OUTSIDE: f64 = 0.15;
/// CANN and HCCL hardly ever take this share.
const OTHER_PROCESS: f64 = 0.4;

/// Why a request for device memory failed.
#[derive(Clone, Debug, Serialize)]
pub struct OutOfMemory {
    /// What took the memory.
    pub kind: MemoryKind,
    /// The figures of the message, in bytes.
    #[serde(flatten)]
    pub figures: AllocatorState,
}

/// What took the device's memory. JSON holds these names in snake case. Each has a row in docs/dead-jobs.md.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MemoryKind {
    /// One request was for much of the device.
    LargeRequest,
    /// The process reached the share of the device that it was allowed.
    Limit,
    /// The allocator had enough, but not in one piece.
    Fragmentation,
    /// Freed memory was still held for another stream.
    HeldForStreams,
    /// HCCL's buffers and the operators' workspaces took much.
    OutsideAllocator,
    /// So much was outside the allocator that another process probably had it.
    OtherProcess,
    /// Live tensors filled the device.
    Tensors,
    /// The message has too few figures.
    Unknown,
}

impl OutOfMemory {
    pub(super) fn of(figures: AllocatorState) -> Self {
        Self {
            kind: kind_of(&figures),
            figures,
        }
    }

    /// The figures that matter, in whole sentences.
    pub(super) fn text(&self) -> String {
        let figures = &self.figures;
        let request = tr!("It asked for {size}", size = size(figures.requested));
        let known = |bytes: Option<u64>| size(bytes.unwrap_or(0));
        let total = known(figures.total);
        let tensors = known(figures.allocated);
        let outside = known(outside(figures));
        match self.kind {
            MemoryKind::LargeRequest if figures.total.is_none() => tr!("{request} at once.", request),
            MemoryKind::LargeRequest => tr!(
                "{request} in one large request, on a device of {total}.",
                request,
                total
            ),
            MemoryKind::Limit => tr!(
                "{request}, and reached its limit of {size}, although {other_size} were free.",
                request,
                size = known(figures.allowed),
                other_size = known(figures.free)
            ),
            MemoryKind::Fragmentation => tr!(
                "{request}. The cause is fragmentation: the allocator held {size} that no tensor used, but not in one piece. \
                 Tensors used {tensors} of {total}.",
                request,
                size = known(unused(figures)),
                tensors,
                total
            ),
            MemoryKind::HeldForStreams => tr!(
                "{request}, while {size} were freed but still held for another stream. Tensors used {tensors} of {total}.",
                request,
                size = known(held(figures)),
                tensors,
                total
            ),
            MemoryKind::OutsideAllocator => tr!(
                "{request}, while {outside} of {total} were in use outside torch's allocator. Tensors used {tensors}.",
                request,
                outside,
                total,
                tensors
            ),
            MemoryKind::OtherProcess => tr!(
                "{request}, while {outside} of {total} were in use outside torch's allocator, probably by another process. \
                 Its own tensors used only {tensors}.",
                request,
                outside,
                total,
                tensors
            ),
            MemoryKind::Tensors => tr!(
                "{request}, while its tensors already used {tensors} of {total}.",
                request,
                tensors,
                total
            ),
            MemoryKind::Unknown if figures.free.is_some() => {
                tr!(
                    "{request} for an operator's workspace, while {size} of {total} were free.",
                    request,
                    size = known(figures.free),
                    total
                )
            }
            MemoryKind::Unknown => tr!("{request}.", request),
        }
    }

    /// The remedy that fits.
    pub(super) fn advice(&self) -> &'static str {
        match self.kind {
            MemoryKind::LargeRequest => phrase(
                "Check the shapes at that line. Look for a sequence that is too long, a mask of full size or an unwanted broadcast.",
            ),
            MemoryKind::Limit => {
                phrase("Raise the share that the job gives to torch.npu.set_per_process_memory_fraction.")
            }
            MemoryKind::Fragmentation => {
                phrase("Start the job with PYTORCH_NPU_ALLOC_CONF=expandable_segments:True.")
            }
            MemoryKind::HeldForStreams => phrase(
                "Start the job with MULTI_STREAM_MEMORY_REUSE=1 or 2, or let fewer collectives overlap with computing.",
            ),
            MemoryKind::OutsideAllocator => phrase(
                "Lower HCCL_BUFFSIZE, which each communicator takes twice, or create fewer communicators. \
                 Also check with `npu-smi info` that no other process uses the device.",
            ),
            MemoryKind::OtherProcess => phrase(
                "Find the process with `npu-smi info`. It may be left from an earlier job, or be a rank that chose the wrong device.",
            ),
            MemoryKind::Tensors => phrase(
                "Lower the micro-batch size or the sequence length, recompute activations, or shard more. \
                 If the job ran for long before, look for a leak with `npu-trace attach --profile-memory`.",
            ),
            MemoryKind::Unknown => phrase("Leave more of the device free, for example with a smaller batch."),
        }
    }
}

fn unused(figures: &AllocatorState) -> Option<u64> {
    Some(
        figures
            .reserved?
            .saturating_sub(figures.active.or(figures.allocated)?),
    )
}

fn held(figures: &AllocatorState) -> Option<u64> {
    Some(figures.active?.saturating_sub(figures.allocated?))
}

fn outside(figures: &AllocatorState) -> Option<u64> {
    Some(
        figures
            .total?
            .saturating_sub(figures.reserved?)
            .saturating_sub(figures.free?),
    )
}

fn kind_of(figures: &AllocatorState) -> MemoryKind {
    let request = figures.requested;
    let Some(total) = figures.total else {
        let is_absurd = request >= 1 << 40;
        return if is_absurd {
            MemoryKind::LargeRequest
        } else {
            MemoryKind::Unknown
        };
    };
    let share = |bytes: u64| bytes as f64 / total as f64;
    let free = figures.free.unwrap_or(0);
    if share(request) >= HUGE_REQUEST {
        return MemoryKind::LargeRequest;
    }
    if figures.allowed.is_some() && free >= request {
        return MemoryKind::Limit;
    }

    // Waste counts only if the request would have succeeded without it.
    let wastes = [
        (MemoryKind::Fragmentation, unused(figures), MUCH_UNUSED),
        (MemoryKind::HeldForStreams, held(figures), MUCH_UNUSED),
        (MemoryKind::OutsideAllocator, outside(figures), MUCH_OUTSIDE),
    ];
    let wastes = wastes.into_iter().filter_map(|(kind, bytes, threshold)| {
        let bytes =
            bytes.filter(|bytes| share(*bytes) >= threshold && bytes.saturating_add(free) >= request)?;
        Some((kind, bytes))
    });
    match wastes.max_by_key(|(_, bytes)| *bytes) {
        Some((MemoryKind::OutsideAllocator, bytes)) if share(bytes) >= OTHER_PROCESS => {
            MemoryKind::OtherProcess
        }
        Some((kind, _)) => kind,
        None if share(request) >= LARGE_REQUEST => MemoryKind::LargeRequest,
        None if figures.allocated.is_some() => MemoryKind::Tensors,
        None => MemoryKind::Unknown,
    }
}
