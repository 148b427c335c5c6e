//! The hooks of libprofapi through which CANN's libraries report to libmspti.
//!
//! MSPTI turns the host's reports on before the device's, and off after them, so launches at either end would never be
//! answered. Muting the hooks closes both gaps. From CANN 9 on, each subscription sets them anew; before that they are
//! set once, and must be left as they are.

use core::ffi::c_void;
use core::sync::atomic::{AtomicUsize, Ordering};
use core::{mem, ptr};

use crate::image::Image;

const LAUNCHES: i32 = 4;
const CALLS: i32 = 9;

/// `MsprofRegisterProfileCallback`.
pub type SetHook = extern "C" fn(i32, *const (), u32) -> i32;

type LaunchHook = unsafe extern "C" fn(u32, *const c_void, u32) -> i32;

/// libmspti's, or 0 while it is not known.
static OWN_LAUNCH_HOOK: AtomicUsize = AtomicUsize::new(0);
/// 0 unless the hooks belong to our subscription, and may be muted.
static SET_HOOK: AtomicUsize = AtomicUsize::new(0);

pub fn allow_muting(set_hook: Option<SetHook>) {
    SET_HOOK.store(set_hook.map_or(0, |function| function as usize), Ordering::SeqCst);
}

/// Returns whether it could be done.
pub fn mute_launches() -> bool {
    set(LAUNCHES, ignore as *const ())
}

pub fn mute_calls() {
    set(CALLS, ignore as *const ());
}

/// Runs `work` while libmspti hears only of the tasks of graphs, which are announced once and for all.
pub fn passing_only_graphs(work: impl FnOnce()) {
    let own_hook = OWN_LAUNCH_HOOK.load(Ordering::SeqCst);
    let is_filtered = own_hook != 0 && set(LAUNCHES, pass_graph_task as *const ());
    work();
    if is_filtered {
        set(LAUNCHES, own_hook as *const ());
    }
}

/// libprofapi has no way to ask for a hook. So this one is replaced, and is what stood in the word that changed.
/// If this returns false, it is lost until the next subscription.
pub fn learn_launch_hook(switchboard: &Image, mspti: &Image) -> bool {
    let mut before = [(ptr::null(), 0); 64];
    let pointers_into_mspti = switchboard
        .variables()
        .filter(|(_, value)| mspti.contains(*value));
    before
        .iter_mut()
        .zip(pointers_into_mspti)
        .for_each(|(slot, word)| *slot = word);
    if !mute_launches() {
        return true;
    }
    let mut replaced = switchboard
        .variables()
        .filter(|(_, value)| *value == ignore as *const () as usize);
    let own_hook = replaced.find_map(|(address, _)| before.iter().find(|it| it.0 == address).map(|it| it.1));
    OWN_LAUNCH_HOOK.store(own_hook.unwrap_or(0), Ordering::SeqCst);
    own_hook.is_some_and(|hook| set(LAUNCHES, hook as *const ()))
}

/// A hook is replaced and never cleared, as a thread of the job may have seen that it is set, and be about to call it.
fn set(hook: i32, function: *const ()) -> bool {
    // SAFETY: the value is 0 or a function of that type, in a library that is never unloaded.
    let set_hook = unsafe { mem::transmute::<usize, Option<SetHook>>(SET_HOOK.load(Ordering::SeqCst)) };
    set_hook.is_some_and(|set_hook| set_hook(hook, function, size_of::<usize>() as u32) == 0)
}

extern "C" fn ignore(_is_ordinary: u32, _report: *const c_void) -> i32 {
    0
}

extern "C" fn pass_graph_task(is_ordinary: u32, report: *const c_void, size: u32) -> i32 {
    // SAFETY: the value is 0 or the hook that libmspti set, and that library is never unloaded.
    let own_hook =
        unsafe { mem::transmute::<usize, Option<LaunchHook>>(OWN_LAUNCH_HOOK.load(Ordering::SeqCst)) };
    // SAFETY: the report is passed on just as it came.
    own_hook
        .filter(|_| is_ordinary == 0)
        .map_or(0, |hook| unsafe { hook(is_ordinary, report, size) })
}
