//! A file that several threads read, each at a place of its own.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::{Mutex, PoisonError};

/// An open file, whose position no reader relies on.
pub struct SharedFile(Mutex<File>);

impl SharedFile {
    pub fn new(file: File) -> Self {
        Self(Mutex::new(file))
    }

    /// Appends `length` bytes from `offset` on, or fewer if the file ends first. Returns how many they were.
    pub fn append_to(&self, bytes: &mut Vec<u8>, offset: u64, length: u64) -> io::Result<usize> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))?;
        bytes.reserve(length as usize);
        file.by_ref().take(length).read_to_end(bytes)
    }
}
