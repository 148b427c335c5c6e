//! Symbols and code from one of the job's ELF files.
//!
//! The file is read in pieces and never mapped: libtorch's tables alone are tens of megabytes, and the job could
//! truncate a mapped file under us.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};
use memchr::memmem::Finder;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::{LittleEndian as LE, Pod};

/// How much of the file is in memory at a time.
const CHUNK_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 4096;
/// Bounds the work that one table of a hostile file can cause.
const MAX_TABLE_BYTES: u64 = 2 << 30;
const MAX_SECTION_BYTES: u64 = 256 << 20;
const MAX_CANDIDATES: usize = 1 << 16;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// Enough for the first instructions of a function whose symbol has no size.
const UNSIZED_FUNCTION_BYTES: u64 = 32;
const SYMBOL_BYTES: u64 = size_of::<Sym64<LE>>() as u64;
/// The bit of a version entry that marks a symbol as not the default version.
const HIDDEN_VERSION: u16 = 0x8000;

/// An open ELF file, of which only the headers are in memory.
pub struct Elf {
    file: File,
    segments: Vec<Segment>,
    sections: Vec<SectionHeader64<LE>>,
    /// Which section holds the sections' names.
    section_names: usize,
}

/// A loaded, executable part of the file.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: u64,
    pub offset: u64,
    size: u64,
}

/// A copy of one section of the file.
pub struct Section {
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// A function or variable that the file defines.
#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: String,
    /// The address in the file, before the library is moved to where it is loaded.
    pub address: u64,
    pub size: u64,
    is_function: bool,
}

/// The two symbol tables of an ELF file.
#[derive(Clone, Copy, PartialEq)]
enum SymbolTable {
    Exported,
    /// All symbols, also local ones. A stripped file has no such table.
    Full,
}

/// A name in a string table that matches at least one pattern.
struct MatchedName {
    name: String,
    /// The indices of the patterns that it matches.
    patterns: Vec<usize>,
}

impl Elf {
    pub fn read(file: File) -> Result<Self> {
        Self::read_for(file, std::env::consts::ARCH)
    }

    /// `architecture` is `aarch64` or `x86_64`.
    pub fn read_for(file: File, architecture: &str) -> Result<Self> {
        let header: FileHeader64<LE> = read_array(&file, 0, 1)?[0];
        let machine = if architecture == "aarch64" {
            elf::EM_AARCH64
        } else {
            elf::EM_X86_64
        };
        let ident = header.e_ident;
        ensure!(
            ident.magic == elf::ELFMAG
                && ident.class == elf::ELFCLASS64
                && header.e_machine.get(LE) == machine,
            "it is not a 64-bit ELF file for this machine"
        );
        let programs: Vec<ProgramHeader64<LE>> =
            read_array(&file, header.e_phoff.get(LE), header.e_phnum.get(LE).into())?;
        let segments = programs
            .iter()
            .filter(|program| {
                program.p_type.get(LE) == elf::PT_LOAD && program.p_flags.get(LE).contains(elf::PF_X)
            })
            .map(|program| Segment {
                address: program.p_vaddr.get(LE),
                offset: program.p_offset.get(LE),
                size: program.p_filesz.get(LE),
            })
            .collect();
        let sections = read_array(&file, header.e_shoff.get(LE), header.e_shnum.get(LE).into())?;
        Ok(Self {
            file,
            segments,
            sections,
            section_names: header.e_shstrndx.get(LE).0.into(),
        })
    }

    pub fn code_segment(&self) -> Option<Segment> {
        self.segments.first().copied()
    }

    /// The file offset of the code at a symbol's address, which is what a uprobe is placed by.
    pub fn code_offset(&self, address: u64) -> Option<u64> {
        let segment = self
            .segments
            .iter()
            .find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
        segment.offset.checked_add(address - segment.address)
    }

    /// The address of the code at a file offset: the reverse of [`Self::code_offset`].
    pub fn code_address(&self, offset: u64) -> Option<u64> {
        let segment = self
            .segments
            .iter()
            .find(|segment| offset.wrapping_sub(segment.offset) < segment.size)?;
        segment.address.checked_add(offset - segment.offset)
    }

    pub fn section(&self, name: &str) -> Option<Section> {
        let names = self.section_content(self.sections.get(self.section_names)?)?;
        let wanted = format!("{name}\0");
        let section = self.sections.iter().find(|section| {
            let from_name = names.get(section.sh_name.get(LE) as usize..);
            from_name.is_some_and(|text| text.starts_with(wanted.as_bytes()))
        })?;
        Some(Section {
            address: section.sh_addr.get(LE),
            bytes: self.section_content(section)?,
        })
    }

