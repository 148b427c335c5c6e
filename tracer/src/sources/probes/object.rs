//! The BPF object that is embedded in this binary, and its maps.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use aya::maps;
use aya::{Ebpf, EbpfLoader};
use log::Level;
use zerocopy::{Immutable, IntoBytes};

#[cfg(target_arch = "x86_64")]
pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/aarch64.o");

/// The names of the two BPF programs: for a probe on an instruction, and for a return probe.
pub const PROGRAMS: [&str; 2] = ["instruction", "function_return"];
/// The size of the ring buffer. It holds about 30,000 hits: a tenth of a second of the busiest job at level 2.
pub const RING_BYTES: u32 = 4 << 20;

/// Creates the object's maps. Its programs are not loaded yet.
pub fn load_object(is_logging: bool) -> Result<Ebpf> {
    // Making a loader parses the kernel's type information, which is slow and of no use here. So it is done once.
    static LOADER: Mutex<Option<EbpfLoader>> = Mutex::new(None);
    let log_level: &u8 = if is_logging { &(Level::Debug as u8) } else { &0 };
    let mut loader = LOADER.lock().unwrap_or_else(PoisonError::into_inner);
    let loader = loader.get_or_insert_with(EbpfLoader::new).btf(None);
    Ok(loader
        .override_global(aya_log::LEVEL, log_level, true)
        .map_max_entries("HITS", RING_BYTES)
        .load(OBJECT)?)
}

/// A map's value, in the form that aya takes without a further unsafe promise.
pub fn bytes_of<const N: usize>(value: impl IntoBytes + Immutable) -> [u8; N] {
    std::array::from_fn(|index| value.as_bytes()[index])
}

pub fn take_map<M: TryFrom<maps::Map, Error = maps::MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    Ok(ebpf
        .take_map(name)
        .with_context(|| format!("the BPF object has no map {name}"))?
        .try_into()?)
}
