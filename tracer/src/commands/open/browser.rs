//! Starts the user's browser.
//!
//! Every user of a host can read a command line. So the browser is not given the address, which has the token, but a
//! page that only this user can read, and that leads there.

use std::env;
use std::io::{self, Write};
use std::process::{Command, Stdio};

use tempfile::NamedTempFile;

const OPENER: &str = if cfg!(target_os = "macos") {
    "open"
} else if cfg!(windows) {
    "explorer"
} else {
    "xdg-open"
};

/// The page that the browser was started with. Dropping it removes the file.
pub struct LaunchPage {
    _file: NamedTempFile,
}

/// Starts nothing, and returns `None`, as root or without a display. `url` must need no escaping in HTML.
pub fn start_browser(url: &str) -> io::Result<Option<LaunchPage>> {
    if is_root() || !has_display() {
        return Ok(None);
    }
    let mut file = tempfile::Builder::new()
        .prefix("npu-trace-open-")
        .suffix(".html")
        .tempfile()?;
    writeln!(
        file,
        r#"<!doctype html><meta http-equiv="refresh" content="0; url={url}"><a href="{url}">Open the trace</a>"#
    )?;
    let mut command = Command::new(OPENER);
    command.arg(file.path());
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    // The Ctrl-C that ends the server must not end the browser.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    // It is not waited for, because it may last as long as the browser.
    let explain = |error: io::Error| io::Error::new(error.kind(), format!("{OPENER}: {error}"));
    command.spawn().map_err(explain)?;
    Ok(Some(LaunchPage { _file: file }))
}

#[cfg(unix)]
fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Explorer starts a program with the rights of the desktop, whatever ours are.
#[cfg(not(unix))]
fn is_root() -> bool {
    false
}

fn has_display() -> bool {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    cfg!(any(target_os = "macos", windows)) || is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")
}
