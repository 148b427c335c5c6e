//! Keeps the replay's kernels in a file with no name, once there are many of them.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use log::{info, warn};

use crate::analysis::KernelStore;

/// This many bytes stay in memory. They are about 150,000 kernels, so a short capture does not use the file.
const MEMORY_BYTES: usize = 1 << 20;

/// The store for all ranks of one trace. What the disk does not take stays in memory.
#[derive(Debug)]
pub struct KernelFile(Mutex<FileState>);

#[derive(Debug)]
struct FileState {
    file: File,
    length: u64,
    offered_bytes: usize,
    has_write_failed: bool,
    has_read_failed: bool,
}

impl KernelFile {
    /// `file` must be empty.
    pub fn new(file: File) -> Self {
        Self(Mutex::new(FileState {
            file,
            length: 0,
            offered_bytes: 0,
            has_write_failed: false,
            has_read_failed: false,
        }))
    }

    fn state(&self) -> MutexGuard<'_, FileState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl FileState {
    fn append(&mut self, bytes: &[u8]) -> io::Result<Range<u64>> {
        let start = self.file.seek(SeekFrom::Start(self.length))?;
        self.file.write_all(bytes)?;
        self.length += bytes.len() as u64;
        Ok(start..self.length)
    }

    fn read(&mut self, place: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.file.seek(SeekFrom::Start(place.start))?;
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

impl KernelStore for KernelFile {
    fn put(&self, bytes: &[u8]) -> Option<Range<u64>> {
        let mut state = self.state();
        state.offered_bytes = state.offered_bytes.saturating_add(bytes.len());
        if state.offered_bytes <= MEMORY_BYTES || state.has_write_failed {
            return None;
        }
        let result = state.append(bytes);
        state.has_write_failed = result.is_err();
        result
            .inspect_err(|error| info!("the replay's kernels stay in memory: {error}"))
            .ok()
    }

    fn get(&self, place: Range<u64>) -> io::Result<Vec<u8>> {
        let mut state = self.state();
        let result = state.read(place);
        if let Err(error) = &result
            && !state.has_read_failed
        {
            warn!("cannot read a temporary file, so the steps are not replayed: {error}");
            state.has_read_failed = true;
        }
        result
    }

    fn has_failed(&self) -> bool {
        self.state().has_read_failed
    }
}
