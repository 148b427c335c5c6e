//! Before CANN 9, libmspti learns of a device only when its own set-device wrapper is called.
//!
//! That wrapper would open a device that is closed, so the runtime is asked which ones the job has open.

use tracer_common::control::outcome;

use crate::client::Answer;
use crate::loader::{self, Handle};

const MAX_DEVICES: i32 = 64;

#[derive(Clone, Copy)]
pub struct Nudge {
    set_device: extern "C" fn(i32) -> i32,
    count_devices: extern "C" fn(&mut i32) -> i32,
    primary_context: extern "C" fn(i32, &mut usize) -> i32,
}

impl Nudge {
    /// Looks the runtime's part up, so that a runtime that lacks it is found before libmspti is loaded.
    pub fn prepare() -> Result<Self, Answer> {
        extern "C" fn not_yet(_: i32) -> i32 {
            0
        }
        let runtime = loader::loaded(c"libruntime.so")?;
        // SAFETY: each field has the type of its function in the runtime's headers.
        unsafe {
            let count_devices = loader::function(runtime, c"rtGetDeviceCount")?;
            Ok(Self {
                set_device: not_yet,
                count_devices,
                primary_context: loader::function(runtime, c"rtGetPriCtxByDeviceId")?,
            })
        }
    }

    /// The wrapper is ACL's from CANN 8.5, and the runtime's before.
    pub fn through(self, mspti: Handle) -> Result<Self, Answer> {
        // SAFETY: both take a device and return a status.
        let set_device = unsafe {
            loader::function(mspti, c"aclrtSetDevice").or_else(|_| loader::function(mspti, c"rtSetDevice"))
        }?;
        Ok(Self { set_device, ..self })
    }

    /// Devices have the numbers that the job uses. This binds the calling thread, which is ours, to the last one.
    pub fn reveal_open_devices(self) -> Result<(), Answer> {
        let (mut count, mut revealed) = (0, false);
        (self.count_devices)(&mut count);
        for device in 0..count.min(MAX_DEVICES) {
            let mut context = 0;
            if (self.primary_context)(device, &mut context) == 0 && context != 0 {
                revealed |= (self.set_device)(device) == 0;
            }
        }
        if revealed {
            Ok(())
        } else {
            Err(Answer::new(outcome::NO_OPEN_DEVICE))
        }
    }
}
