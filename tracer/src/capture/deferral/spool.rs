//! A queue of bytes that waits on disk, in a file with no name.
//!
//! The job may need the same disk, and Kubernetes evicts pods from a node whose disk is nearly full. So the spool
//! asks to be emptied long before that.

use std::collections::VecDeque;
use std::env;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use log::info;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

/// `/tmp` is often in memory.
const DEFAULT_DIRECTORY: &str = "/var/tmp";
/// Bytes go to the disk once this many wait in memory.
const WRITE_BYTES: usize = 128 << 10;
/// The spool is short of room when its file has this size. The file may still grow while it is being emptied.
const ROOMY_FILE_BYTES: u64 = 256 << 20;
const MAX_FILE_BYTES: u64 = 512 << 20;
/// The spool is also short of room if its largest file would take the disk's free share below one of these. Kubernetes
/// starts to evict at the first two.
const FREE_PERCENT_MARKS: [u64; 4] = [15, 10, 5, 0];
/// The limit on what waits in memory because the disk does not take it.
const MAX_MEMORY_BYTES: usize = 4 << 20;

/// The oldest bytes are in the file, and the newest in memory.
pub struct Spool {
    directory: PathBuf,
    file: Option<File>,
    /// Where the bytes in the file start and end that have not been taken yet.
    read_offset: u64,
    write_offset: u64,
    newest: VecDeque<u8>,
    has_write_failed: bool,
    is_short_of_room: bool,
}

impl Spool {
    pub fn default_directory() -> PathBuf {
        env::var_os("TMPDIR").map_or(DEFAULT_DIRECTORY.into(), PathBuf::from)
    }

    /// The file is created only when it is needed.
    pub fn new(directory: PathBuf) -> Self {
        Self {
            directory,
            file: None,
            read_offset: 0,
            write_offset: 0,
            newest: VecDeque::new(),
            has_write_failed: false,
            is_short_of_room: false,
        }
    }

    /// Appends bytes. What the disk does not take stays in memory.
    pub fn push(&mut self, bytes: &[u8]) {
        self.newest.extend(bytes);
        if self.newest.len() >= WRITE_BYTES
            && !self.has_write_failed
            && let Err(error) = self.write_newest()
        {
            info!("cannot spool records in {}: {error}", self.directory.display());
            self.has_write_failed = true;
            self.is_short_of_room = true;
        }
    }

    fn write_newest(&mut self) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile_in(&self.directory)?),
        };
        self.is_short_of_room |= self.write_offset >= ROOMY_FILE_BYTES || !is_on_roomy_disk(file)?;
        let is_being_emptied = self.read_offset < self.write_offset;
        if self.is_short_of_room && (!is_being_emptied || self.write_offset >= MAX_FILE_BYTES) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        file.write_all_at(self.newest.make_contiguous(), self.write_offset)?;
        self.write_offset += self.newest.len() as u64;
        self.newest.clear();
        Ok(())
    }

    /// Removes the oldest bytes, as many as fill `bytes`. They are removed even if they cannot be read.
    pub fn pop_into(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        let length_in_file = (self.write_offset - self.read_offset).min(bytes.len() as u64);
        let (from_file, from_memory) = bytes.split_at_mut(length_in_file as usize);
        let offset = self.read_offset;
        self.read_offset += length_in_file;
        if self.read_offset == self.write_offset {
            self.read_offset = 0;
            self.write_offset = 0;
        }
        io::Read::read_exact(&mut self.newest, from_memory)?;
        match &self.file {
            Some(file) => file.read_exact_at(from_file, offset),
            None => Ok(()),
        }
    }

    /// Whether the spool should be emptied soon, and not be used again.
    pub fn is_short_of_room(&self) -> bool {
        self.is_short_of_room
    }

    /// Whether nothing more may be pushed until some bytes have been taken.
    pub fn is_full(&self) -> bool {
        self.newest.len() >= MAX_MEMORY_BYTES
    }
}

fn is_on_roomy_disk(file: &File) -> io::Result<bool> {
    let disk = fstatfs(file)?;
    let own_blocks = MAX_FILE_BYTES / disk.block_size().max(1) as u64;
    let would_cross = |percent: &u64| {
        let mark = disk.blocks() / 100 * percent;
        (mark..mark + own_blocks).contains(&disk.blocks_available())
    };
    let has_room = !FREE_PERCENT_MARKS.iter().any(would_cross);
    Ok(has_room && disk.filesystem_type() != TMPFS_MAGIC)
}
