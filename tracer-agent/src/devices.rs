//! Tells an old libmspti which devices the job has open.
//!
//! Before CANN 9, libmspti learns of a device only when its own set-device wrapper is called. That wrapper would open
//! a device that is closed, so the runtime is asked first which ones are open.

use tracer_common::control::outcome;

use crate::loader::{self, Handle};
use crate::response::Response;

const MAX_DEVICES: i32 = 64;

/// The functions of CANN's runtime that show which devices are open.
#[derive(Clone, Copy)]
pub struct Runtime {
    count_devices: extern "C" fn(&mut i32) -> i32,
    primary_context: extern "C" fn(i32, &mut usize) -> i32,
}

/// The functions that announce the open devices to libmspti.
#[derive(Clone, Copy)]
pub struct DeviceAnnouncer {
    runtime: Runtime,
    /// libmspti's wrapper.
    set_device: extern "C" fn(i32) -> i32,
}

impl Runtime {
    /// This is a step of its own, so that a runtime that lacks a function is noticed before libmspti is loaded.
    pub fn find() -> Result<Self, Response> {
        let runtime = loader::loaded(c"libruntime.so")?;
        // SAFETY: each field has the type of its function in the runtime's headers.
        unsafe {
            Ok(Self {
                count_devices: loader::function(runtime, c"rtGetDeviceCount")?,
                primary_context: loader::function(runtime, c"rtGetPriCtxByDeviceId")?,
            })
        }
    }

    fn is_open(self, device: i32) -> bool {
        let mut context = 0;
        (self.primary_context)(device, &mut context) == 0 && context != 0
    }
}

impl DeviceAnnouncer {
    /// libmspti wraps ACL's function from CANN 8.5 on, and the runtime's before that.
    pub fn new(runtime: Runtime, mspti: Handle) -> Result<Self, Response> {
        // SAFETY: both take a device and return a status.
        let set_device = unsafe {
            loader::function(mspti, c"aclrtSetDevice").or_else(|_| loader::function(mspti, c"rtSetDevice"))
        }?;
        Ok(Self { runtime, set_device })
    }

    /// Devices have the numbers that the job uses. This binds the calling thread, which is ours, to the last one.
    pub fn announce_open_devices(self) -> Result<(), Response> {
        let mut device_count = 0;
        (self.runtime.count_devices)(&mut device_count);
        let mut has_announced = false;
        for device in 0..device_count.min(MAX_DEVICES) {
            if self.runtime.is_open(device) {
                has_announced |= (self.set_device)(device) == 0;
            }
        }
        if has_announced {
            Ok(())
        } else {
            Err(Response::new(outcome::NO_OPEN_DEVICE))
        }
    }
}
