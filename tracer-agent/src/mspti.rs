//! The job's libmspti, and the order in which it must be started and stopped.

use core::ffi::{CStr, c_void};
use core::ptr;

use tracer_common::control::{self, PATH_BYTES, outcome};
use tracer_common::ring::kind;

use crate::client::Answer;
use crate::loader::{self, function};
use crate::nudge::Nudge;
use crate::{buffers, lifecycle};

const MULTIPLE_SUBSCRIBERS: u32 = 2;

/// Kernels come first: captured graphs are announced once, at the first enable, and only to this kind.
const ENABLE_ORDER: [u16; 5] =
    [kind::KERNEL, kind::COMMUNICATION, kind::API, kind::RUNTIME_API, kind::MARKER];

const DRIVER_FUNCTIONS: [&CStr; 9] = [
    c"drvGetDevNum",
    c"drvGetDevIDs",
    c"halGetAPIVersion",
    c"halGetDeviceInfo",
    c"prof_drv_get_channels",
    c"prof_drv_start",
    c"prof_channel_poll",
    c"prof_channel_read",
    c"prof_stop",
];

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = extern "C" fn(*mut u8, usize, usize);

/// The functions of a loaded libmspti. They are callable for ever, as it is never unloaded.
#[derive(Clone, Copy)]
pub struct Library {
    subscribe: extern "C" fn(&mut usize, *const c_void, *const c_void) -> u32,
    unsubscribe: extern "C" fn(usize) -> u32,
    register_callbacks: extern "C" fn(Request, Complete) -> u32,
    enable: extern "C" fn(u32) -> u32,
    disable: extern "C" fn(u32) -> u32,
    flush_all: extern "C" fn(u32) -> u32,
    nudge: Option<Nudge>,
}

/// The process's one subscription.
pub struct Subscriber {
    library: Library,
    handle: usize,
    /// Bit N is set while kind N is enabled.
    kinds: u32,
}

impl Library {
    /// libmspti ends the process when a function of its lower layers is missing, at worst inside `dlopen`.
    /// So each is looked up first, just as libmspti will.
    pub fn load(request: &control::Request) -> Result<Self, Answer> {
        let [log, switchboard, driver] = &request.lower_layers;
        require(log, &[c"CheckLogLevelForC"])?;
        require(switchboard, &[c"MsprofRegisterProfileCallback", c"profSetProfCommand"])?;
        if request.is_old_generation != 0 {
            require(switchboard, &[c"profRegCtrlCallback", c"profRegReporterCallback"])?;
        }
        require(driver, &DRIVER_FUNCTIONS)?;
        let nudge = (request.is_old_generation != 0).then(Nudge::prepare).transpose()?;

        lifecycle::guard_exit_while_new();
        let handle = loader::open(&request.library, libc::RTLD_NOW)?;
        lifecycle::guard_exit_while_new();
        // SAFETY: each field has the type that MSPTI documents for its function.
        unsafe {
            Ok(Self {
                subscribe: function(handle, c"msptiSubscribe")?,
                unsubscribe: function(handle, c"msptiUnsubscribe")?,
                register_callbacks: function(handle, c"msptiActivityRegisterCallbacks")?,
                enable: function(handle, c"msptiActivityEnable")?,
                disable: function(handle, c"msptiActivityDisable")?,
                flush_all: function(handle, c"msptiActivityFlushAll")?,
                nudge: nudge.map(|nudge| nudge.through(handle)).transpose()?,
            })
        }
    }

    /// When another client is subscribed, nothing else is called: any further call would end or steal its data.
    pub fn subscribe(self) -> Result<Subscriber, Answer> {
        let mut handle = 0;
        match (self.subscribe)(&mut handle, ptr::null(), ptr::null()) {
            0 => {}
            MULTIPLE_SUBSCRIBERS => return Err(Answer::new(outcome::ALREADY_SUBSCRIBED)),
            code => return Err(Answer::call_failed(c"msptiSubscribe", code)),
        }
        lifecycle::note_that_mspti_runs();
        lifecycle::guard_exit_while_new();
        let registered = (self.register_callbacks)(buffers::lend, buffers::take_back);
        lifecycle::guard_exit_while_new();
        let prepared = match registered {
            0 => self.nudge.map_or(Ok(()), Nudge::reveal_open_devices),
            code => Err(Answer::call_failed(c"msptiActivityRegisterCallbacks", code)),
        };
        if prepared.is_err() {
            (self.unsubscribe)(handle);
        }
        prepared.map(|()| Subscriber { library: self, handle, kinds: 0 })
    }
}

fn require(library: &[u8; PATH_BYTES], functions: &[&'static CStr]) -> Result<(), Answer> {
    let handle = loader::open(library, libc::RTLD_LAZY)?;
    // SAFETY: the result is never called.
    functions.iter().try_for_each(|name| unsafe { function::<usize>(handle, name) }.map(drop))
}

impl Subscriber {
    /// Enables those of `wanted` that this version knows, and returns them.
    pub fn enable(&mut self, wanted: u32) -> u32 {
        for kind in ENABLE_ORDER {
            let bit = 1 << kind;
            if wanted & !self.kinds & bit != 0 && (self.library.enable)(kind.into()) == 0 {
                self.kinds |= bit;
                lifecycle::guard_exit_while_new();
            }
        }
        self.kinds & wanted
    }

    pub fn flush(&self) {
        (self.library.flush_all)(1);
    }

    /// Only unsubscribing drains the driver, and records of a disabled kind are thrown away: hence this order.
    pub fn stop(self) {
        (self.library.unsubscribe)(self.handle);
        for kind in ENABLE_ORDER.into_iter().filter(|kind| self.kinds & (1 << kind) != 0) {
            (self.library.disable)(kind.into());
        }
        self.flush();
    }
}
