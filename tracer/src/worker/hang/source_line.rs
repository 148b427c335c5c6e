//! Reads the line of Python source at which a thread is, and recognises an endless loop there.

use std::fs;
use std::io::Read;
use std::sync::mpsc;
use std::time::Duration;

use tracer_analysis::model::snapshot::ThreadSnapshot;

use crate::os::threads;
use crate::target::Process;

/// The file may be on the very file system on which the job hangs.
const READ_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_LINE_CHARS: usize = 200;

/// Sets the thread's `source` and `is_endless`, if its file can be read.
pub(super) fn add_to(thread: &mut ThreadSnapshot, process: &Process) {
    let Some(frame) = thread.location().cloned() else {
        return;
    };
    let Some(line_number) = frame.line else { return };
    let Some(text) = read_with_timeout(process, &frame.file) else {
        return;
    };
    let lines: Vec<&str> = text.lines().collect();
    let line_number = line_number as usize;
    let line = line_number.checked_sub(1).and_then(|index| lines.get(index));
    thread.source = line.map(|line| line.trim().chars().take(MAX_LINE_CHARS).collect());
    thread.is_endless = thread.python.first() == Some(&frame) && is_in_endless_loop(&lines, line_number);
}

fn read_with_timeout(process: &Process, path: &str) -> Option<String> {
    let process = process.clone();
    let path = path.to_owned();
    let (sender, text) = mpsc::channel();
    threads::spawn("source file", move || sender.send(read(&process, &path))).ok()?;
    text.recv_timeout(READ_TIMEOUT).ok()?
}

/// `path` is as the process sees it, and may be relative.
fn read(process: &Process, path: &str) -> Option<String> {
    let working_directory = fs::read_link(process.path("cwd")).ok()?;
    let file = process.open_file(&working_directory.join(path))?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Whether a line begins a `while True:` that only passes or sleeps, or is the first line in one. Lines count from 1.
fn is_in_endless_loop(lines: &[&str], line_number: usize) -> bool {
    let mut this_or_previous = line_number.saturating_sub(2)..line_number.min(lines.len());
    this_or_previous.any(|index| {
        let head = lines[index];
        let code = without_comment(head);
        let Some(rest_of_line) = code.strip_prefix("while True:").or(code.strip_prefix("while 1:")) else {
            return false;
        };
        let is_in_body =
            |line: &&str| without_comment(line).is_empty() || indentation(line) > indentation(head);
        let body: Vec<&str> = lines[index + 1..]
            .iter()
            .copied()
            .take_while(is_in_body)
            .collect();
        let holds_the_line = index + 1 == line_number || !body.is_empty();
        holds_the_line && is_idle(rest_of_line) && body.into_iter().all(is_idle)
    })
}

fn without_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or_default().trim()
}

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

fn is_idle(line: &str) -> bool {
    let code = without_comment(line);
    matches!(code, "" | "pass") || code.starts_with("time.sleep(") || code.starts_with("sleep(")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_endless_at(text: &str, line_number: usize) -> bool {
        is_in_endless_loop(&text.lines().collect::<Vec<_>>(), line_number)
    }

    #[test]
    fn a_loop_that_only_passes_or_sleeps_is_endless() {
        assert!(is_endless_at("while True:\n  time.sleep(9)  # wait\nstep()", 2));
        assert!(is_endless_at("while 1: pass\nstep()", 1));
    }

    #[test]
    fn a_loop_with_work_or_a_condition_is_not_endless() {
        assert!(!is_endless_at("while True:\n  time.sleep(9)\n\n  step()", 2));
        assert!(!is_endless_at("while busy():\n  pass", 2));
    }

    #[test]
    fn a_line_outside_the_loop_or_the_file_is_not_endless() {
        assert!(!is_endless_at("while True: pass\ntime.sleep(9)", 2));
        assert!(!is_endless_at("", 7));
    }
}
