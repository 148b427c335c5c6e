//! The unwinding tables and the symbols of the job's files. The ranks of a host share them.

use std::collections::hash_map::Entry;
use std::os::fd::AsRawFd;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use blazesym::symbolize::source::{self, Source};
use blazesym::symbolize::{Input, Symbolizer};
use cpp_demangle::{DemangleOptions, Symbol};
use foldhash::HashMap;
use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindContext, UnwindSection, UnwindTableRow, Vendor,
};
use tracer_analysis::model::Name;

use crate::target::MappedFile;
use crate::target::elf::Elf;

pub struct Image {
    pub elf: Elf,
    /// `.eh_frame_hdr` and `.eh_frame`, each with its address.
    tables: Option<[(u64, Vec<u8>); 2]>,
}

struct Symbols(Symbolizer);

// SAFETY: the symbolizer's counted pointers are all inside it, and nothing that refers to them outlives the lock.
unsafe impl Send for Symbols {}

impl Image {
    pub fn of(file: &MappedFile) -> Option<Arc<Self>> {
        type Known = HashMap<([u64; 2], u64), Arc<Image>>;
        static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Entry::Vacant(place) = known.entry(file.identity()) {
            let elf = file.elf().ok()?;
            let tables = elf
                .section(".eh_frame_hdr")
                .zip(elf.section(".eh_frame"))
                .map(Into::into);
            place.insert(Arc::new(Self { elf, tables }));
        }
        known.get(&file.identity()).cloned()
    }

    /// How to find the caller's registers, at an address as it is in the file.
    pub fn rules(&self, address: u64) -> Option<UnwindTableRow<usize>> {
        let [(index_address, index), (frames_address, frames)] = self.tables.as_ref()?;
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(*index_address)
            .set_eh_frame(*frames_address);
        let index = EhFrameHdr::new(index, LittleEndian).parse(&bases, 8).ok()?;
        let (mut frames, mut context) = (EhFrame::new(frames, LittleEndian), UnwindContext::new());
        frames.set_vendor(if cfg!(target_arch = "aarch64") {
            Vendor::AArch64
        } else {
            Vendor::Default
        });
        let entry = index
            .table()?
            .fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset)
            .ok()?;
        entry
            .unwind_info_for_address(&frames, &bases, &mut context, address)
            .ok()
            .cloned()
    }

    /// With no parameters, which are most of a C++ name.
    pub fn function(&self, address: u64) -> Option<Name> {
        static SYMBOLS: LazyLock<Mutex<Symbols>> = LazyLock::new(|| {
            Mutex::new(Symbols(
                Symbolizer::builder()
                    .enable_auto_reload(false)
                    .enable_code_info(false)
                    .build(),
            ))
        });
        let mut file = source::Elf::new(format!("/proc/self/fd/{}", self.elf.file().as_raw_fd()));
        file.debug_syms = false;
        let symbols = SYMBOLS.lock().unwrap_or_else(PoisonError::into_inner);
        let name = symbols
            .0
            .symbolize_single(&Source::Elf(file), Input::VirtOffset(address))
            .ok()?
            .into_sym()?
            .name;
        let options = DemangleOptions::new().no_params().no_return_type();
        let name = name.split(['.', '@']).next().unwrap_or_default();
        let symbol = Some(name)
            .filter(|it| it.starts_with("_Z"))
            .and_then(|it| Symbol::new(it).ok());
        let readable = symbol.and_then(|it| it.demangle_with_options(&options).ok());
        Some(
            readable
                .as_deref()
                .map_or(name.into(), without_template_arguments),
        )
    }
}

fn without_template_arguments(name: &str) -> Name {
    let mut depth = 0u32;
    let is_outside = |c: &char| {
        let before = depth;
        depth = (depth + u32::from(*c == '<')).saturating_sub(u32::from(*c == '>'));
        before == 0 && depth == 0
    };
    name.chars().filter(is_outside).collect::<String>().into()
}
