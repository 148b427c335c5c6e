//! The terminal: results on standard output, and progress, warnings and errors on standard error.
//!
//! Writes never fail, since a capture must finish its file even when the terminal has gone. If a result could not be
//! written, [`check_results`] says so at the end.

use std::env;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, bail};
use log::{LevelFilter, Log, Metadata, Record};
use terminal_size::{Width, terminal_size_of};
use tracer_analysis::model::Diagnostic;
use tracer_analysis::model::text::{printable, shorten, wrap};

/// The width that is assumed where there is no terminal to ask.
const DEFAULT_WIDTH: usize = 80;
const MIN_WIDTH: usize = 40;
/// Longer lines of prose are hard to read.
const MAX_RESULT_WIDTH: usize = 120;
/// The lines of a message after its first are indented by this much.
const MESSAGE_INDENT: usize = 2;

const CLEAR_LINE: &str = "\r\x1b[K";
const BOLD: &str = "\x1b[1m";
const BOLD_YELLOW: &str = "\x1b[1;33m";
const BOLD_RED: &str = "\x1b[1;31m";
const RESET_STYLE: &str = "\x1b[0m";

/// Whether a line of progress is on the screen, with no newline after it.
static IS_PROGRESS_SHOWN: AtomicBool = AtomicBool::new(false);
/// Why a result could not be written.
static RESULT_ERROR: OnceLock<io::Error> = OnceLock::new();

/// Whether standard error is a terminal on which a line can be replaced.
pub fn is_live() -> bool {
    io::stderr().is_terminal() && env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// The width to which prose on standard output is wrapped.
pub fn result_width() -> usize {
    match terminal_size_of(io::stdout()) {
        Some((Width(width), _)) => usize::from(width).clamp(MIN_WIDTH, MAX_RESULT_WIDTH),
        None => DEFAULT_WIDTH,
    }
}

fn stderr_width() -> Option<usize> {
    let (Width(width), _) = terminal_size_of(io::stderr())?;
    Some(usize::from(width).max(MIN_WIDTH))
}

/// Writes to standard error, in place of the line of progress if one is shown.
fn write_stderr(text: &str) {
    let was_progress_shown = IS_PROGRESS_SHOWN.swap(false, Ordering::Relaxed);
    let clear = if was_progress_shown { CLEAR_LINE } else { "" };
    let _ = io::stderr().write_all(format!("{clear}{text}").as_bytes());
}

/// Shows a line of progress. On a live terminal, whatever is written next replaces it.
pub fn progress(text: &str) {
    if !is_live() {
        return line(text);
    }
    // Text in the last column would move the cursor to the next line.
    let max_width = stderr_width().unwrap_or(DEFAULT_WIDTH) - 1;
    write_stderr(&shorten(&printable(text), max_width));
    IS_PROGRESS_SHOWN.store(true, Ordering::Relaxed);
}

/// Writes a result to standard output.
pub fn result(text: &str) {
    // This clears the line of progress.
    write_stderr("");
    record_result_write(io::stdout().write_all(text.as_bytes()));
}

/// Flushes standard output after a write, and keeps the first error for [`check_results`].
///
/// It is no error if the reader has gone, as `head` does, or a terminal that hangs up.
pub fn record_result_write(written: io::Result<()>) {
    if let Err(error) = written.and_then(|()| io::stdout().flush())
        && error.kind() != ErrorKind::BrokenPipe
        && !is_hang_up(&error)
    {
        let _ = RESULT_ERROR.set(error);
    }
}

/// A terminal that has hung up gives the same error as a broken disk, but it is a character device.
#[cfg(target_os = "linux")]
fn is_hang_up(error: &io::Error) -> bool {
    use std::os::unix::fs::FileTypeExt;

    error.raw_os_error() == Some(libc::EIO)
        && std::fs::metadata("/proc/self/fd/1").is_ok_and(|stdout| stdout.file_type().is_char_device())
}

#[cfg(not(target_os = "linux"))]
fn is_hang_up(_: &io::Error) -> bool {
    false
}

/// It is an error if a result could not be written.
pub fn check_results() -> Result<()> {
    if let Some(error) = RESULT_ERROR.get() {
        bail!(
            Diagnostic::new(format!("cannot write to standard output: {error}"))
                .with_advice("Free some space, or send it elsewhere.")
        );
    }
    Ok(())
}

/// Asks a question, and returns whether the answer is yes.
pub fn confirm(question: &str) -> bool {
    write_stderr(question);
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok() && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

/// Shows a message with no label.
pub fn line(text: &str) {
    write_stderr(&wrap_message(text, 0));
}

pub fn note(text: &str) {
    labelled("note: ", BOLD, text);
}

pub fn warning(text: &str) {
    labelled("warning: ", BOLD_YELLOW, text);
}

pub fn error(diagnostic: &Diagnostic) {
    labelled("error: ", BOLD_RED, &with_advice(diagnostic));
}

/// The text of a diagnostic, and its advice on the lines after it.
pub fn with_advice(diagnostic: &Diagnostic) -> String {
    match &diagnostic.advice {
        Some(advice) => format!("{}\n{advice}", diagnostic.text),
        None => diagnostic.text.clone(),
    }
}

fn labelled(label: &str, style: &str, text: &str) {
    let message = wrap_message(text, label.len());
    let has_colour = is_live() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if has_colour {
        write_stderr(&format!("{style}{label}{RESET_STYLE}{message}"));
    } else {
        write_stderr(&format!("{label}{message}"));
    }
}

/// In a log, lines are not broken, so that they can be searched.
fn wrap_message(text: &str, column: usize) -> String {
    wrap(text, column, MESSAGE_INDENT, stderr_width().unwrap_or(usize::MAX)) + "\n"
}

/// Writes the lines of `--verbose`, each with the seconds since the start.
struct Logger {
    started_at: Instant,
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let seconds = self.started_at.elapsed().as_secs_f64();
        let text = printable(&record.args().to_string());
        write_stderr(&format!("[{seconds:7.3} {}] {text}\n", record.target()));
    }

    fn flush(&self) {}
}

/// `verbosity` is how often `--verbose` was given.
pub fn start_logging(verbosity: u8) {
    let level = match verbosity {
        0 => return,
        1 => LevelFilter::Info,
        _ => LevelFilter::Debug,
    };
    let logger = Logger {
        started_at: Instant::now(),
    };
    if log::set_boxed_logger(Box::new(logger)).is_ok() {
        log::set_max_level(level);
    }
}