    fn section_content(&self, section: &SectionHeader64<LE>) -> Option<Vec<u8>> {
        let size = section.sh_size.get(LE);
        if size > MAX_SECTION_BYTES {
            return None;
        }
        let mut bytes = vec![0; size as usize];
        self.file
            .read_exact_at(&mut bytes, section.sh_offset.get(LE))
            .ok()?;
        Some(bytes)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// A function's instructions. A symbol without a size gives enough for its first ones.
    pub fn code(&self, function: &Symbol) -> Option<Vec<u8>> {
        let size = if function.size == 0 {
            UNSIZED_FUNCTION_BYTES
        } else {
            function.size.min(MAX_FUNCTION_BYTES)
        };
        read_array(&self.file, self.code_offset(function.address)?, size).ok()
    }

    /// An exported function or variable, in its default version.
    pub fn export(&self, name: &str) -> Option<Symbol> {
        self.search(SymbolTable::Exported, &[name]).ok()?.pop()?.pop()
    }

    /// For each pattern, the functions that it matches: exported ones if there are any, else local ones.
    /// A pattern is a name, or a prefix and `*`.
    pub fn functions(&self, patterns: &[&str]) -> Result<Vec<Vec<Symbol>>> {
        // The ranks of a host have the same files, and libtorch's tables take a tenth of a second to search.
        static CACHE: Mutex<BTreeMap<String, Vec<Vec<Symbol>>>> = Mutex::new(BTreeMap::new());
        let file = self.file.metadata()?;
        let file_version = (
            file.dev(),
            file.ino(),
            file.len(),
            file.ctime(),
            file.ctime_nsec(),
        );
        let key = format!("{file_version:?} {patterns:?}");
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match cache.entry(key) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(self.search_functions(patterns)?).clone(),
        })
    }

    fn search_functions(&self, patterns: &[&str]) -> Result<Vec<Vec<Symbol>>> {
        let mut found = self.search(SymbolTable::Exported, patterns)?;
        let unmatched: Vec<usize> = (0..patterns.len())
            .filter(|&index| found[index].is_empty())
            .collect();
        let unmatched_patterns: Vec<&str> = unmatched.iter().map(|&index| patterns[index]).collect();
        let local = self.search(SymbolTable::Full, &unmatched_patterns)?;
        for (index, symbols) in unmatched.into_iter().zip(local) {
            found[index] = symbols;
        }
        for symbols in &mut found {
            // The compiler's split-off parts (`.cold`, `.part.0`) share the prefix, but are not entered by a call.
            symbols.retain(|symbol| symbol.is_function && !symbol.name.contains('.'));
            symbols.sort_by_key(|symbol| symbol.address);
            symbols.dedup_by_key(|symbol| symbol.address);
        }
        Ok(found)
    }

    /// Whether these bytes occur anywhere in the file.
    pub fn mentions(&self, text: &str) -> bool {
        let finder = Finder::new(text);
        let mut is_found = false;
        let size = self.file.metadata().map_or(0, |metadata| metadata.len());
        let scan = self.scan(0, size, |_, window| is_found |= finder.find(window).is_some());
        scan.is_ok() && is_found
    }

    /// Finds the names in the string table first, then the symbols that use them.
    fn search(&self, which: SymbolTable, patterns: &[&str]) -> Result<Vec<Vec<Symbol>>> {
        let mut found = vec![Vec::new(); patterns.len()];
        let section = |kind| {
            self.sections
                .iter()
                .find(|section| section.sh_type.get(LE) == kind)
        };
        let (table, versions) = match which {
            SymbolTable::Exported => (section(elf::SHT_DYNSYM), section(elf::SHT_GNU_VERSYM)),
            SymbolTable::Full => (section(elf::SHT_SYMTAB), None),
        };
        let Some(table) = table.filter(|_| !patterns.is_empty()) else {
            return Ok(found);
        };
        let Some(strings) = self.sections.get(table.sh_link.get(LE) as usize) else {
            return Ok(found);
        };
        let names = self.find_names(strings, patterns)?;
        if names.is_empty() {
            return Ok(found);
        }

        let count = table.sh_size.get(LE).min(MAX_TABLE_BYTES) / SYMBOL_BYTES;
        let per_chunk = CHUNK_BYTES / SYMBOL_BYTES;
        for first in (0..count).step_by(per_chunk as usize) {
            let offset = table.sh_offset.get(LE).wrapping_add(first * SYMBOL_BYTES);
            let entries: Vec<Sym64<LE>> = read_array(&self.file, offset, (count - first).min(per_chunk))?;
            for (entry, index) in entries.iter().zip(first..) {
                let Some(matched) = names.get(&entry.st_name.get(LE).into()) else {
                    continue;
                };
                if entry.st_shndx.get(LE) == elf::SHN_UNDEF
                    || versions.is_some_and(|versions| self.is_hidden(versions, index))
                {
                    continue;
                }
                let symbol = Symbol {
                    name: matched.name.clone(),
                    address: entry.st_value.get(LE),
                    size: entry.st_size.get(LE),
                    is_function: entry.st_type() == elf::STT_FUNC,
                };
                for &pattern in &matched.patterns {
                    ensure!(
                        found[pattern].len() < MAX_CANDIDATES,
                        "too many symbols match {}",
                        patterns[pattern]
                    );
                    found[pattern].push(symbol.clone());
                }
            }
        }
        Ok(found)
    }

    /// Whether the exported symbol at `index` is an older version, kept for old programs.
    fn is_hidden(&self, versions: &SectionHeader64<LE>, index: u64) -> bool {
        let offset = versions.sh_offset.get(LE).wrapping_add(2 * index);
        read_array::<u16>(&self.file, offset, 1).is_ok_and(|entry| entry[0] & HIDDEN_VERSION != 0)
    }

    /// The names that match a pattern, by their offset in the string table.
    /// Linkers store one name as the tail of another, so a name need not follow a NUL.
    fn find_names(
        &self,
        strings: &SectionHeader64<LE>,
        patterns: &[&str],
    ) -> Result<BTreeMap<u64, MatchedName>> {
        let needle = |pattern: &&str| {
            pattern
                .strip_suffix('*')
                .map_or_else(|| format!("{pattern}\0"), String::from)
        };
        let finders: Vec<Finder> = patterns
            .iter()
            .map(|pattern| Finder::new(&needle(pattern)).into_owned())
            .collect();
        let mut names = BTreeMap::new();
        let search_window = |base: u64, window: &[u8]| {
            for (pattern, finder) in finders.iter().enumerate() {
                // A name that starts in the overlap is found again in the next window.
                for start in finder
                    .find_iter(window)
                    .take_while(|start| (*start as u64) < CHUNK_BYTES)
                {
                    if let Some(length) = memchr::memchr(0, &window[start..])
                        && length < MAX_NAME_BYTES
                        && names.len() <= MAX_CANDIDATES
                    {
                        let matched = names.entry(base + start as u64).or_insert_with(|| MatchedName {
                            name: String::from_utf8_lossy(&window[start..start + length]).into_owned(),
                            patterns: Vec::new(),
                        });
                        matched.patterns.push(pattern);
                    }
                }
            }
        };
        self.scan(strings.sh_offset.get(LE), strings.sh_size.get(LE), search_window)?;
        ensure!(names.len() <= MAX_CANDIDATES, "too many symbols match");
        Ok(names)
    }

    /// Visits a range of the file in windows that overlap by the longest name.
    fn scan(&self, offset: u64, size: u64, mut visit: impl FnMut(u64, &[u8])) -> Result<()> {
        let mut window = Vec::new();
        for base in (0..size.min(MAX_TABLE_BYTES)).step_by(CHUNK_BYTES as usize) {
            window.resize((size - base).min(CHUNK_BYTES + MAX_NAME_BYTES as u64) as usize, 0);
            self.file.read_exact_at(&mut window, offset.wrapping_add(base))?;
            visit(base, &window);
        }
        Ok(())
    }
}

