//! Follows the Python tracebacks of one speaker, line by line.

use super::fields::{Line, captured, cut, regex};
use crate::model::logs::{Exception, LogLine};
use crate::model::{Frame, Name};

/// The outermost function of a traceback that ended its process.
const OUTERMOST_FUNCTIONS: [&str; 3] = ["<module>", "_run_module_as_main", "_bootstrap"];

/// The tracebacks that one speaker is in the middle of.
#[derive(Default)]
pub struct TracebackReader {
    /// Processes without a prefix can write their tracebacks into each other.
    open_count: u32,
    is_interleaved: bool,
    indent: usize,
    frames: Frames,
    /// The next traceback is of a thread or a destructor, and does not end the process.
    is_next_harmless: bool,
    is_harmless: bool,
    /// The next traceback continues the last one.
    is_chained: bool,
}

#[derive(Default)]
struct Frames {
    is_from_main: Option<bool>,
    innermost: Option<Frame>,
    own_code: Option<(Frame, LogLine)>,
}

/// What a line of a traceback is.
pub enum TracebackLine {
    /// A header, a frame or a line of source.
    Inside,
    /// The exception.
    End(Raised),
}

/// A whole traceback.
pub struct Raised {
    pub exception: Exception,
    /// The line of the exception's location.
    pub frame_line: Option<LogLine>,
    /// The function of torch.distributed that raised it.
    pub collective: Option<Name>,
    /// It was raised while the speaker's last exception was handled.
    pub is_chained: bool,
    /// It cannot have ended the process.
    pub is_harmless: bool,
}

impl TracebackReader {
    /// Returns `None` for a line that is not part of a traceback.
    pub fn read(&mut self, line: &Line) -> Option<TracebackLine> {
        let text = line.body.trim_start();
        let indent = line.body.len() - text.len();
        if text.contains("Traceback (most recent call last)") {
            self.start(indent);
        } else if text.starts_with("During handling of the above")
            || text.starts_with("The above exception was")
        {
            self.is_chained = true;
        } else if text.starts_with("Exception ignored") || text.starts_with("Exception in thread") {
            self.is_next_harmless = true;
        } else if self.open_count == 0 {
            // People paste the last line of a traceback alone.
            let is_exception = regex!(r"^[\w.]*[a-z](?:Error|Exception): ").is_match(line.body);
            return is_exception.then(|| self.end(text));
        } else if let Some(frame) = regex!(r#"^File "([^"]*)", line (\d+)(?:, in (\S+))?"#).captures(text) {
            let frame = Frame {
                function: cut(frame.get(3).map_or("<module>", |function| function.as_str())),
                file: cut(&frame[1]),
                line: captured(frame.get(2)),
            };
            self.frames.add(frame, line);
        } else if indent > self.indent {
            // A line of source.
        } else if is_exception(text) {
            return Some(self.end(text));
        } else {
            return None;
        }
        Some(TracebackLine::Inside)
    }

    /// Starts a traceback whose header has this indent.
    pub fn start(&mut self, indent: usize) {
        self.is_interleaved = self.open_count > 0;
        self.open_count += 1;
        self.indent = indent;
        self.frames = Frames::default();
        self.is_harmless =
            std::mem::take(&mut self.is_next_harmless) || (self.is_chained && self.is_harmless);
    }

    fn end(&mut self, text: &str) -> TracebackLine {
        let was_open = self.open_count > 0;
        self.open_count = self.open_count.saturating_sub(1);
        let is_from_main = self.frames.is_from_main == Some(true) || (was_open && self.is_interleaved);
        let mut frames = std::mem::take(&mut self.frames);
        if self.is_interleaved {
            frames = Frames::default();
        }
        let in_torch = |frame: &&Frame| frame.file.ends_with("distributed/distributed_c10d.py");
        let collective = frames.innermost.as_ref().filter(in_torch);
        let collective = collective.map(|frame| frame.function.clone());
        let (own_frame, frame_line) = frames.own_code.unzip();
        let is_harmless = was_open && self.is_harmless;
        TracebackLine::End(Raised {
            exception: Exception {
                text: cut(text),
                location: own_frame.or(frames.innermost),
                is_uncaught: false,
                is_from_main: is_from_main && !is_harmless,
            },
            frame_line,
            collective,
            is_chained: std::mem::take(&mut self.is_chained),
            is_harmless,
        })
    }

    pub fn is_open(&self) -> bool {
        self.open_count > 0
    }

    /// Forgets a traceback that was cut off.
    pub fn close(&mut self) {
        self.open_count = 0;
    }
}

impl Frames {
    fn add(&mut self, frame: Frame, line: &Line) {
        self.is_from_main
            .get_or_insert(OUTERMOST_FUNCTIONS.contains(&frame.function.as_str()));
        if frame.is_user_code() {
            self.own_code = Some((frame.clone(), line.kept()));
        }
        self.innermost = Some(frame);
    }
}

/// Other processes' lines can stand inside a traceback. The name of a class has a module, or several words.
fn is_exception(text: &str) -> bool {
    let class = regex!(
        r"^(?:(?:[a-z_]\w*\.)+_?[A-Z]\w+|[A-Z]+[a-z]+[A-Z]\w+|[A-Z]*(?:Error|Exception))(?:\([\w.]+\))?(?::|$)"
    );
    class.is_match(text)
}
