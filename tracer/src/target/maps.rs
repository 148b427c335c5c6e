//! A process's address space, and the files whose code it runs.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::elf::Elf;
use super::process::{Process, open_regular};

/// What identifies a file on this host, whatever its path is.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct FileId {
    pub device_major: u64,
    pub device_minor: u64,
    /// Zero for a mapping that has no file.
    pub inode: u64,
}

/// One range of a process's address space: a line of `/proc/PID/maps`.
#[derive(Clone, Debug)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub is_executable: bool,
    identity: FileId,
    /// A path, a name in brackets, or empty.
    pub path: PathBuf,
}

/// A program or library with code in the process.
#[derive(Clone, Debug)]
pub struct MappedFile {
    /// The path as the process knew it. The file may since have been deleted or replaced.
    pub path: PathBuf,
    /// A path that opens the mapped file itself, even if it has been deleted or replaced.
    pub handle: PathBuf,
    pub mappings: Vec<Mapping>,
}

/// A process's address space at one moment.
#[derive(Debug, Default)]
pub struct Maps {
    /// In order of address.
    pub mappings: Vec<Mapping>,
    /// The files that have an executable mapping.
    pub files: Vec<MappedFile>,
}

impl Maps {
    /// The file is parsed here and not by `procfs`, which gives up on the whole of it for one name that is not UTF-8.
    pub fn read(process: &Process) -> Result<Self> {
        let pid = process.pid();
        let text =
            fs::read(process.path("maps")).with_context(|| format!("cannot read the memory map of {pid}"))?;
        // A process in a chroot of our own mount namespace has its paths shown from our root.
        let root = fs::read_link(process.path("root"))
            .ok()
            .filter(|root| root != Path::new("/"));
        let mappings: Vec<Mapping> = text
            .split(|byte| *byte == b'\n')
            .filter_map(|line| parse(line, root.as_deref()))
            .collect();

        let mut files: Vec<MappedFile> = Vec::new();
        let mut may_follow = None;
        for code in mappings
            .iter()
            .filter(|mapping| mapping.is_executable && mapping.is_file())
        {
            if files
                .iter()
                .all(|file| file.mappings[0].identity != code.identity)
            {
                files.push(MappedFile {
                    path: code.path.clone(),
                    handle: handle_of(process, code, &mut may_follow),
                    mappings: mappings
                        .iter()
                        .filter(|mapping| mapping.identity == code.identity)
                        .cloned()
                        .collect(),
                });
            }
        }
        Ok(Self { mappings, files })
    }

    /// The first file whose name matches; see [`MappedFile::is_named`].
    pub fn find(&self, pattern: &str) -> Option<&MappedFile> {
        self.files.iter().find(|file| file.is_named(pattern))
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let index = self.mappings.partition_point(|mapping| mapping.end <= address);
        self.mappings
            .get(index)
            .filter(|mapping| mapping.start <= address)
    }

    /// The file whose code is at an address, and the offset in it.
    pub fn code_at(&self, address: u64) -> Option<(&MappedFile, u64)> {
        let code = self.mapping_at(address).filter(|mapping| mapping.is_executable)?;
        let file = self.files.iter().find(|file| file.identity() == code.identity)?;
        Some((file, address - code.start + code.offset))
    }

    /// The program itself.
    pub fn program(&self, process: &Process) -> Option<&MappedFile> {
        let inode = process.path("exe").metadata().ok()?.ino();
        let name = fs::read_link(process.path("exe")).ok()?;
        let by_inode = self.files.iter().find(|file| file.identity().inode == inode);
        by_inode.or_else(|| self.find(name.file_name()?.to_str()?))
    }
}

impl Mapping {
    pub fn is_file(&self) -> bool {
        self.identity.inode != 0
    }

    pub fn file_name(&self) -> &str {
        self.path.file_name().and_then(OsStr::to_str).unwrap_or_default()
    }
}

