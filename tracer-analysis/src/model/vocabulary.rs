//! The words for CANN's enumerations, and what the names of collectives and files say.

use super::Name;

/// `HcclDataType`, which MSPTI shares: name and bytes per element.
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

/// MSPTI's names for the runtime's copies that block.
pub const BLOCKING_COPIES: [&str; 3] = ["MemCopySync", "MemCopy2DSync", "MemcpyBatch"];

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

fn word(mut words: impl Iterator<Item = &'static str>, number: u32) -> Name {
    match words.nth(number as usize) {
        Some(word) if !word.is_empty() => word.into(),
        _ => format!("unknown ({number})").into(),
    }
}

pub fn data_type(number: u32) -> Name {
    word(DATA_TYPES.iter().map(|(name, _)| *name), number)
}

/// The number of a type, by our word for it.
pub fn data_type_number(word: &str) -> Option<u32> {
    DATA_TYPES
        .iter()
        .zip(0..)
        .find(|((name, size), _)| *size > 0 && *name == word)
        .map(|(_, number)| number)
}

/// The size of `count` elements, if the type is known.
pub fn data_bytes(data_type: u32, count: u64) -> Option<u64> {
    DATA_TYPES
        .get(data_type as usize)
        .filter(|(_, size)| *size > 0)
        .and_then(|(_, size)| count.checked_mul(*size))
}

pub fn reduce_op(number: u32) -> Name {
    word(["sum", "product", "max", "min"].into_iter(), number)
}

pub fn acl_copy_kind(number: u32) -> Name {
    word(COPY_KINDS.into_iter().chain(FURTHER_ACL_COPY_KINDS), number)
}

pub fn runtime_copy_kind(number: u32) -> Name {
    word(COPY_KINDS.into_iter().chain(FURTHER_RUNTIME_COPY_KINDS), number)
}

/// What kind of collective it is, such as `allReduce`, from any tool's name for it.
pub fn operation(collective: &str) -> &str {
    const KNOWN: [&str; 10] = [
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
    match collective
        .strip_prefix("hcom_")
        .or(collective.strip_prefix("Hccl"))
    {
        Some(rest) => rest.split('_').next().unwrap_or(rest),
        None => {
            let words = || collective.split(|c: char| !c.is_ascii_alphanumeric());
            KNOWN
                .into_iter()
                .find(|it| words().any(|word| word.eq_ignore_ascii_case(it)))
                .unwrap_or(collective)
        }
    }
}

const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];

/// A Python file's path from its package on, or else its last two parts.
pub fn short_path(path: &str) -> &str {
    let in_package = PACKAGE_FOLDERS
        .iter()
        .find_map(|folder| Some(path.rsplit_once(folder)?.1));
    in_package.unwrap_or_else(|| {
        path.rmatch_indices('/')
            .nth(1)
            .map_or(path, |(at, _)| &path[at + 1..])
    })
}

/// Whether a Python file is of Python itself or of a framework, so that nobody would look for a fault in it.
pub fn is_library(path: &str) -> bool {
    let is_packaged = PACKAGE_FOLDERS.iter().any(|folder| path.contains(folder));
    let inner = if is_packaged { short_path(path) } else { path };
    [
        "torch/",
        "torch_npu/",
        "mindspore/",
        "numpy/",
        "<frozen",
        "<built-in",
        "<npu-trace>",
    ]
    .iter()
    .any(|it| inner.starts_with(it))
        || (!is_packaged && path.contains("/lib/python3"))
}
