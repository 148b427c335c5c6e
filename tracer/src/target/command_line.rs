//! A process's command line, or the title that it has put in its place.

use std::fs::File;
use std::io::Read;

const MAX_BYTES: u64 = 64 << 10;
const MAX_TITLE_CHARS: usize = 120;

/// The arguments of a process, with its program first.
#[derive(Clone, Debug, Default)]
pub struct CommandLine(Vec<String>);

impl CommandLine {
    /// It is empty for a process that has exited.
    pub fn read(pid: u32) -> Self {
        let mut bytes = Vec::new();
        if let Ok(file) = File::open(format!("/proc/{pid}/cmdline")) {
            let _ = file.take(MAX_BYTES).read_to_end(&mut bytes);
        }
        Self::parse(&bytes)
    }

    /// A title is padded with zero bytes or with spaces.
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let arguments = text
            .split('\0')
            .map(str::trim_end)
            .filter(|argument| !argument.is_empty());
        Self(arguments.map(Into::into).collect())
    }

    /// The arguments, with spaces between them.
    pub(super) fn text(&self) -> String {
        self.0.join(" ")
    }

    /// The title that the process has set, or else its program and script, such as `python train.py`.
    ///
    /// Other arguments are left out, because they may hold a key or a password.
    pub fn title(&self) -> String {
        let Some((program, arguments)) = self.0.split_first() else {
            return String::new();
        };
        let is_title = arguments.is_empty() && !program.starts_with(['/', '.']);
        let mut title = if is_title { program } else { file_name(program) }.to_owned();
        if title.starts_with("python")
            && let Some(script) = arguments
                .iter()
                .find(|argument| *argument == "-c" || !argument.starts_with('-'))
        {
            title = format!("{title} {}", file_name(script));
        }
        title.chars().take(MAX_TITLE_CHARS).collect()
    }

    /// The value in `FLAG VALUE` or `FLAG=VALUE`. Underscores in a flag count as dashes, and the last flag counts.
    pub(super) fn value_of(&self, flag: &str) -> Option<&str> {
        self.0.iter().enumerate().rev().find_map(|(index, argument)| {
            let following = || Some((argument.as_str(), self.0.get(index + 1)?.as_str()));
            let (name, value) = argument.split_once('=').or_else(following)?;
            (name.replace('_', "-") == flag.replace('_', "-")).then_some(value)
        })
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(words: &str) -> CommandLine {
        CommandLine::parse(words.replace('|', "\0").as_bytes())
    }

    #[test]
    fn a_title_has_no_argument_that_could_be_a_secret() {
        let titles = [
            "VLLM::Worker_TP1||||",
            "/env/bin/python3|-u|/env/bin/vllm|serve|--api-key|secret|",
            "python|-c|key = 'secret'|",
            "./trainer|secret|",
        ];
        assert_eq!(
            titles.map(|words| line(words).title()),
            ["VLLM::Worker_TP1", "python3 vllm", "python -c", "trainer"]
        );
    }

    #[test]
    fn a_flag_is_read_in_each_of_its_spellings() {
        let line = line("vllm|-tp|2|--data_parallel_size=4|-tp|8|-pp");
        let values = ["-tp", "--data-parallel-size", "-pp"].map(|flag| line.value_of(flag));
        assert_eq!(values, [Some("8"), Some("4"), None]);
    }
}
