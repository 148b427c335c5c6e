//! The vendor's spelling of communicators, collectives, cores and types.

use crate::model::{Slice, key, vocabulary};

/// Each kernel type of MSPTI's, which the model uses, and the profiler's name for the core that runs it.
const CORES: [(&str, &str); 5] = [
    ("KERNEL_AICORE", "AI_CORE"),
    ("KERNEL_AIVEC", "AI_VECTOR_CORE"),
    ("KERNEL_AICPU", "AI_CPU"),
    ("KERNEL_MIX_AIC", "MIX_AIC"),
    ("KERNEL_MIX_AIV", "MIX_AIV"),
];

/// What stands between the inputs of an operator in a timeline.
pub(crate) const INPUT_SEPARATOR: &str = ";\r\n";

/// What a name like `hcom_allReduce__586_2_1` says about a collective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CollectiveName<'a> {
    /// The last three digits of the communicator's hash.
    pub hash_digits: &'a str,
    /// The collective's number within its communicator.
    pub index: i64,
}

impl<'a> CollectiveName<'a> {
    /// Returns `None` for a name that has no such numbers.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (_, numbers) = name.split_once("__")?;
        let mut numbers = numbers.split('_');
        let hash_digits = numbers.next().filter(|digits| digits.parse::<u16>().is_ok())?;
        let index = numbers.next()?.parse().ok()?;
        Some(Self { hash_digits, index })
    }
}

/// The number by which the vendor's files know a communicator. One that was imported as `group NUMBER` keeps that.
pub fn group_hash(communicator: &str) -> u64 {
    if let Some(digits) = communicator.strip_prefix("group ")
        && let Ok(number) = digits.parse()
    {
        return number;
    }
    let hash_with = |factor: u32| {
        communicator.bytes().fold(0u32, |hash, byte| {
            hash.wrapping_mul(factor).wrapping_add(byte.into())
        })
    };
    u64::from(hash_with(29)) << 32 | u64::from(hash_with(131))
}

/// Whether an entry of a communication matrix repeats one collective of the entry that ends in `-total`.
pub(crate) fn is_sample(entry: &str) -> bool {
    ["-top", "-middle", "-bottom"]
        .iter()
        .any(|sample| entry.contains(sample))
}

/// A list of types such as `fp16;bf16`, as a kernel table has them.
pub(crate) fn kernel_data_types(types: &str) -> String {
    let spelled = types.split(';').map(|data_type| match data_type {
        "fp32" => "FLOAT".into(),
        "fp16" => "FLOAT16".into(),
        "fp64" => "DOUBLE".into(),
        "bf16" => "DT_BF16".into(),
        other => other.to_uppercase(),
    });
    spelled.collect::<Vec<_>>().join(";")
}

/// The same list as torch's profilers write it on an operator.
pub(crate) fn operator_data_types(types: &str) -> String {
    let spelled = types.split(';').map(|data_type| match data_type {
        "fp32" => "float",
        "fp16" => "c10::Half",
        "fp64" => "double",
        "bf16" => "c10::BFloat16",
        "int32" => "int",
        "int64" => "long int",
        other => other,
    });
    spelled.collect::<Vec<_>>().join(INPUT_SEPARATOR)
}

/// Whether the name is that of a collective, and not of a kernel.
pub(crate) fn is_collective(name: &str) -> bool {
    name.starts_with("hcom_")
        || name.starts_with("Hcom")
        || (name.starts_with("hcom") && CollectiveName::parse(name).is_some())
}

/// MSPTI's kernel type for one of the profiler's cores. An unknown name stays as it is.
pub(crate) fn kernel_type(core: &str) -> &str {
    let known = CORES.iter().find(|(_, known_core)| *known_core == core);
    known.map_or(core, |(kernel_type, _)| kernel_type)
}

/// The profiler's core for one of MSPTI's kernel types. An unknown name stays as it is.
pub(crate) fn core(kernel_type: &str) -> &str {
    let known = CORES.iter().find(|(known_type, _)| *known_type == kernel_type);
    known.map_or(kernel_type, |(_, core)| core)
}

pub(crate) fn is_computing_core(core: &str) -> bool {
    core.starts_with("KERNEL_")
        || core.starts_with("DSA")
        || CORES.iter().any(|(_, known_core)| *known_core == core)
}

pub(crate) fn is_communicating_core(core: &str) -> bool {
    matches!(core, "HCCL" | "COMMUNICATION" | "HCCL_AI_CPU")
}

/// The vendor's name for one of our data types, such as `BFP16` for `bf16`.
pub fn vendor_data_type(data_type: &str) -> String {
    data_type.to_ascii_uppercase().replace("BF16", "BFP16")
}

/// Gives a collective its count and its data type, and with both its size in bytes. The type is in the vendor's spelling.
pub(crate) fn set_size(slice: &mut Slice, data_type: Option<&str>, count: Option<u64>) {
    if let Some(count) = count {
        slice.set(key::COUNT, count);
    }
    let our_name = data_type.map(|name| name.to_ascii_lowercase().replace("bfp16", "bf16"));
    let Some(type_number) = our_name.as_deref().and_then(vocabulary::data_type_number) else {
        return;
    };
    slice.set(key::DATA_TYPE, vocabulary::data_type(type_number));
    if let Some(bytes) = count.and_then(|count| vocabulary::data_bytes(type_number, count)) {
        slice.set(key::BYTES, bytes);
    }
}

/// A host's name as it stands in the name of an exported folder.
pub(crate) fn host_in_folder_name(host: &str) -> String {
    host.replace(|character: char| !character.is_ascii_alphanumeric(), "-")
}

/// Trims a cell or a string. Returns `None` if it is empty, or says that there is no value.
pub(crate) fn known_value(text: &str) -> Option<&str> {
    Some(text.trim_ascii()).filter(|text| !matches!(*text, "" | "N/A" | "#N/A" | "NA"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collectives_name_gives_its_group_and_index_in_old_files_too() {
        let parts = |name| CollectiveName::parse(name).map(|name| (name.hash_digits, name.index));
        assert_eq!(parts("hcom_allReduce__086_12_1"), Some(("086", 12)));
        assert_eq!(parts("hcom_broadcast__483_0"), Some(("483", 0)));
        assert_eq!(parts("hcom_allReduce_"), None);
    }
}
