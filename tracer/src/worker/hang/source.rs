//! The text of the lines at which a thread stands.

use std::io::Read;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tracer_analysis::model::Frame;
use tracer_analysis::model::snapshot::ThreadSnapshot;

use crate::target::Process;

/// The file may be on the very file system that the job hangs on.
const PATIENCE: Duration = Duration::from_millis(200);
const LARGEST_FILE: u64 = 4 << 20;

pub fn add(process: &Process, thread: &mut ThreadSnapshot) {
    let Some((frame, line)) = thread
        .location()
        .and_then(|it| Some((it.clone(), it.line? as usize)))
    else {
        return;
    };
    let Some(text) = text_of(process, &frame) else {
        return;
    };
    let lines: Vec<&str> = text.lines().collect();
    thread.source = lines
        .get(line.wrapping_sub(1))
        .map(|it| it.trim().chars().take(200).collect());
    thread.is_endless = thread.python.first() == Some(&frame) && is_endless(&lines, line);
}

fn text_of(process: &Process, frame: &Frame) -> Option<String> {
    let (process, file, (sender, answer)) = (process.clone(), frame.file.clone(), mpsc::channel());
    let read = move || {
        let directory = std::fs::read_link(process.path("cwd")).ok()?;
        let mut bytes = Vec::new();
        process
            .open_file(&directory.join(Path::new(&*file)))?
            .take(LARGEST_FILE)
            .read_to_end(&mut bytes)
            .ok()?;
        sender.send(String::from_utf8_lossy(&bytes).into_owned()).ok()
    };
    thread::Builder::new().spawn(read).ok()?;
    answer.recv_timeout(PATIENCE).ok()
}

/// Whether the line, counted from 1, is in a `while True:` that does nothing but pass or sleep.
fn is_endless(lines: &[&str], line: usize) -> bool {
    let code = |it: &&'_ str| it.split('#').next().unwrap_or_default().trim().to_owned();
    let indent = |it: &str| it.len() - it.trim_start().len();
    let is_idle =
        |it: &str| ["", "pass"].contains(&it) || it.starts_with("time.sleep(") || it.starts_with("sleep(");
    (line.saturating_sub(2)..line.min(lines.len())).any(|head| {
        let text = code(&lines[head]);
        let Some(rest) = text.strip_prefix("while True:").or(text.strip_prefix("while 1:")) else {
            return false;
        };
        let body = lines[head + 1..]
            .iter()
            .take_while(|it| code(it).is_empty() || indent(it) > indent(lines[head]));
        let is_inside = head + 1 == line || body.clone().next().is_some();
        is_inside && is_idle(rest.trim()) && body.map(code).all(|it| is_idle(&it))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loop_with_no_way_out_is_endless() {
        let at = |text: &str, line| is_endless(&text.lines().collect::<Vec<_>>(), line);
        assert!(at("while True:\n  time.sleep(9)  # wait\nstep()", 2) && at("while 1: pass\nstep()", 1));
        assert!(!at("while True:\n  time.sleep(9)\n\n  step()", 2) && !at("while busy():\n  pass", 2));
        assert!(!at("while True: pass\ntime.sleep(9)", 2) && !at("", 7));
    }
}
