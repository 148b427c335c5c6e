//! The hooks of libprofapi through which CANN's libraries report to libmspti.
//!
//! MSPTI can only stop the host's reports and the device's together. Muting the hooks stops the host's alone. From
//! CANN 9 on, each subscription sets them anew; before that they are set once, and must be left as they are.

use core::ffi::c_void;
use core::mem;
use core::sync::atomic::{AtomicUsize, Ordering};

const LAUNCHES: i32 = 4;
const CALLS: i32 = 9;

/// `MsprofRegisterProfileCallback`.
pub type SetHook = extern "C" fn(i32, *const (), u32) -> i32;

/// 0 unless the hooks belong to our subscription, and may be muted.
static SET_HOOK: AtomicUsize = AtomicUsize::new(0);

pub fn allow_muting(set_hook: Option<SetHook>) {
    SET_HOOK.store(set_hook.map_or(0, |function| function as usize), Ordering::SeqCst);
}

/// Returns whether it could be done.
pub fn mute_launches() -> bool {
    mute(LAUNCHES)
}

pub fn mute_calls() {
    mute(CALLS);
}

/// The hook is replaced and not cleared, as a thread of the job may have seen that it is set, and be about to call it.
fn mute(hook: i32) -> bool {
    extern "C" fn ignore(_is_aging: u32, _report: *const c_void) -> i32 {
        0
    }
    // SAFETY: the value is 0 or a function of that type, in a library that is never unloaded.
    let set_hook = unsafe { mem::transmute::<usize, Option<SetHook>>(SET_HOOK.load(Ordering::SeqCst)) };
    set_hook.is_some_and(|set_hook| set_hook(hook, ignore as *const (), size_of::<usize>() as u32) == 0)
}
