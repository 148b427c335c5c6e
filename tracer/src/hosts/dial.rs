//! Opens a shell on a host, and retries ssh connections that are dropped.
//!
//! sshd drops some connections while more than ten have yet to log in. All of ours may pass one jump host, so those
//! that close before the shell answers are made again, after a random pause that grows.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::info;
use tokio::runtime::Handle;
use tracer_analysis::model::Diagnostic;

use super::bootstrap;
use super::connection::Connection;
use super::destination::Destination;
use crate::os::Caller;

const SSH_FAILED: i32 = 255;
const MAX_ATTEMPTS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// What ssh says, in lower case, where another attempt would not help. Some of these could get the user locked out.
const PERMANENT_ERRORS: [&str; 15] = [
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
pub async fn dial(
    to: &Destination,
    caller: &Caller,
    pipes: &Handle,
    timeout: Duration,
) -> Result<(Connection, String)> {
    let deadline = Instant::now() + timeout;
    let mut attempts = 0;
    loop {
        let connection = Connection::open(&to.command, caller, pipes).await?;
        let error = match bootstrap::greet(&connection, timeout).await {
            Ok(answer) => return Ok((connection, answer)),
            Err(error) => error.to_string(),
        };
        let exit_code = connection.close().await;
        let is_permanent = PERMANENT_ERRORS
            .iter()
            .any(|words| error.to_lowercase().contains(words));
        if !to.is_ssh || is_permanent || exit_code != Some(SSH_FAILED) {
            bail!(Diagnostic::new(error).with_advice(&to.advice));
        }
        let pause = (FIRST_PAUSE * (1 << attempts))
            .min(MAX_PAUSE)
            .mul_f64(0.5 + fastrand::f64());
        attempts += 1;
        if attempts == MAX_ATTEMPTS || Instant::now() + pause > deadline {
            let advice = "If it does, a jump host may be dropping connections: lower --parallel.";
            bail!(
                Diagnostic::new(format!("{error} (attempt {attempts})"))
                    .with_advice(format!("{} {advice}", to.advice))
            );
        }
        info!("{}: {error}; trying again", to.name);
        tokio::time::sleep(pause).await;
    }
}
