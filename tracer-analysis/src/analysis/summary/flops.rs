//! Sums of floating-point operations.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::model::{SECOND, Time};

/// The floating-point operations of the calls of one operator.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    /// The number of calls.
    pub count: u64,
    /// The FLOPs of all calls.
    pub flops: f64,
    /// The FLOPs of the calls whose kernels are known.
    timed_flops: f64,
    /// The time of these kernels.
    device_time: Time,
}

impl Arithmetic {
    /// Adds one call, with the time of its kernels if that is known.
    pub(super) fn add_call(&mut self, flops: f64, device_time: Option<Time>) {
        self.merge(&Self {
            count: 1,
            flops,
            timed_flops: if device_time.is_some() { flops } else { 0.0 },
            device_time: device_time.unwrap_or(0),
        });
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.flops += other.flops;
        self.timed_flops += other.timed_flops;
        self.device_time = self.device_time.saturating_add(other.device_time);
    }

    /// The rate of the operator while its kernels ran.
    pub fn flops_per_second(&self) -> Option<f64> {
        (self.device_time > 0).then(|| SECOND as f64 * self.timed_flops / self.device_time as f64)
    }
}
