//! A process's memory, read while it runs.

use std::io::IoSliceMut;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::Process;

/// Unlike `/proc/PID/mem`, it never reaches into a device's registers.
#[derive(Clone, Copy, Debug)]
pub struct Memory(Pid);

impl Memory {
    pub fn of(process: &Process) -> Self {
        Self(Pid::from_raw(process.pid() as i32))
    }

    fn fill(self, address: u64, buffer: &mut [u8]) -> usize {
        let remote = RemoteIoVec {
            base: address as usize,
            len: buffer.len(),
        };
        process_vm_readv(self.0, &mut [IoSliceMut::new(buffer)], &[remote]).unwrap_or(0)
    }

    /// Fewer, if the mapping ends.
    pub fn up_to(self, address: u64, length: usize) -> Bytes {
        let mut bytes = vec![0; length];
        let length = self.fill(address, &mut bytes);
        bytes.truncate(length);
        Bytes(bytes)
    }

    pub fn bytes(self, address: u64, length: usize) -> Option<Bytes> {
        Some(self.up_to(address, length)).filter(|it| it.0.len() == length)
    }

    /// At an offset from an address that may be garbage.
    pub fn word(self, address: u64, offset: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.fill(address.checked_add(offset as u64)?, &mut bytes) == 8).then(|| u64::from_le_bytes(bytes))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn word(&self, offset: usize) -> Option<u64> {
        Some(u64::from_le_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub fn int(&self, offset: usize) -> Option<i32> {
        Some(i32::from_le_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    /// Each with its offset.
    pub fn words(&self) -> impl Iterator<Item = (usize, u64)> {
        (0..)
            .step_by(8)
            .zip(self.0.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)))
    }
}
