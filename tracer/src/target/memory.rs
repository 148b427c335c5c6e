//! A process's memory, read while it runs.

use std::io::IoSliceMut;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::process::Process;

/// A reader of another process's memory. Unlike `/proc/PID/mem`, it never reads a device's registers.
#[derive(Clone, Copy, Debug)]
pub struct Memory(Pid);

impl Memory {
    pub fn of(process: &Process) -> Self {
        Self(Pid::from_raw(process.pid() as i32))
    }

    /// Returns how many bytes were read.
    fn fill(self, address: u64, buffer: &mut [u8]) -> usize {
        let remote = RemoteIoVec {
            base: address as usize,
            len: buffer.len(),
        };
        process_vm_readv(self.0, &mut [IoSliceMut::new(buffer)], &[remote]).unwrap_or(0)
    }

    /// Reads `length` bytes, or fewer if the mapping ends before that.
    pub fn up_to(self, address: u64, length: usize) -> Bytes {
        let mut bytes = vec![0; length];
        let length = self.fill(address, &mut bytes);
        bytes.truncate(length);
        Bytes(bytes)
    }

    /// Reads exactly `length` bytes.
    pub fn bytes(self, address: u64, length: usize) -> Option<Bytes> {
        Some(self.up_to(address, length)).filter(|bytes| bytes.0.len() == length)
    }

    /// Reads 64 bits at an offset from an address. The address may be garbage.
    pub fn word(self, address: u64, offset: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.fill(address.checked_add(offset as u64)?, &mut bytes) == 8).then(|| u64::from_le_bytes(bytes))
    }
}

/// A copy of some of a process's memory.
#[derive(Clone, Debug, Default)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn word(&self, offset: usize) -> Option<u64> {
        Some(u64::from_le_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub fn int(&self, offset: usize) -> Option<i32> {
        Some(i32::from_le_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    /// Each 64-bit word, after its offset.
    pub fn words(&self) -> impl Iterator<Item = (usize, u64)> {
        (0..)
            .step_by(8)
            .zip(self.0.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)))
    }
}
