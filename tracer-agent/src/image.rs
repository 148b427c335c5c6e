//! A library as the dynamic loader has laid it out in the job.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::{AtomicUsize, Ordering};
use core::{mem, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

use crate::loader::Handle;

const RTLD_DL_LINKMAP: c_int = 2;

/// Tags of the dynamic section.
mod tag {
    pub const END: i64 = 0;
    pub const CALL_RELOCATIONS_SIZE: i64 = 2;
    pub const STRINGS: i64 = 5;
    pub const SYMBOLS: i64 = 6;
    pub const RELOCATIONS: i64 = 7;
    pub const RELOCATIONS_SIZE: i64 = 8;
    pub const CALL_RELOCATIONS: i64 = 23;
}

/// The public start of `link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *mut c_char,
    dynamic: usize,
}

/// `Elf64_Dyn`.
#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: i64,
}

/// One word of a library's writable data, with the value that it had when it was read.
#[derive(Clone, Copy)]
pub struct Variable {
    pub address: usize,
    pub value: usize,
}

/// The segments of one loaded library. They stay valid, as no library that the agent has a handle of is ever unloaded.
#[derive(Clone, Copy)]
pub struct Image {
    /// What the loader has added to each address in the file.
    bias: usize,
    /// The address of its dynamic section.
    dynamic: usize,
    segments: &'static [Elf64_Phdr],
}

impl Image {
    pub fn of(handle: Handle) -> Option<Self> {
        unsafe extern "C" fn take_segments(
            library: *mut dl_phdr_info,
            _: usize,
            image: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes a library, and passes on the pointer that it is given below.
            let library = unsafe { &*library };
            // SAFETY: as above.
            let image = unsafe { &mut *image.cast::<Image>() };
            if library.dlpi_addr as usize == image.bias {
                // SAFETY: the loader keeps that many headers there for as long as the library is loaded.
                image.segments =
                    unsafe { slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
            }
            0
        }
        let mut map = ptr::null::<LinkMap>();
        // SAFETY: the handle is the loader's, and its entry is read only if it has given one.
        unsafe {
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            let map = map.as_ref()?;
            let mut image = Self {
                bias: map.bias,
                dynamic: map.dynamic,
                segments: &[],
            };
            libc::dl_iterate_phdr(Some(take_segments), (&raw mut image).cast());
            Some(image)
        }
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segment_at(libc::PT_LOAD, address).is_some()
    }

    /// Reads each word of the library's writable data.
    pub fn variables(&self) -> impl Iterator<Item = Variable> {
        const WORD: usize = size_of::<usize>();
        let writable_segments = self
            .segments
            .iter()
            .filter(|segment| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_W != 0);
        let word_indices = writable_segments.flat_map(|segment| {
            let start = self.bias + segment.p_vaddr as usize;
            start.div_ceil(WORD)..(start + segment.p_memsz as usize) / WORD
        });
        word_indices.map(|index| {
            let address = index * WORD;
            // SAFETY: the word is aligned, and inside a segment that is mapped and readable.
            let value = unsafe { (address as *const usize).read_volatile() };
            Variable { address, value }
        })
    }

    fn segment_at(&self, kind: u32, address: usize) -> Option<&Elf64_Phdr> {
        let offset = address.wrapping_sub(self.bias) as u64;
        self.segments
            .iter()
            .find(|segment| segment.p_type == kind && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz)
    }

    /// An entry of the dynamic section. glibc has turned those that are addresses into absolute ones.
    fn entry(&self, wanted: i64) -> Option<usize> {
        // SAFETY: the section goes on up to its last tag.
        let entries = (0..).map(|index| unsafe { &*(self.dynamic as *const Dynamic).add(index) });
        entries
            .take_while(|entry| entry.tag != tag::END)
            .find(|entry| entry.tag == wanted)
            .map(|entry| entry.value)
    }

    /// The address of a table that the dynamic section names, if it lies inside the library.
    fn table(&self, tag: i64) -> Option<usize> {
        self.entry(tag).filter(|address| self.contains(*address))
    }

    fn relocations(&self, table_tag: i64, size_tag: i64) -> &[Relocation] {
        if let Some(start) = self.table(table_tag)
            && let Some(size) = self.entry(size_tag)
        {
            // SAFETY: the loader has applied this very table.
            unsafe { slice::from_raw_parts(start as _, size / size_of::<Relocation>()) }
        } else {
            &[]
        }
    }

    /// Has this library, and no other, call `replacement` in place of the function `name`. Returns whether it will.
    ///
    /// # Safety
    /// `replacement` has that function's type.
    pub unsafe fn redirect_import(&self, name: &CStr, replacement: *const ()) -> bool {
        let Some(symbols) = self.table(tag::SYMBOLS) else {
            return false;
        };
        let Some(strings) = self.table(tag::STRINGS) else {
            return false;
        };
        // SAFETY: the loader has looked the symbol up by this name.
        let is_wanted = |relocation: &&Relocation| unsafe {
            let symbol = &*(symbols as *const Elf64_Sym).add(relocation.symbol as usize);
            CStr::from_ptr((strings + symbol.st_name as usize) as _) == name
        };
        let calls = self.relocations(tag::CALL_RELOCATIONS, tag::CALL_RELOCATIONS_SIZE);
        let others = self.relocations(tag::RELOCATIONS, tag::RELOCATIONS_SIZE);
        for relocation in calls.iter().chain(others).filter(is_wanted) {
            if !self.overwrite(self.bias + relocation.offset, replacement) {
                return false;
            }
        }
        true
    }

    /// A slot of the offset table may be on one of the whole pages that the loader has made read-only.
    fn overwrite(&self, slot: usize, function: *const ()) -> bool {
        // SAFETY: the call only reads a setting.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = slot & !(page_size - 1);
        let is_read_only = self
            .segment_at(libc::PT_GNU_RELRO, slot)
            .is_some_and(|relro| page + page_size <= self.bias + (relro.p_vaddr + relro.p_memsz) as usize);
        // SAFETY: the page holds only this library's data, and stays readable throughout.
        let protect = |rights| !is_read_only || unsafe { libc::mprotect(page as _, page_size, rights) } == 0;
        if !protect(libc::PROT_READ | libc::PROT_WRITE) {
            return false;
        }
        // SAFETY: the slot is aligned and now writable. Another thread calls either the old function or the new one.
        unsafe { AtomicUsize::from_ptr(slot as _) }.store(function as usize, Ordering::SeqCst);
        protect(libc::PROT_READ);
        true
    }
}

/// Takes the agent's name out of the loader's list, as debuggers pass over a library that has none.
///
/// The agent was loaded as `/proc/self/fd/N`. gdb would open its own descriptor of that number, and wait on it for ever.
pub fn hide_own_name() {
    let mut map = ptr::null::<LinkMap>();
    // SAFETY: both results go to locals. The name is the loader's own copy, on the heap, and one store empties it.
    unsafe {
        let mut symbol = mem::zeroed();
        libc::dladdr1(
            hide_own_name as *const c_void,
            &raw mut symbol,
            (&raw mut map).cast(),
            RTLD_DL_LINKMAP,
        );
        if let Some(map) = map.as_ref() {
            map.name.write_volatile(0);
        }
    }
}
