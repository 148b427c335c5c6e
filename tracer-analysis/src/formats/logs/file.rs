//! Reads one file, which may mix the lines of several files, hosts or tasks, and of CANN, consoles and the kernel.

use foldhash::HashMap;

use super::console::ConsoleReader;
use super::fields::{Line, regex};
use super::host::HostReader;
use super::place::Place;
use super::plog::{CannLine, PlogReader};
use super::prefix::{Origin, Prefixed};
use super::scanner::LineReader;
use crate::model::logs::{LogSummary, LogTime, ProcessLog};
use crate::model::{Name, Names};

/// This many lines after a sign of trouble are read whatever they hold.
const FOLLOWED_LINES: u32 = 200;
/// A file with more processes than this is not read further.
pub const MAX_PROCESSES: usize = 60_000;

/// The reader of one file's lines.
pub struct FileReader<'a> {
    file: Name,
    place: Place,
    names: &'a mut Names,
    streams: Vec<Stream>,
    stream_of: HashMap<Origin, usize>,
    /// The stream of lines that have no prefix. `tail` changes it, with a header before each file.
    current: usize,
    followed_lines: u32,
    process_count: usize,
}

/// The lines of one origin.
#[derive(Default)]
struct Stream {
    place: Place,
    task: Option<u32>,
    plog: PlogReader,
    console: ConsoleReader,
    host: HostReader,
}

impl<'a> FileReader<'a> {
    pub fn new(file: Name, place: Place, names: &'a mut Names) -> Self {
        let mut reader = Self {
            file,
            place,
            names,
            streams: Vec::new(),
            stream_of: HashMap::default(),
            current: 0,
            followed_lines: 0,
            process_count: 0,
        };
        reader.stream(&Origin::File);
        reader
    }

    pub fn is_full(&self) -> bool {
        self.process_count + self.streams.len() > MAX_PROCESSES
    }

    fn stream(&mut self, origin: &Origin) -> usize {
        if let Some(index) = self.stream_of.get(origin) {
            return *index;
        }
        let (place, task) = match origin {
            Origin::File => (self.place.clone(), None),
            Origin::Task(task) => (self.place.clone(), Some(*task)),
            Origin::Path(path) => (Place::of(path), None),
            Origin::Host(name) => (Place::of_host(name), None),
        };
        self.streams.push(Stream {
            place,
            task,
            ..Stream::default()
        });
        self.stream_of.insert(origin.clone(), self.streams.len() - 1);
        self.streams.len() - 1
    }

    pub fn finish(self, modified: Option<LogTime>) -> LogSummary {
        let mut summary = LogSummary::default();
        let slurm_job = self.streams.iter().find_map(|stream| stream.console.slurm_job());
        for stream in self.streams {
            let mut processes = stream.console.finish(&self.file, &stream.place);
            for process in &mut processes {
                process.task = process.task.or(stream.task);
            }
            summary.processes.append(&mut processes);
            summary.processes.extend(stream.plog.finish(&stream.place));
            summary.kernel_reports.extend(stream.host.kernel_reports);
            summary.addresses.extend(stream.host.addresses);
        }
        let has_launcher = |process: &ProcessLog| {
            process
                .console
                .as_ref()
                .is_some_and(|console| console.has_launcher)
        };
        let has_launcher = summary.processes.iter().any(has_launcher);
        for console in summary
            .processes
            .iter_mut()
            .filter_map(|process| process.console.as_mut())
        {
            console.modified = modified;
            console.has_launcher = has_launcher;
            console.run = slurm_job.clone().or(console.run.take());
        }
        summary
    }
}

impl LineReader for FileReader<'_> {
    fn read_line(&mut self, number: u64, text: &str, is_triggered: bool) {
        self.followed_lines = self.followed_lines.saturating_sub(1);
        if self.is_full() {
            return;
        }
        let unwrapped = unwrapped(text);
        let text = unwrapped.as_deref().unwrap_or(text);
        let mut cann = CannLine::parse(text);
        let prefixed = match cann {
            Some(_) => Prefixed::default(),
            None => Prefixed::of(text),
        };
        if cann.is_none() {
            if let Some(header) = regex!(r"^==> (.+) <==$").captures(text) {
                self.current = self.stream(&Origin::Path(header[1].into()));
                self.followed_lines = FOLLOWED_LINES;
                return;
            }
            let start = regex!(r"\[(?:ERROR|INFO|WARNING|EVENT|TRACE)\] [A-Z]+\(").find(prefixed.body);
            cann = start.and_then(|start| CannLine::parse(&prefixed.body[start.start()..]));
        }
        let index = match &prefixed.origin {
            Origin::File => self.current,
            // Other text can look like a prefix, so only a line of interest starts a stream.
            origin if !is_triggered => self.stream_of.get(origin).copied().unwrap_or(self.current),
            origin => self.stream(origin),
        };
        let line = Line {
            file: &self.file,
            number,
            text,
            body: prefixed.body,
            time: prefixed.time,
        };

        let stream = &mut self.streams[index];
        self.process_count -= stream.process_count();
        if let Some(cann) = cann {
            stream
                .plog
                .read(&cann, &line, is_triggered, &stream.place, self.names);
        } else if stream.host.read(&line, is_triggered, &stream.place) {
            self.followed_lines = self.followed_lines.max(stream.host.is_following().into());
        } else if stream.console.read(&line, &prefixed, is_triggered, &stream.place) {
            self.followed_lines = FOLLOWED_LINES;
        }
        self.process_count += stream.process_count();
    }

    fn is_following(&self) -> bool {
        self.followed_lines > 0
    }
}

impl Stream {
    fn process_count(&self) -> usize {
        self.plog.process_count() + self.console.process_count()
    }
}

/// The text of a line that Docker has stored as JSON, or that was pasted with its colour codes spelled out.
fn unwrapped(line: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct DockerLine {
        log: String,
    }
    let text = if line.starts_with("{\"log\":") {
        serde_json::from_str::<DockerLine>(line).ok()?.log
    } else {
        line.starts_with("^[[").then(|| line.into())?
    };
    Some(
        regex!(r"(?:\x1b|\^\[)\[[\d;]*m|[\r\n]+$")
            .replace_all(&text, "")
            .into(),
    )
}
