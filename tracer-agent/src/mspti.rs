//! The job's libmspti, and the order in which it must be started and stopped.

use core::ffi::{CStr, c_char, c_void};
use core::ptr;

use tracer_common::control::{self, PATH_BYTES, outcome};
use tracer_common::ring::kind;

use crate::client::Answer;
use crate::exit_list::ExitList;
use crate::hooks::{self, SetHook};
use crate::image::Image;
use crate::loader::{self, Handle, function};
use crate::nudge::Nudge;
use crate::{buffers, lifecycle};

const MULTIPLE_SUBSCRIBERS: u32 = 2;

/// Kernels come first: captured graphs are announced once, at the first enable, and only to this kind.
const ENABLE_ORDER: [u16; 5] = [
    kind::KERNEL,
    kind::COMMUNICATION,
    kind::API,
    kind::RUNTIME_API,
    kind::MARKER,
];

/// With markers on, torch_npu puts a range of this domain round each collective. Each costs two tasks on the device,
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

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type SwitchDomain = extern "C" fn(*const c_char) -> u32;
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
    /// Older releases have no domains, and torch_npu makes no ranges for them.
    enable_domain: Option<SwitchDomain>,
    disable_domain: Option<SwitchDomain>,
    nudge: Option<Nudge>,
    set_hook: Option<SetHook>,
    /// libprofapi, and libmspti itself.
    images: (Image, Image),
}

/// The process's one subscription.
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
    pub fn load(request: &control::Request, exit_list: ExitList) -> Result<Self, Answer> {
        let [log, switchboard, driver] = &request.lower_layers;
        require(log, &[c"CheckLogLevelForC"])?;
        let switchboard_handle = require(switchboard, &[c"profSetProfCommand"])?;
        // SAFETY: that is its type in libprofapi's header.
        let set_hook = unsafe { function(switchboard_handle, c"MsprofRegisterProfileCallback") }?;
        if request.is_old_generation != 0 {
            require(switchboard, &[c"profRegCtrlCallback", c"profRegReporterCallback"])?;
        }
        require(driver, &DRIVER_FUNCTIONS)?;
        let nudge = (request.is_old_generation != 0)
            .then(Nudge::prepare)
            .transpose()?;

        let handle = loader::open(&request.library, libc::RTLD_NOW)?;
        let images = Image::of(switchboard_handle).zip(Image::of(handle));
        let Some(images) = images.filter(|(_, mspti)| exit_list.drop_destructors_of(mspti)) else {
            return Err(Answer::new(outcome::DESTRUCTORS_STAY));
        };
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
                images,
                set_hook: nudge.is_none().then_some(set_hook),
                nudge: nudge.map(|nudge| nudge.through(handle)).transpose()?,
            })
        }
    }

    pub fn subscribe(self) -> Result<Subscriber, Answer> {
        let is_first = !lifecycle::mspti_has_run();
        let subscriber = self.take_subscription()?;
        if is_first && !hooks::learn_launch_hook(&self.images.0, &self.images.1) {
            subscriber.stop();
            return self.take_subscription();
        }
        Ok(subscriber)
    }

    /// When another client is subscribed, nothing else is called: any further call would end or steal its data.
    fn take_subscription(self) -> Result<Subscriber, Answer> {
        let mut handle = 0;
        match (self.subscribe)(&mut handle, ptr::null(), ptr::null()) {
            0 => {}
            MULTIPLE_SUBSCRIBERS => return Err(Answer::new(outcome::ALREADY_SUBSCRIBED)),
            code => return Err(Answer::call_failed(c"msptiSubscribe", code)),
        }
        lifecycle::note_that_mspti_runs();
        let registered = (self.register_callbacks)(buffers::lend, buffers::take_back);
        let prepared = match registered {
            0 => self.nudge.map_or(Ok(()), Nudge::reveal_open_devices),
            code => Err(Answer::call_failed(c"msptiActivityRegisterCallbacks", code)),
        };
        match prepared {
            Ok(()) => hooks::allow_muting(self.set_hook),
            Err(_) => _ = (self.unsubscribe)(handle),
        }
        prepared.map(|()| Subscriber {
            library: self,
            handle,
            kinds: 0,
            has_disabled_domain: false,
        })
    }
}

fn require(library: &[u8; PATH_BYTES], functions: &[&'static CStr]) -> Result<Handle, Answer> {
    let handle = loader::open(library, libc::RTLD_LAZY)?;
    // SAFETY: the result is never called.
    functions
        .iter()
        .try_for_each(|name| unsafe { function::<usize>(handle, name) }.map(drop))?;
    Ok(handle)
}

impl Subscriber {
    /// Enables those of `wanted` that this version knows, and returns them. Markers stop if they are not wanted. The
    /// device's kinds stay on until the end, as the launches that wait when one is disabled are never answered.
    pub fn select(&mut self, wanted: u32) -> u32 {
        let is_wanted = |kind: u16| wanted & (1 << kind) != 0;
        if !is_wanted(kind::MARKER) {
            self.disable(kind::MARKER);
        }
        self.disable_collective_markers(is_wanted(kind::MARKER) && !is_wanted(kind::COLLECTIVE_MARKERS));
        match is_wanted(kind::KERNEL) && self.kinds & (1 << kind::KERNEL) == 0 {
            // Enabling returns once the device's channel is open.
            true => hooks::passing_only_graphs(|| self.enable(wanted)),
            false => self.enable(wanted),
        }
        (self.kinds | 1 << kind::COLLECTIVE_MARKERS) & wanted
    }

    fn enable(&mut self, wanted: u32) {
        for kind in ENABLE_ORDER {
            let bit = 1 << kind;
            if wanted & !self.kinds & bit != 0 && (self.library.enable)(kind.into()) == 0 {
                self.kinds |= bit;
            }
        }
    }

    fn disable(&mut self, kind: u16) {
        if self.kinds & (1 << kind) != 0 {
            (self.library.disable)(kind.into());
            self.kinds &= !(1 << kind);
        }
    }

    fn disable_collective_markers(&mut self, is_disabled: bool) {
        let switch = if is_disabled {
            self.library.disable_domain
        } else {
            self.library.enable_domain
        };
        if let Some(switch) = switch.filter(|_| self.has_disabled_domain != is_disabled) {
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
        ENABLE_ORDER.into_iter().for_each(|kind| self.disable(kind));
        self.disable_collective_markers(false);
        self.flush();
    }
}
