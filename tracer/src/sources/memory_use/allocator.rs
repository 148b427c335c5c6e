//! The totals of torch_npu's caching allocator, read from the job's memory.
//!
//! An exported variable points to the allocator, which has a vector with an object for each device. Such an object
//! begins with a mutex and torch's `DeviceStats`. No offset is taken from a version number: the vector is the one whose
//! objects hold totals that add up.

use crate::target::{Bytes, Maps, Memory, Process};

const LIBRARY: &str = "libtorch_npu.so";
const VARIABLE: &str = "_ZN7c10_npu19NPUCachingAllocator9allocatorE";
/// The vector is among the allocator's first members.
const SEARCHED_BYTES: usize = 512;
const MAX_DEVICES: u64 = 64;
/// The size of glibc's `pthread_mutex_t`.
const MUTEX_BYTES: u64 = if cfg!(target_arch = "aarch64") { 48 } else { 40 };
/// A `Stat` is the current value, the peak, and the sums of all increases and decreases.
const STAT_BYTES: usize = 32;
const PEAK_OFFSET: usize = 8;
/// A `StatArray` has a `Stat` for all blocks, one for the small blocks and one for the large blocks.
const ARRAY_BYTES: usize = 3 * STAT_BYTES;
/// The arrays of `DeviceStats` that count bytes. Four arrays that count blocks come before them.
const ALLOCATED: usize = 4;
const RESERVED: usize = 5;
/// What follows these arrays differs between releases.
const ARRAYS: usize = 6;
/// The job changes its totals while they are read, so a copy may not add up.
const READ_ATTEMPTS: usize = 3;

/// The allocator's totals for one device, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Totals {
    pub allocated: u64,
    pub reserved: u64,
    /// The most that was allocated since the job started or last reset it.
    pub peak: u64,
}

/// The reader of one process's allocator.
pub struct Allocator {
    memory: Memory,
    /// The address of the exported variable.
    variable: u64,
    /// The address of the object of the device that is followed.
    device: Option<u64>,
}

impl Allocator {
    /// Returns `None` if the process has not loaded torch_npu.
    pub fn open(process: &Process) -> Option<Self> {
        let maps = Maps::read(process).ok()?;
        let library = maps.find(LIBRARY)?;
        Some(Self {
            memory: Memory::of(process),
            variable: library.export_address(&library.elf().ok()?, VARIABLE)?,
            device: None,
        })
    }

    /// Follows the device on which the process has reserved most.
    pub fn choose_device(&mut self) {
        let reserved_on = |device: u64| Some((self.totals_of(device)?.reserved, device));
        let devices = self.possible_devices().into_iter().chain(self.device);
        let largest = devices.filter_map(reserved_on).max();
        self.device = largest.map(|(_, device)| device).or(self.device);
    }

    /// Takes one system call, and no lock of the job's.
    pub fn read(&self) -> Option<Totals> {
        self.totals_of(self.device?)
    }

    /// The elements of all members of the allocator that look like a short vector of pointers.
    fn possible_devices(&self) -> Vec<u64> {
        let Some(allocator) = self.memory.word(self.variable, 0) else {
            return Vec::new();
        };
        let members = self.memory.up_to(allocator, SEARCHED_BYTES);
        let elements = |(offset, start): (usize, u64)| {
            let length = members.word(offset + 8)?.checked_sub(start)?;
            let capacity = members.word(offset + 16)?.checked_sub(start)?;
            let is_vector = length > 0 && length <= capacity && capacity <= 8 * MAX_DEVICES;
            is_vector.then(|| self.memory.bytes(start, length as usize))?
        };
        let mut pointers = Vec::new();
        for vector in members.words().filter_map(elements) {
            pointers.extend(vector.words().map(|(_, pointer)| pointer));
        }
        pointers
    }

    fn totals_of(&self, device: u64) -> Option<Totals> {
        let address = device.checked_add(MUTEX_BYTES)?;
        (0..READ_ATTEMPTS).find_map(|_| totals_in(&self.memory.bytes(address, ARRAYS * ARRAY_BYTES)?))
    }
}

/// Returns `None` unless the bytes are the consistent `DeviceStats` of a device that is in use.
fn totals_in(stats: &Bytes) -> Option<Totals> {
    let current = |array: usize| {
        let of_pool = |pool: usize| stats.word(array * ARRAY_BYTES + pool * STAT_BYTES);
        let all = of_pool(0)?;
        (of_pool(1)?.checked_add(of_pool(2)?)? == all).then_some(all)
    };
    let totals = Totals {
        allocated: current(ALLOCATED)?,
        reserved: current(RESERVED)?,
        peak: stats.word(ALLOCATED * ARRAY_BYTES + PEAK_OFFSET)?,
    };
    let is_consistent = (0..ALLOCATED).all(|array| current(array).is_some())
        && totals.allocated <= totals.reserved
        && totals.allocated <= totals.peak;
    (is_consistent && totals.peak > 0).then_some(totals)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each array is given by the current values of all blocks, the small ones and the large ones.
    fn stats(arrays: [[u64; 3]; ARRAYS]) -> Bytes {
        let words = arrays
            .as_flattened()
            .iter()
            .flat_map(|current| [*current, current + 7, 900, 800]);
        Bytes(words.flat_map(u64::to_le_bytes).collect())
    }

    #[test]
    fn only_totals_that_add_up_are_accepted() {
        let blocks = [3, 1, 2];
        let with_allocated = |allocated| stats([blocks, blocks, blocks, blocks, allocated, [90, 30, 60]]);
        let expected = Totals {
            allocated: 30,
            reserved: 90,
            peak: 37,
        };

        assert_eq!(totals_in(&with_allocated([30, 10, 20])), Some(expected));
        assert_eq!(totals_in(&with_allocated([35, 10, 20])), None);
        assert_eq!(totals_in(&with_allocated([95, 45, 50])), None);
        assert_eq!(totals_in(&Bytes(vec![0; ARRAYS * ARRAY_BYTES])), None);
    }
}
