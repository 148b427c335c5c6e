//! The hooks of libprofapi through which CANN's libraries report to libmspti.
//!
//! MSPTI turns the host's reports on before the device's, and off after them, so launches at either end would never be
//! answered. Muting the hooks closes both gaps. From CANN 9 on, each subscription sets them anew; before that they are
//! set once, and must be left as they are.

use core::ffi::c_void;
use core::mem;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::image::{Image, Variable};

/// libprofapi's numbers for the hooks that report launches and calls.
const LAUNCHES: i32 = 4;
const CALLS: i32 = 9;

/// How many of libprofapi's pointers into libmspti are noted, to find the launch hook among them.
const MAX_CANDIDATES: usize = 64;

/// The type of libprofapi's `MsprofRegisterProfileCallback`.
pub type SetHook = extern "C" fn(i32, *const (), u32) -> i32;

type LaunchHook = unsafe extern "C" fn(u32, *const c_void, u32) -> i32;

/// libmspti's hook for launches, or 0 while it is not known.
static MSPTI_LAUNCH_HOOK: AtomicUsize = AtomicUsize::new(0);
/// A [`SetHook`] while the hooks belong to our subscription and may be muted, and 0 otherwise.
static SET_HOOK: AtomicUsize = AtomicUsize::new(0);

/// With `None`, this forbids muting again.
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

/// Runs `work` while libmspti is told only of the tasks of graphs, which are announced once and for all.
pub fn passing_only_graphs(work: impl FnOnce()) {
    let mspti_hook = MSPTI_LAUNCH_HOOK.load(Ordering::SeqCst);
    let is_filtered = mspti_hook != 0 && set(LAUNCHES, pass_graph_task as *const ());
    work();
    if is_filtered {
        set(LAUNCHES, mspti_hook as *const ());
    }
}

/// Finds libmspti's hook for launches.
///
/// libprofapi has no way to ask for a hook. So the hook is replaced, and it is the old value of the variable that
/// changed. If this returns false, the hook could not be put back, and is lost until the next subscription.
pub fn learn_launch_hook(profapi: &Image, mspti: &Image) -> bool {
    let mut candidates = [Variable { address: 0, value: 0 }; MAX_CANDIDATES];
    let pointers_into_mspti = profapi
        .variables()
        .filter(|variable| mspti.contains(variable.value));
    for (candidate, variable) in candidates.iter_mut().zip(pointers_into_mspti) {
        *candidate = variable;
    }
    if !mute_launches() {
        return true;
    }
    let old_value_of = |variable: Variable| {
        let candidate = candidates
            .iter()
            .find(|candidate| candidate.address == variable.address)?;
        Some(candidate.value)
    };
    let mspti_hook = profapi
        .variables()
        .filter(|variable| variable.value == ignore as *const () as usize)
        .find_map(old_value_of);
    MSPTI_LAUNCH_HOOK.store(mspti_hook.unwrap_or(0), Ordering::SeqCst);
    mspti_hook.is_some_and(|hook| set(LAUNCHES, hook as *const ()))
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
    let mspti_hook =
        unsafe { mem::transmute::<usize, Option<LaunchHook>>(MSPTI_LAUNCH_HOOK.load(Ordering::SeqCst)) };
    match mspti_hook {
        // SAFETY: the report is passed on just as it came.
        Some(hook) if is_ordinary == 0 => unsafe { hook(is_ordinary, report, size) },
        _ => 0,
    }
}
