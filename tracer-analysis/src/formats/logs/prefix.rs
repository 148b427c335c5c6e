//! What launchers, schedulers and loggers put in front of a line, which says whose line it is.

use super::fields::{self, captured, captured_rank, regex};
use crate::model::logs::LogTime;

/// The stream that a line of a mixed file comes from.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub enum Origin {
    /// The file's own.
    #[default]
    File,
    /// Another file, as `grep` and `tail` name it.
    Path(String),
    /// A host or a pod, as pdsh and `kubectl logs --prefix` name it.
    Host(String),
    /// A task of `srun --label`.
    Task(u32),
}

/// The process that a prefix names.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Speaker {
    pub rank: Option<u32>,
    pub local_rank: Option<u32>,
    pub pid: Option<u32>,
    /// The address of its host.
    pub server: Option<String>,
}

/// A line, split into its prefixes and the rest.
#[derive(Default)]
pub struct Prefixed<'a> {
    pub origin: Origin,
    pub speaker: Speaker,
    /// torch puts `[rankN]:` only in front of an uncaught exception, and of its C++ warnings.
    pub has_torch_prefix: bool,
    /// The rank that the title of a vLLM worker suggests.
    pub likely_rank: Option<u32>,
    pub time: Option<LogTime>,
    pub body: &'a str,
}

impl<'a> Prefixed<'a> {
    pub fn of(line: &'a str) -> Self {
        let mut prefixed = Self {
            body: line,
            ..Self::default()
        };
        while prefixed.take_origin() || prefixed.take_time() {}
        while prefixed.take_speaker() || prefixed.take_time() || prefixed.take_logger() {}
        prefixed
    }

    fn take(&mut self, regex: &regex::Regex) -> Option<regex::Captures<'a>> {
        // Most lines do not match, which is much quicker to find than the groups.
        if !regex.is_match(self.body) {
            return None;
        }
        let captures = regex.captures(self.body)?;
        self.body = &self.body[captures.get(0)?.end()..];
        Some(captures)
    }

    fn take_origin(&mut self) -> bool {
        let is_first = self.origin == Origin::File;
        let grep = regex!(r"^([^\s:\[]+\.(?:log|out|err|txt)(?:\.\d+)?)(?::\d+:|-\d+-|:)");
        let host =
            regex!(r"^(?:\[pod/([^/\]]+)/[^\]]*\]|([a-z][a-z._-]*\d[a-z\d._-]*|\d+\.\d+\.\d+\.\d+):)(?: |$)");
        if is_first && let Some(path) = self.take(grep) {
            self.origin = Origin::Path(path[1].into());
        } else if is_first && let Some(host) = self.take(host) {
            let name = host.get(1).or(host.get(2));
            self.origin = Origin::Host(name.map_or("", |name| name.as_str()).into());
        } else if let Some(task) = self.take(regex!(r"^ *(\d{1,6}):(?: |$)")) {
            if is_first {
                self.origin = captured_rank(task.get(1)).map_or(Origin::File, Origin::Task);
            }
        } else {
            return false;
        }
        true
    }

    /// The time of `kubectl logs --timestamps`, of a container runtime or of `ts`.
    fn take_time(&mut self) -> bool {
        let time = regex!(
            r"^\[?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)[.,\d]*(Z|[+-]\d\d:?\d\d)?\]?(?: std(?:out|err) [FP])?(?: |$)"
        );
        let Some(time) = self.take(time) else {
            return false;
        };
        // A time with a zone is the collector's, which may not be the zone of the job's own lines.
        if time.get(2).is_none() {
            self.time = fields::time(&time[1]);
        }
        true
    }

    /// A progress bar leaves its line open, so these prefixes can also stand after other text.
    fn take_speaker(&mut self) -> bool {
        let process = regex!(
            r"^(?:[^(]{0,200}%\|.*?|\[[^\]]*\] )?\(([\w:.-]+)(?: rank=(\d+))? pid=(\d+)(?:, ip=([^)\s]+))?\) ?"
        );
        if let Some(rank) = self.take(regex!(r"^(?:.*[^\s\]]\]?)?\[rank(\d+)\]: ?")) {
            self.speaker.rank = captured_rank(rank.get(1));
            self.has_torch_prefix = true;
        } else if let Some(rank) = self.take(regex!(r"^\[(?:default|trainer)(\d+)\]:")) {
            self.speaker.local_rank = captured_rank(rank.get(1));
        } else if let Some(rank) = self.take(regex!(r"^\[\d+,(\d+)\]<std(?:out|err)>:")) {
            self.speaker.rank = captured_rank(rank.get(1));
        } else if let Some(process) = self.take(process) {
            self.speaker.pid = captured(process.get(3));
            self.speaker.server = process.get(4).map(|address| address.as_str().into());
            let in_title = regex!(r"^(?:Vllm)?Worker_TP(\d+)(?:_EP\d+)?$").captures(&process[1]);
            self.likely_rank = captured_rank(process.get(2)).or_else(|| captured_rank(in_title?.get(1)));
        } else {
            return false;
        }
        true
    }

    /// vLLM puts its logger's prefix in front of every line of a traceback.
    fn take_logger(&mut self) -> bool {
        let logger =
            regex!(r"^(?:ERROR|CRITICAL|WARNING|INFO) \d\d-\d\d \d\d:\d\d:\d\d[.\d]* \[?[^\s\]]+\] ?");
        self.take(logger).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_of_several_tools_are_taken_off_in_turn() {
        let prefixed = Prefixed::of("[pod/llm-3/main] 2026-01-02T03:04:05.6Z [default1]:[rank9]:   File");
        assert_eq!(prefixed.origin, Origin::Host("llm-3".into()));
        assert_eq!((prefixed.speaker.rank, prefixed.body), (Some(9), "  File"));

        let prefixed =
            Prefixed::of("(Worker_TP2 pid=14, ip=192.0.2.1) ERROR 09-17 05:36:01 [core.py:6] KeyError: 3");
        assert_eq!((prefixed.speaker.pid, prefixed.likely_rank), (Some(14), Some(2)));
        assert_eq!(prefixed.body, "KeyError: 3");
    }

    #[test]
    fn a_message_that_starts_with_a_word_and_a_colon_names_no_host() {
        for line in ["srun: error: n1", "EI0002: The wait", "ValueError: 3"] {
            assert_eq!(Prefixed::of(line).body, line);
        }
    }
}
