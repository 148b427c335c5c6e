//! The unwinding tables and the symbols of the job's files. The ranks of a host share them.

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

use crate::target::elf::{Elf, Section};
use crate::target::{FileId, MappedFile};

/// One of the job's ELF files, ready for unwinding and for naming functions.
pub struct Image {
    pub elf: Elf,
    tables: Option<UnwindTables>,
}

/// The two sections that say how to find a function's caller.
struct UnwindTables {
    /// `.eh_frame_hdr`.
    index: Section,
    /// `.eh_frame`.
    frames: Section,
}

/// A symbolizer that can be kept in a static, behind a lock.
struct SharedSymbolizer(Symbolizer);

// SAFETY: the symbolizer's counted pointers are all inside it, and nothing that refers to them outlives the lock.
unsafe impl Send for SharedSymbolizer {}

static SYMBOLIZER: LazyLock<Mutex<SharedSymbolizer>> = LazyLock::new(|| {
    let builder = Symbolizer::builder()
        .enable_auto_reload(false)
        .enable_code_info(false);
    Mutex::new(SharedSymbolizer(builder.build()))
});

impl Image {
    /// Reads the file the first time that any capture asks for it.
    pub fn of(file: &MappedFile) -> Option<Arc<Self>> {
        static CACHE: LazyLock<Mutex<HashMap<FileId, Arc<Image>>>> = LazyLock::new(Mutex::default);
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(image) = cache.get(&file.identity()) {
            return Some(image.clone());
        }
        let elf = file.elf().ok()?;
        let tables = elf
            .section(".eh_frame_hdr")
            .zip(elf.section(".eh_frame"))
            .map(|(index, frames)| UnwindTables { index, frames });
        let image = Arc::new(Self { elf, tables });
        cache.insert(file.identity(), image.clone());
        Some(image)
    }

    /// How to find the caller's registers, at an address as it is in the file.
    pub fn rules(&self, address: u64) -> Option<UnwindTableRow<usize>> {
        let UnwindTables { index, frames } = self.tables.as_ref()?;
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(index.address)
            .set_eh_frame(frames.address);
        let index = EhFrameHdr::new(&index.bytes, LittleEndian)
            .parse(&bases, 8)
            .ok()?;
        let mut frames = EhFrame::new(&frames.bytes, LittleEndian);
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
            .unwind_info_for_address(&frames, &bases, &mut UnwindContext::new(), address)
            .ok()
            .cloned()
    }

    /// The name of the function at an address, without its parameters, which are most of a C++ name.
    pub fn function(&self, address: u64) -> Option<Name> {
        let mut file = source::Elf::new(format!("/proc/self/fd/{}", self.elf.file().as_raw_fd()));
        file.debug_syms = false;
        let shared = SYMBOLIZER.lock().unwrap_or_else(PoisonError::into_inner);
        let SharedSymbolizer(symbolizer) = &*shared;
        let symbol = symbolizer
            .symbolize_single(&Source::Elf(file), Input::VirtOffset(address))
            .ok()?
            .into_sym()?;
        // A suffix such as `.cold` or `@GLIBC_2.17` is not part of the name.
        let name = symbol.name.split(['.', '@']).next().unwrap_or_default();
        Some(demangle(name).unwrap_or_else(|| name.into()))
    }
}

/// Returns `None` unless the name is a mangled C++ name.
fn demangle(name: &str) -> Option<Name> {
    if !name.starts_with("_Z") {
        return None;
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    let readable = Symbol::new(name).ok()?.demangle_with_options(&options).ok()?;
    Some(without_template_arguments(&readable))
}

fn without_template_arguments(name: &str) -> Name {
    let mut depth = 0u32;
    let mut outside = String::new();
    for character in name.chars() {
        match character {
            '<' => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => outside.push(character),
            _ => {}
        }
    }
    outside.into()
}
