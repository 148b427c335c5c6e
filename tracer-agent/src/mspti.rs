//! The job's libmspti, and the order in which it must be started and stopped.

use core::ffi::{CStr, c_char, c_void};
use core::ptr;

use tracer_common::control::{self, PATH_BYTES, outcome};
use tracer_common::ring::kind;

use crate::devices::{DeviceAnnouncer, Runtime};
use crate::exit_list::ExitList;
use crate::hooks::{self, SetHook};
use crate::image::Image;
use crate::loader::{self, Handle, function};
use crate::response::Response;
use crate::{buffers, forks};

/// Values of `msptiResult`.
const SUCCESS: u32 = 0;
const MULTIPLE_SUBSCRIBERS: u32 = 2;

/// Kernels come first: captured graphs are announced once, at the first enable, and only to this kind.
const ENABLE_ORDER: [u16; 5] = [
    kind::KERNEL,
    kind::COMMUNICATION,
    kind::API,
    kind::RUNTIME_API,
    kind::MARKER,
];

/// With markers on, torch_npu puts a range of this domain around each collective. Each costs two tasks on the device,
/// and libmspti keeps every different text for good.
const COLLECTIVES_DOMAIN: &CStr = c"communication";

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

type RequestCallback = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type SwitchDomain = extern "C" fn(*const c_char) -> u32;
type CompleteCallback = extern "C" fn(*mut u8, usize, usize);

/// The functions of a loaded libmspti. They are callable for ever, as it is never unloaded.
#[derive(Clone, Copy)]
pub struct Library {
    subscribe: extern "C" fn(&mut usize, *const c_void, *const c_void) -> u32,
    unsubscribe: extern "C" fn(usize) -> u32,
    register_callbacks: extern "C" fn(RequestCallback, CompleteCallback) -> u32,
    enable: extern "C" fn(u32) -> u32,
    disable: extern "C" fn(u32) -> u32,
    flush_all: extern "C" fn(u32) -> u32,
    /// Older releases have no domains, and torch_npu makes no ranges for them.
    enable_domain: Option<SwitchDomain>,
    disable_domain: Option<SwitchDomain>,
    /// Present only before CANN 9.
    device_announcer: Option<DeviceAnnouncer>,
    /// Present only from CANN 9 on, where the hooks may be muted.
    set_hook: Option<SetHook>,
    profapi_image: Image,
    mspti_image: Image,
}

/// A running subscription to MSPTI. A process can have only one.
pub struct Subscriber {
    library: Library,
    handle: usize,
    /// Bit N is set while kind N is enabled.
    kinds: u32,
    has_disabled_domain: bool,
}

impl Library {
    /// libmspti ends the process when a function of its lower layers is missing, at worst inside `dlopen`.
    /// So each is looked up first, just as libmspti will.
    pub fn load(request: &control::Request, exit_list: ExitList) -> Result<Self, Response> {
        let is_old_generation = request.is_old_generation != 0;
        let [log_path, profapi_path, driver_path] = &request.lower_layers;
        require(log_path, &[c"CheckLogLevelForC"])?;
        let profapi = require(profapi_path, &[c"profSetProfCommand"])?;
        // SAFETY: that is its type in libprofapi's header.
        let set_hook = unsafe { function(profapi, c"MsprofRegisterProfileCallback") }?;
        if is_old_generation {
            require(
                profapi_path,
                &[c"profRegCtrlCallback", c"profRegReporterCallback"],
            )?;
        }
        require(driver_path, &DRIVER_FUNCTIONS)?;
        let runtime = if is_old_generation {
            Some(Runtime::find()?)
        } else {
            None
        };

        let handle = loader::open(&request.library, libc::RTLD_NOW)?;
        let Some((profapi_image, mspti_image)) = Image::of(profapi).zip(Image::of(handle)) else {
            return Err(Response::new(outcome::DESTRUCTORS_NOT_REMOVED));
        };
        if !exit_list.drop_destructors_of(&mspti_image) {
            return Err(Response::new(outcome::DESTRUCTORS_NOT_REMOVED));
        }
        // SAFETY: each field has the type that MSPTI documents for its function.
        unsafe {
            Ok(Self {
                subscribe: function(handle, c"msptiSubscribe")?,
                unsubscribe: function(handle, c"msptiUnsubscribe")?,
                register_callbacks: function(handle, c"msptiActivityRegisterCallbacks")?,
                enable: function(handle, c"msptiActivityEnable")?,
                disable: function(handle, c"msptiActivityDisable")?,
                flush_all: function(handle, c"msptiActivityFlushAll")?,
                enable_domain: function(handle, c"msptiActivityEnableMarkerDomain").ok(),
                disable_domain: function(handle, c"msptiActivityDisableMarkerDomain").ok(),
                device_announcer: runtime
                    .map(|runtime| DeviceAnnouncer::new(runtime, handle))
                    .transpose()?,
                set_hook: (!is_old_generation).then_some(set_hook),
                profapi_image,
                mspti_image,
            })
        }
    }