impl MappedFile {
    pub fn name(&self) -> &str {
        self.mappings[0].file_name()
    }

    /// `libfoo.so` matches that name with or without a version after it, `libfoo*` any name that starts so,
    /// and a pattern with a `/` the end of the path.
    pub fn is_named(&self, pattern: &str) -> bool {
        match pattern.strip_suffix('*') {
            Some(prefix) => self.name().starts_with(prefix),
            None if pattern.contains('/') => self.path.ends_with(pattern),
            None => self
                .name()
                .strip_prefix(pattern)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.')),
        }
    }

    pub fn identity(&self) -> FileId {
        self.mappings[0].identity
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    pub fn open(&self) -> io::Result<File> {
        open_regular(&self.handle)
    }

    pub fn elf(&self) -> Result<Elf> {
        let file = self.open().map_err(anyhow::Error::from);
        file.and_then(Elf::read)
            .with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// Where the code at a file offset is in the process.
    pub fn code_address(&self, offset: u64) -> Option<u64> {
        let holds = |mapping: &&Mapping| offset.wrapping_sub(mapping.offset) < mapping.end - mapping.start;
        let mapping = self
            .mappings
            .iter()
            .filter(|mapping| mapping.is_executable)
            .find(holds)?;
        Some(mapping.start + (offset - mapping.offset))
    }

    /// Where an exported function or variable is in the process.
    pub fn export_address(&self, elf: &Elf, name: &str) -> Option<u64> {
        let code = elf.code_segment()?;
        let bias = self.code_address(code.offset)?.wrapping_sub(code.address);
        Some(elf.export(name)?.address.wrapping_add(bias))
    }
}

/// A path by which the mapped file can be opened.
///
/// Following `map_files` takes CAP_SYS_ADMIN. Without it the file's own path is used, if that leads to the mapped
/// inode.
/// `may_follow` remembers whether we have that right, so that it is tested once.
fn handle_of(process: &Process, code: &Mapping, may_follow: &mut Option<bool>) -> PathBuf {
    let exact = process.path(&format!("map_files/{:x}-{:x}", code.start, code.end));
    let is_denied = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    if *may_follow.get_or_insert_with(|| !exact.metadata().is_err_and(is_denied)) {
        return exact;
    }
    let by_path = process.resolve(&code.path).map(|path| process.in_root(&path));
    by_path
        .filter(|path| {
            path.metadata()
                .is_ok_and(|file| file.ino() == code.identity.inode)
        })
        .unwrap_or(exact)
}

fn parse(line: &[u8], root: Option<&Path>) -> Option<Mapping> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let range = word()?;
    let permissions = word()?;
    let offset = word()?;
    let device = word()?;
    let inode = word()?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = range.split_once('-')?;
    let (major, minor) = device.split_once(':')?;
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let path = Path::new(OsStr::from_bytes(
        path.strip_suffix(b" (deleted)").unwrap_or(path),
    ));
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        offset: hex(offset)?,
        is_executable: permissions.contains('x'),
        identity: FileId {
            device_major: hex(major)?,
            device_minor: hex(minor)?,
            inode: inode.parse().ok()?,
        },
        path: root
            .and_then(|root| path.strip_prefix(root).ok())
            .map_or_else(|| path.into(), |inner| Path::new("/").join(inner)),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn a_files_name_is_any_bytes_and_changes_no_other_field(name in proptest::collection::vec(b'0'..=255, 1..20)) {
            let line = [&b"1000-3000 r-xp 00002000 fe:00 77      /jail/lib/a b"[..], &name, b" (deleted)"].concat();
            let mapping = parse(&line, Some(Path::new("/jail"))).unwrap();
            prop_assert_eq!((mapping.start, mapping.end, mapping.offset, mapping.is_executable), (0x1000, 0x3000, 0x2000, true));
            prop_assert_eq!(mapping.path.as_os_str().as_bytes(), [&b"/lib/a b"[..], &name].concat());
        }
    }
}
