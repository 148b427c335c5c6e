//! The terminal: results on standard output, and progress, warnings and errors on standard error.
//!
//! Writes never fail, since a capture must finish its file even when the terminal has gone. A result that was lost
//! is told of at the end.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::FileTypeExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, bail};
use log::{LevelFilter, Log, Metadata, Record};
use tracer_analysis::model::Diagnostic;
pub use tracer_analysis::model::text::{padded, printable, shorten, wrap};

/// A status line is on the screen, with no newline after it.
static HAS_STATUS: AtomicBool = AtomicBool::new(false);
/// Why a result could not be written.
static RESULT_ERROR: OnceLock<io::Error> = OnceLock::new();

pub fn is_live() -> bool {
    io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

fn width() -> Option<usize> {
    terminal_size::terminal_size_of(io::stderr()).map(|(width, _)| usize::from(width.0).max(40))
}

/// For prose on standard output.
pub fn result_width() -> usize {
    terminal_size::terminal_size_of(io::stdout()).map_or(80, |(width, _)| usize::from(width.0).clamp(40, 120))
}

fn write(text: &str) {
    let clear = if HAS_STATUS.swap(false, Ordering::Relaxed) {
        "\r\x1b[K"
    } else {
        ""
    };
    let _ = io::stderr().write_all(format!("{clear}{text}").as_bytes());
}

fn status(text: &str) {
    write(&shorten(&printable(text), width().unwrap_or(80) - 1));
    HAS_STATUS.store(true, Ordering::Relaxed);
}

/// A line that on a live terminal the next one replaces.
pub fn progress(text: &str) {
    if is_live() { status(text) } else { line(text) }
}

/// Writes to standard output. A trace is safe whether or not anyone still reads that.
pub fn result(text: &str) {
    write("");
    note_outcome(io::stdout().write_all(text.as_bytes()));
}

/// Of a write to standard output. A reader that has gone, such as `head` or a terminal that hung up, wants no more.
pub fn note_outcome(written: io::Result<()>) {
    let has_gone = |error: &io::Error| {
        let is_device = || fs::metadata("/proc/self/fd/1").is_ok_and(|it| it.file_type().is_char_device());
        error.kind() == io::ErrorKind::BrokenPipe || (error.raw_os_error() == Some(libc::EIO) && is_device())
    };
    if let Some(error) = written
        .and_then(|()| io::stdout().flush())
        .err()
        .filter(|it| !has_gone(it))
    {
        let _ = RESULT_ERROR.set(error);
    }
}

pub fn check_results() -> Result<()> {
    let Some(error) = RESULT_ERROR.get() else {
        return Ok(());
    };
    bail!(
        Diagnostic::new(format!("cannot write to standard output: {error}"))
            .with_advice("Free some space, or send it elsewhere.")
    )
}

pub fn confirm(question: &str) -> bool {
    write(question);
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok()
        && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

pub fn line(text: &str) {
    labelled("", "", text);
}

pub fn note(text: &str) {
    labelled("note: ", "1", text);
}

pub fn warning(text: &str) {
    labelled("warning: ", "1;33", text);
}

pub fn error(diagnostic: &Diagnostic) {
    labelled("error: ", "1;31", &with_advice(diagnostic));
}

/// The text, and the advice on the lines after it.
pub fn with_advice(diagnostic: &Diagnostic) -> String {
    match &diagnostic.advice {
        Some(advice) => format!("{}\n{advice}", diagnostic.text),
        None => diagnostic.text.clone(),
    }
}

fn labelled(label: &str, colour: &str, text: &str) {
    let is_coloured =
        is_live() && !label.is_empty() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let shown = if is_coloured {
        format!("\x1b[{colour}m{label}\x1b[0m")
    } else {
        label.into()
    };
    write(&format!(
        "{shown}{}\n",
        wrap(text, label.len(), 2, width().unwrap_or(usize::MAX))
    ));
}

struct Logger(Instant);

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let text = printable(&record.args().to_string());
        write(&format!(
            "[{:7.3} {}] {text}\n",
            self.0.elapsed().as_secs_f64(),
            record.target()
        ));
    }

    fn flush(&self) {}
}

pub fn start_logging(verbosity: u8) {
    if verbosity > 0 && log::set_boxed_logger(Box::new(Logger(Instant::now()))).is_ok() {
        log::set_max_level(if verbosity == 1 {
            LevelFilter::Info
        } else {
            LevelFilter::Debug
        });
    }
}