    pub fn subscribe(self) -> Result<Subscriber, Response> {
        let is_first = !forks::mspti_has_run();
        let subscriber = self.take_subscription()?;
        if is_first && !hooks::learn_launch_hook(&self.profapi_image, &self.mspti_image) {
            // A new subscription sets the lost hook again.
            subscriber.stop();
            return self.take_subscription();
        }
        Ok(subscriber)
    }

    /// When another client is subscribed, nothing else is called: any further call would end or steal its data.
    fn take_subscription(self) -> Result<Subscriber, Response> {
        let mut handle = 0;
        match (self.subscribe)(&mut handle, ptr::null(), ptr::null()) {
            SUCCESS => {}
            MULTIPLE_SUBSCRIBERS => return Err(Response::new(outcome::ALREADY_SUBSCRIBED)),
            code => return Err(Response::call_failed(c"msptiSubscribe", code)),
        }
        forks::note_that_mspti_runs();
        if let Err(failure) = self.prepare_subscription() {
            (self.unsubscribe)(handle);
            return Err(failure);
        }
        hooks::allow_muting(self.set_hook);
        Ok(Subscriber {
            library: self,
            handle,
            kinds: 0,
            has_disabled_domain: false,
        })
    }

    fn prepare_subscription(&self) -> Result<(), Response> {
        let code = (self.register_callbacks)(buffers::lend, buffers::take_back);
        if code != SUCCESS {
            return Err(Response::call_failed(c"msptiActivityRegisterCallbacks", code));
        }
        match self.device_announcer {
            Some(announcer) => announcer.announce_open_devices(),
            None => Ok(()),
        }
    }
}

/// Loads a library, and fails unless it has all these functions.
fn require(path: &[u8; PATH_BYTES], functions: &[&'static CStr]) -> Result<Handle, Response> {
    let handle = loader::open(path, libc::RTLD_LAZY)?;
    for name in functions {
        // SAFETY: the result is never called.
        unsafe { function::<usize>(handle, name) }?;
    }
    Ok(handle)
}

impl Subscriber {
    /// Enables those of `wanted` that this version knows, and returns them. Markers stop if they are not wanted. The
    /// device's kinds stay on until the end, as the launches that wait when one is disabled are never answered.
    pub fn select_kinds(&mut self, wanted: u32) -> u32 {
        let is_wanted = |kind: u16| wanted & (1 << kind) != 0;
        if !is_wanted(kind::MARKER) {
            self.disable(kind::MARKER);
        }
        self.set_collective_markers_disabled(is_wanted(kind::MARKER) && !is_wanted(kind::COLLECTIVE_MARKERS));
        if is_wanted(kind::KERNEL) && !self.is_enabled(kind::KERNEL) {
            // Enabling returns once the device's channel is open.
            hooks::passing_only_graphs(|| self.enable(wanted));
        } else {
            self.enable(wanted);
        }
        (self.kinds | 1 << kind::COLLECTIVE_MARKERS) & wanted
    }

    fn is_enabled(&self, kind: u16) -> bool {
        self.kinds & (1 << kind) != 0
    }

    fn enable(&mut self, wanted: u32) {
        for kind in ENABLE_ORDER {
            let bit = 1 << kind;
            let is_missing = wanted & bit != 0 && !self.is_enabled(kind);
            if is_missing && (self.library.enable)(kind.into()) == SUCCESS {
                self.kinds |= bit;
            }
        }
    }

    fn disable(&mut self, kind: u16) {
        if self.is_enabled(kind) {
            (self.library.disable)(kind.into());
            self.kinds &= !(1 << kind);
        }
    }

    fn set_collective_markers_disabled(&mut self, is_disabled: bool) {
        let switch = if is_disabled {
            self.library.disable_domain
        } else {
            self.library.enable_domain
        };
        if self.has_disabled_domain != is_disabled
            && let Some(switch) = switch
        {
            switch(COLLECTIVES_DOMAIN.as_ptr());
            self.has_disabled_domain = is_disabled;
        }
    }

    pub fn flush(&self) {
        (self.library.flush_all)(1);
    }

    /// Only unsubscribing drains the driver, and records of a disabled kind are thrown away: hence this order.
    pub fn stop(mut self) {
        hooks::allow_muting(None);
        (self.library.unsubscribe)(self.handle);
        for kind in ENABLE_ORDER {
            self.disable(kind);
        }
        self.set_collective_markers_disabled(false);
        self.flush();
    }
}
