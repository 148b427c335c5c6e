//! The names of the values of CANN's enumerations, and what the names of collectives and Python files say.

use super::name::Name;

/// `HcclDataType`, which MSPTI uses too. By number, each type's name and bytes per element.
const DATA_TYPES: [(&str, u64); 18] = [
    ("int8", 1),
    ("int16", 2),
    ("int32", 4),
    ("fp16", 2),
    ("fp32", 4),
    ("int64", 8),
    ("uint64", 8),
    ("uint8", 1),
    ("uint16", 2),
    ("uint32", 4),
    ("fp64", 8),
    ("bf16", 2),
    ("int128", 16),
    ("", 0),
    ("hif8", 1),
    ("fp8e4m3", 1),
    ("fp8e5m2", 1),
    ("fp8e8m0", 1),
];

/// MSPTI's names for the runtime's copies that block the host.
pub const BLOCKING_COPIES: [&str; 3] = ["MemCopySync", "MemCopy2DSync", "MemcpyBatch"];

/// The first kinds of copy, which ACL and the runtime number alike.
const COPY_KINDS: [&str; 4] = [
    "host to host",
    "host to device",
    "device to host",
    "device to device",
];
const FURTHER_ACL_COPY_KINDS: [&str; 4] = [
    "default",
    "host to device, buffered",
    "within a device",
    "between devices",
];
const FURTHER_RUNTIME_COPY_KINDS: [&str; 5] = [
    "managed",
    "device to device, by address",
    "host to device, ex",
    "device to host, ex",
    "default",
];

/// The operations that are recognised in the name of another library's collective, such as an NCCL kernel.
const OPERATIONS: [&str; 10] = [
    "allReduce",
    "allGather",
    "reduceScatter",
    "alltoall",
    "broadcast",
    "sendRecv",
    "reduce",
    "scatter",
    "send",
    "recv",
];

/// How torch's names for collectives begin, once their underscores are removed, and the operation of each.
const TORCH_OPERATIONS: [(&str, &str); 12] = [
    ("alltoallv", "alltoallv"),
    ("alltoall", "alltoall"),
    ("allreduce", "allReduce"),
    ("barrier", "allReduce"),
    ("allgather", "allGather"),
    ("reducescatter", "reduceScatter"),
    ("broadcast", "broadcast"),
    ("reduce", "reduce"),
    ("gather", "gather"),
    ("scatter", "scatter"),
    ("send", "send"),
    ("recv", "recv"),
];

const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];
/// How the path of a file starts if it belongs to a framework, to the interpreter or to npu-trace.
const LIBRARY_PREFIXES: [&str; 11] = [
    "torch/",
    "torch_npu/",
    "mindspore/",
    "numpy/",
    "ray/",
    "uvloop/",
    "vllm/distributed/",
    "zmq/",
    "<frozen",
    "<built-in",
    "<npu-trace>",
];

/// The name of the value `number` of an enumeration whose names are given in order.
fn value_name(mut names: impl Iterator<Item = &'static str>, number: u32) -> Name {
    match names.nth(number as usize) {
        Some(name) if !name.is_empty() => name.into(),
        _ => format!("unknown ({number})").into(),
    }
}

/// The name of an `HcclDataType`.
pub fn data_type(number: u32) -> Name {
    value_name(DATA_TYPES.iter().map(|(name, _)| *name), number)
}

/// The `HcclDataType` that has this name. It is the inverse of [`data_type`].
pub fn data_type_number(name: &str) -> Option<u32> {
    DATA_TYPES
        .iter()
        .position(|&(known, size)| size > 0 && known == name)
        .map(|number| number as u32)
}

/// The size of `count` elements, if the type is known.
pub fn data_bytes(data_type: u32, count: u64) -> Option<u64> {
    let &(_, size) = DATA_TYPES.get(data_type as usize)?;
    count.checked_mul(size).filter(|_| size > 0)
}

/// The name of an `HcclReduceOp`.
pub fn reduce_op(number: u32) -> Name {
    value_name(["sum", "product", "max", "min"].into_iter(), number)
}

/// The name of an `aclrtMemcpyKind`.
pub fn acl_copy_kind(number: u32) -> Name {
    value_name(COPY_KINDS.into_iter().chain(FURTHER_ACL_COPY_KINDS), number)
}

/// The name of an `rtMemcpyKind_t`.
pub fn runtime_copy_kind(number: u32) -> Name {
    value_name(COPY_KINDS.into_iter().chain(FURTHER_RUNTIME_COPY_KINDS), number)
}

/// The operation of a collective, such as `allReduce`, from any tool's name for the collective.
pub fn operation(collective: &str) -> &str {
    if let Some(rest) = collective
        .strip_prefix("hcom_")
        .or(collective.strip_prefix("Hccl"))
    {
        return rest.split('_').next().unwrap_or(rest);
    }
    let is_in_name = |operation: &&str| {
        collective
            .split(|character: char| !character.is_ascii_alphanumeric())
            .any(|word| word.eq_ignore_ascii_case(operation))
    };
    let known = OPERATIONS.into_iter().find(is_in_name);
    known.unwrap_or_else(|| without_numbers(collective))
}

/// The vendor's profiler ends a collective's name with numbers, as in `AllreduceAicpuKernel_586_2_1`.
fn without_numbers(mut name: &str) -> &str {
    while let Some((start, last)) = name.rsplit_once('_')
        && !start.is_empty()
        && last.bytes().all(|byte| byte.is_ascii_digit())
    {
        name = start;
    }
    name
}

/// The operation of an NCCL kernel whose own name does not give it, from torch's name for the call.
///
/// NCCL runs all-to-all, gather, scatter, send and receive as `SendRecv`. RCCL has one kernel for everything.
pub fn hidden_operation(kernel: &str, torch_name: &str) -> Option<&'static str> {
    let shown = operation(kernel);
    if shown != "sendRecv" && OPERATIONS.contains(&shown) {
        return None;
    }
    let call = torch_name.trim_start_matches("c10d::").replace('_', "");
    let known = TORCH_OPERATIONS.iter().find(|(start, _)| call.starts_with(start));
    let batch = (call == "coalesced").then_some("sendRecv");
    known.map(|(_, operation)| *operation).or(batch)
}

/// A Python file's path from its package on, or else the last two parts of the path.
pub fn short_path(path: &str) -> &str {
    if let Some((_, in_package)) = PACKAGE_FOLDERS.iter().find_map(|folder| path.rsplit_once(folder)) {
        return in_package;
    }
    match path.rmatch_indices('/').nth(1) {
        Some((slash, _)) => &path[slash + 1..],
        None => path,
    }
}

/// Whether a Python file belongs to Python itself or to a framework, where users do not look for their faults.
pub fn is_library(path: &str) -> bool {
    let is_packaged = PACKAGE_FOLDERS.iter().any(|folder| path.contains(folder));
    let inner_path = if is_packaged { short_path(path) } else { path };
    LIBRARY_PREFIXES
        .iter()
        .any(|prefix| inner_path.starts_with(prefix))
        || (!is_packaged && path.contains("/lib/python3"))
}
