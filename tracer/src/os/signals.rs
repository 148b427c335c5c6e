//! The signals with which a user stops or steers a command.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::threads;

/// Counts how often the user has asked a command to stop.
#[derive(Clone, Default)]
pub struct Interruptions(Arc<AtomicUsize>);

/// What a signal asks of a monitor.
#[derive(Clone, Copy, PartialEq)]
pub enum MonitorSignal {
    Stop,
    Dump,
}

impl Interruptions {
    /// From now on, Ctrl-C, SIGTERM and a SIGHUP that is not ignored are counted, and do not end the process.
    pub fn catch(&self) -> io::Result<()> {
        for signal in stop_signals() {
            // A dropped connection sends several hang-ups. Only Ctrl-C can ask a second time.
            let limit = if signal == SIGINT { usize::MAX } else { 1 };
            self.count_up_to(signal, limit)?;
        }
        Ok(())
    }

    /// From now on, the first Ctrl-C is counted. The second ends the process.
    pub fn catch_first_ctrl_c(&self) -> io::Result<()> {
        let was_pressed = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register_conditional_default(SIGINT, was_pressed.clone())?;
        signal_hook::flag::register(SIGINT, was_pressed)?;
        self.count_up_to(SIGINT, 1)
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    fn count_up_to(&self, signal: i32, limit: usize) -> io::Result<()> {
        let counter = self.0.clone();
        let increment = move || {
            let next = |count: usize| (count < limit).then(|| count + 1);
            let _ = counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        };
        // SAFETY: the handler only updates an atomic.
        unsafe { signal_hook::low_level::register(signal, increment) }.map(drop)
    }
}

/// Calls `handle` on a thread of its own for each signal. A Ctrl-C after a stop ends the process at once.
pub fn handle_monitor_signals(handle: impl Fn(MonitorSignal) + Send + 'static) -> io::Result<()> {
    let is_stopping = Arc::new(AtomicBool::new(false));
    let stop_signals = stop_signals();
    // Actions run in the order of registration. After the next, this could find the flag set by its own signal.
    signal_hook::flag::register_conditional_default(SIGINT, is_stopping.clone())?;
    let mut signals = Signals::new(stop_signals.into_iter().chain([SIGUSR1]))?;
    threads::spawn("signals", move || {
        for signal in &mut signals {
            if signal == SIGUSR1 {
                handle(MonitorSignal::Dump);
            } else {
                is_stopping.store(true, Ordering::Relaxed);
                handle(MonitorSignal::Stop);
            }
        }
    })?;
    Ok(())
}

fn stop_signals() -> Vec<i32> {
    if is_hang_up_ignored() {
        vec![SIGINT, SIGTERM]
    } else {
        vec![SIGINT, SIGTERM, SIGHUP]
    }
}

/// Under `nohup`, a command is meant to outlive its terminal. Call this before a handler of SIGHUP is set.
pub fn is_hang_up_ignored() -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in the old one, and all zeros are a valid action too.
    unsafe {
        libc::sigaction(SIGHUP, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Makes a limit on the size of files fail the write, like a full disk, and not end the process.
pub fn survive_size_limit() -> io::Result<()> {
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
}
