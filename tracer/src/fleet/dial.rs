//! Gets a shell on a host to answer.
//!
//! sshd drops some connections while more than ten have yet to log in. All of ours may pass one jump host, so those
//! that close before the shell answers are made again, after a random pause that grows.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::info;

use super::connection::Connection;
use super::{Destination, bootstrap};
use crate::caller::Caller;

const SSH_FAILED: i32 = 255;
const ATTEMPTS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// What ssh says, in lower case, where another attempt would not help. Some of these could get the user locked out.
const LASTING_FAULTS: [&str; 15] = [
    "permission denied",
    "authentication fail",
    "host key",
    "could not resolve",
    "no route to host",
    "unreachable",
    "connection refused",
    "connection timed out",
    "open failed",
    "unable to negotiate",
    "bad ",
    "usage:",
    "command-line",
    "not found",
    "no such file",
];

/// Returns the connection, and the shell's answer to the greeting.
pub fn dial(to: &Destination, caller: &Caller, timeout: Duration) -> Result<(Connection, String)> {
    let deadline = Instant::now() + timeout;
    let mut attempts = 0;
    loop {
        let mut connection = Connection::open(to, caller)?;
        let error = match bootstrap::greet(&connection, timeout) {
            Ok(answer) => return Ok((connection, answer)),
            Err(error) => error.to_string(),
        };
        let is_lasting = LASTING_FAULTS.iter().any(|fault| error.to_lowercase().contains(fault));
        if !to.is_ssh || is_lasting || connection.exit_code() != Some(SSH_FAILED) {
            bail!("{error}\n{}", to.remedy);
        }
        let pause = (FIRST_PAUSE * (1 << attempts)).min(LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64());
        attempts += 1;
        if attempts == ATTEMPTS || Instant::now() + pause > deadline {
            bail!(
                "{error} (attempt {attempts})\n{} If it does, a jump host may be dropping connections: lower --parallel.",
                to.remedy
            );
        }
        info!("{}: {error}; trying again", to.name);
        thread::sleep(pause);
    }
}
