//! How a process ended.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::language::tr;

/// The signals that end processes: the number, the name, and the words of shells and of Slurm.
const SIGNALS: [(u32, &str, &str); 9] = [
    (1, "SIGHUP", "Hangup"),
    (2, "SIGINT", "Interrupt"),
    (4, "SIGILL", "Illegal instruction"),
    (6, "SIGABRT", "Aborted"),
    (7, "SIGBUS", "Bus error"),
    (8, "SIGFPE", "Floating point exception"),
    (9, "SIGKILL", "Killed"),
    (11, "SIGSEGV", "Segmentation fault"),
    (15, "SIGTERM", "Terminated"),
];

/// An exit code or a signal.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum ExitStatus {
    /// The process exited with this status.
    Code(u32),
    /// This signal ended the process.
    Signal(u32),
}

impl ExitStatus {
    /// The status of an uncaught Python exception.
    pub const EXCEPTION: Self = Self::Code(1);
    /// SIGABRT, with which torch's watchdog also ends a victim.
    pub const ABORTED: Self = Self::Signal(6);
    /// SIGKILL.
    pub const KILLED: Self = Self::Signal(9);
    /// SIGTERM.
    pub const TERMINATED: Self = Self::Signal(15);

    /// Python gives a signal as a negative status, and a shell adds 128.
    pub fn of_number(status: i32) -> Self {
        match status.unsigned_abs() {
            signal if status < 0 => Self::Signal(signal),
            code if SIGNALS.iter().any(|(signal, ..)| 128 + signal == code) => Self::Signal(code - 128),
            code => Self::Code(code),
        }
    }

    /// The signal whose name or description the text starts with.
    pub fn of_signal_name(text: &str) -> Option<Self> {
        let mut signals = SIGNALS.iter();
        let (number, ..) =
            signals.find(|(_, name, words)| text.starts_with(name) || text.starts_with(words))?;
        Some(Self::Signal(*number))
    }
}

/// The rest of a sentence about the process, such as `was ended by signal 9 (SIGKILL)`.
impl fmt::Display for ExitStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => formatter.write_str(&tr!("exited with status {code}", code)),
            Self::Signal(signal) => match SIGNALS.iter().find(|(number, ..)| *number == signal) {
                Some((_, name, _)) => {
                    formatter.write_str(&tr!("was ended by signal {signal} ({name})", signal, name))
                }
                None => formatter.write_str(&tr!("was ended by signal {signal}", signal)),
            },
        }
    }
}
