//! The vendor's spelling of communicators, collectives, cores and types.

use crate::model::{Slice, key, vocabulary};

/// How its files know a communicator. One that was imported under that number keeps it.
pub fn group_hash(communicator: &str) -> u64 {
    let fold = |factor: u32| {
        communicator.bytes().fold(0u32, |hash, byte| {
            hash.wrapping_mul(factor).wrapping_add(byte.into())
        })
    };
    let number = communicator
        .strip_prefix("group ")
        .and_then(|digits| digits.parse().ok());
    number.unwrap_or(u64::from(fold(29)) << 32 | u64::from(fold(131)))
}

/// The last digits of the communicator's hash, and the index, in a name like `hcom_allReduce__586_2_1`.
pub fn collective_parts(name: &str) -> Option<(&str, i64)> {
    let mut numbers = name.split_once("__")?.1.split('_');
    let digits = numbers.next().filter(|digits| digits.parse::<u16>().is_ok())?;
    Some((digits, numbers.next()?.parse().ok()?))
}

pub fn is_collective(name: &str) -> bool {
    name.starts_with("hcom_")
        || name.starts_with("Hcom")
        || collective_parts(name).is_some() && name.starts_with("hcom")
}

/// Our words for cores are MSPTI's.
const CORES: [(&str, &str); 5] = [
    ("KERNEL_AICORE", "AI_CORE"),
    ("KERNEL_AIVEC", "AI_VECTOR_CORE"),
    ("KERNEL_AICPU", "AI_CPU"),
    ("KERNEL_MIX_AIC", "MIX_AIC"),
    ("KERNEL_MIX_AIV", "MIX_AIV"),
];

pub fn kernel_type(core: &str) -> &str {
    CORES
        .iter()
        .find(|(_, theirs)| *theirs == core)
        .map_or(core, |(ours, _)| ours)
}

pub fn core(kernel_type: &str) -> &str {
    CORES
        .iter()
        .find(|(ours, _)| *ours == kernel_type)
        .map_or(kernel_type, |(_, theirs)| theirs)
}

pub fn is_computing_core(core: &str) -> bool {
    core.starts_with("KERNEL_") || core.starts_with("DSA") || CORES.iter().any(|(_, theirs)| *theirs == core)
}

pub fn is_communicating_core(core: &str) -> bool {
    matches!(core, "HCCL" | "COMMUNICATION" | "HCCL_AI_CPU")
}

pub fn data_type_word(ours: &str) -> String {
    ours.to_ascii_uppercase().replace("BF16", "BFP16")
}

/// Gives a collective its count, and with a known type its size.
pub fn set_size(slice: &mut Slice, data_type: Option<&str>, count: Option<u64>) {
    let word = data_type.map(|word| word.to_ascii_lowercase().replace("bfp16", "bf16"));
    let number = word.as_deref().and_then(vocabulary::data_type_number);
    count.into_iter().for_each(|count| slice.set(key::COUNT, count));
    number
        .into_iter()
        .for_each(|number| slice.set(key::DATA_TYPE, vocabulary::data_type(number)));
    let bytes = number
        .zip(count)
        .and_then(|(number, count)| vocabulary::data_bytes(number, count));
    bytes.into_iter().for_each(|bytes| slice.set(key::BYTES, bytes));
}

/// A cell or a string that says something.
pub fn known(text: &str) -> Option<&str> {
    Some(text.trim_ascii()).filter(|text| !matches!(*text, "" | "N/A" | "#N/A" | "NA"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collectives_name_gives_its_group_and_index_in_old_files_too() {
        assert_eq!(collective_parts("hcom_allReduce__086_12_1"), Some(("086", 12)));
        assert_eq!(collective_parts("hcom_broadcast__483_0"), Some(("483", 0)));
        assert_eq!(collective_parts("hcom_allReduce_"), None);
    }
}