fn read_array<T: Pod>(file: &File, offset: u64, count: u64) -> Result<Vec<T>> {
    // The buffer is made of words, so that it is aligned for any ELF structure.
    let bytes = count as usize * size_of::<T>();
    let mut words = vec![0u64; bytes.div_ceil(8)];
    let buffer = &mut object::bytes_of_slice_mut(&mut words)[..bytes];
    file.read_exact_at(buffer, offset)?;
    Ok(object::slice_from_all_bytes::<T>(buffer).map_or_else(|()| Vec::new(), <[T]>::to_vec))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use tracer_common::control::{READY_SYMBOL, SERVE_SYMBOL};

    use super::*;

    /// A small library that every build has.
    const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent.so"));

    fn read(bytes: &[u8]) -> Result<Elf> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes)?;
        Elf::read(file)
    }

    #[test]
    fn a_prefix_finds_defined_functions_and_neither_variables_nor_imports() {
        let elf = read(LIBRARY).unwrap();
        let found = elf.functions(&["npu_trace_agent_*", "dlopen"]).unwrap();
        let mut names: Vec<&str> = found
            .iter()
            .flatten()
            .map(|symbol| symbol.name.as_str())
            .collect();
        names.sort_unstable();
        assert_eq!(names, ["npu_trace_agent_accept", SERVE_SYMBOL]);
        assert!(elf.export(READY_SYMBOL).is_some());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(400))]

        /// The damage goes where the headers and tables are: the file's first and last bytes.
        #[test]
        fn a_damaged_file_gives_an_error_or_what_was_asked_for(damage in vec((0..4096usize, any::<bool>(), any::<u8>()), 1..40)) {
            let mut bytes = LIBRARY.to_vec();
            for (distance, from_end, byte) in damage {
                bytes[if from_end { LIBRARY.len() - 1 - distance } else { distance }] = byte;
            }
            let Ok(elf) = read(&bytes) else { return Ok(()) };
            for symbol in elf.functions(&["npu_*", "_ZN*"]).unwrap_or_default().concat() {
                prop_assert!(symbol.name.starts_with("npu_") || symbol.name.starts_with("_ZN"));
                prop_assert!(elf.code(&symbol).is_none_or(|code| code.len() as u64 <= MAX_FUNCTION_BYTES));
            }
        }
    }
}
