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

/// It stays valid, as no library that the agent has a handle of is ever unloaded.
#[derive(Clone, Copy)]
pub struct Image {
    bias: usize,
    /// The address of its dynamic section.
    dynamic: usize,
    segments: &'static [Elf64_Phdr],
}

impl Image {
    pub fn of(handle: Handle) -> Option<Self> {
        unsafe extern "C" fn compare(library: *mut dl_phdr_info, _: usize, image: *mut c_void) -> c_int {
            // SAFETY: the loader describes a library, and passes on the pointer that it is given below.
            let (library, image) = unsafe { (&*library, &mut *image.cast::<Image>()) };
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
            libc::dl_iterate_phdr(Some(compare), (&raw mut image).cast());
            Some(image)
        }
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segment_at(libc::PT_LOAD, address).is_some()
    }

    /// The address and the present value of each word of its writable data.
    pub fn variables(&self) -> impl Iterator<Item = (*const usize, usize)> {
        const WORD: usize = size_of::<usize>();
        let data = self
            .segments
            .iter()
            .filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W != 0);
        let words = data.flat_map(|segment| {
            let start = self.bias + segment.p_vaddr as usize;
            start.div_ceil(WORD)..(start + segment.p_memsz as usize) / WORD
        });
        // SAFETY: the word is aligned, and inside a segment that is mapped and readable.
        words
            .map(|index| (index * WORD) as *const usize)
            .map(|word| (word, unsafe { word.read_volatile() }))
    }

    fn segment_at(&self, kind: u32, address: usize) -> Option<&Elf64_Phdr> {
        let offset = address.wrapping_sub(self.bias) as u64;
        self.segments
            .iter()
            .find(|it| it.p_type == kind && offset.wrapping_sub(it.p_vaddr) < it.p_memsz)
    }

    /// An entry of the dynamic section. glibc has turned those that are addresses into absolute ones.
    fn entry(&self, wanted: i64) -> Option<usize> {
        // SAFETY: the section goes on up to its last tag.
        let entries = (0..).map(|index| unsafe { &*(self.dynamic as *const Dynamic).add(index) });
        entries
            .take_while(|it| it.tag != tag::END)
            .find(|it| it.tag == wanted)
            .map(|it| it.value)
    }

    fn relocations(&self, start: i64, size: i64) -> &[Relocation] {
        match (
            self.entry(start).filter(|it| self.contains(*it)),
            self.entry(size),
        ) {
            // SAFETY: the loader has applied this very table.
            (Some(start), Some(size)) => unsafe {
                slice::from_raw_parts(start as _, size / size_of::<Relocation>())
            },
            _ => &[],
        }
    }

    /// Has this library, and no other, call `replacement` in place of the function `name`. Returns whether it will.
    ///
    /// # Safety
    /// `replacement` has that function's type.
    pub unsafe fn redirect_import(&self, name: &CStr, replacement: *const ()) -> bool {
        let table = |tag| self.entry(tag).filter(|it| self.contains(*it));
        let (Some(symbols), Some(strings)) = (table(tag::SYMBOLS), table(tag::STRINGS)) else {
            return false;
        };
        // SAFETY: the loader has looked the symbol up by this name.
        let is_wanted = |relocation: &&Relocation| unsafe {
            let symbol = &*(symbols as *const Elf64_Sym).add(relocation.symbol as usize);
            CStr::from_ptr((strings + symbol.st_name as usize) as _) == name
        };
        let calls = self.relocations(tag::CALL_RELOCATIONS, tag::CALL_RELOCATIONS_SIZE);
        let others = self.relocations(tag::RELOCATIONS, tag::RELOCATIONS_SIZE);
        calls
            .iter()
            .chain(others)
            .filter(is_wanted)
            .all(|it| self.overwrite(self.bias + it.offset, replacement))
    }

    /// A slot of the offset table may be on one of the whole pages that the loader has made read-only.
    fn overwrite(&self, slot: usize, function: *const ()) -> bool {
        // SAFETY: the call only reads a figure.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = slot & !(page_size - 1);
        let is_read_only = self
            .segment_at(libc::PT_GNU_RELRO, slot)
            .is_some_and(|it| page + page_size <= self.bias + (it.p_vaddr + it.p_memsz) as usize);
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
/// It was loaded as `/proc/self/fd/N`. gdb would open its own descriptor of that number, and wait on it for ever.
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
