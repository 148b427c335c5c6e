//! What Slurm remembers of a job that may have ended: its nodes, its times and its output files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::civil::DateTime;
use tracer_analysis::model::{Diagnose, Diagnostic};

use super::destination::{output_of, words};
use super::host_patterns;
use crate::os::Caller;

/// The folders under the working directory into which job scripts often write.
const LOG_FOLDERS: [&str; 3] = ["", "log", "logs"];

/// One job.
#[derive(Default)]
pub struct SlurmRecord {
    pub is_running: bool,
    pub nodes: Vec<String>,
    /// In the local time of this host.
    pub start: Option<DateTime>,
    pub end: Option<DateTime>,
    /// The job's standard output and error, and the files near them that have its id in their names.
    pub consoles: BTreeSet<PathBuf>,
}

impl SlurmRecord {
    /// The controller forgets a job five minutes after its end. Only the accounting knows it then.
    pub fn of(job: &str, timeout: Duration) -> Result<Self> {
        let caller = Caller::find();
        let run = |command: &str| output_of(&[words(command), vec![job.into()]].concat(), &caller, timeout);
        let record = run("scontrol show job").map(|text| Self::from_controller(&text, job));
        let record = record.or_else(|_| {
            let text = run(
                "sacct --allocations --noheader --parsable2 --format=State,NodeList,Start,End,WorkDir --jobs",
            )?;
            text.lines()
                .next_back()
                .map(|line| Self::from_accounting(line, job))
                .context("sacct does not know it")
        });
        record.flatten().diagnose(|| {
            Diagnostic::new(format!("cannot look up Slurm job {job}"))
                .with_advice("Give its output file as a path, or its nodes with --hosts.")
        })
    }

    fn from_controller(text: &str, job: &str) -> Result<Self> {
        let values = |key: &'static str| {
            text.split_whitespace()
                .filter_map(move |word| word.strip_prefix(key))
        };
        // A path can have spaces, and has a line of its own.
        let paths = |key: &'static str| {
            text.lines()
                .filter_map(move |line| line.trim_start().strip_prefix(key))
        };
        let mut record = Self {
            is_running: values("JobState=").all(|state| state == "RUNNING"),
            start: values("StartTime=").find_map(|time| time.parse().ok()),
            end: values("EndTime=").find_map(|time| time.parse().ok()),
            ..Self::default()
        };
        for nodes in values("NodeList=") {
            record.add_nodes(nodes)?;
        }
        for output in paths("StdOut=")
            .chain(paths("StdErr="))
            .map(Path::new)
            .filter(|path| path.is_file())
        {
            record.consoles.insert(output.into());
            record.add_files_near(output.parent().unwrap_or(output), job);
        }
        for directory in paths("WorkDir=") {
            record.add_files_near(directory.as_ref(), job);
        }
        Ok(record)
    }

    fn from_accounting(line: &str, job: &str) -> Result<Self> {
        let fields: Vec<&str> = line.splitn(5, '|').collect();
        let [state, nodes, start, end, directory] = fields[..] else {
            anyhow::bail!("sacct gave an answer that makes no sense: {line}");
        };
        let mut record = Self {
            is_running: state == "RUNNING",
            start: start.parse().ok(),
            end: end.parse().ok(),
            ..Self::default()
        };
        record.add_nodes(nodes)?;
        record.add_files_near(directory.as_ref(), job);
        Ok(record)
    }

    fn add_nodes(&mut self, list: &str) -> Result<()> {
        if !["", "(null)", "None assigned"].contains(&list) {
            self.nodes.extend(host_patterns::expand(list)?);
        }
        Ok(())
    }

    fn add_files_near(&mut self, directory: &Path, job: &str) {
        let has_id = |name: &str| {
            let mut places = name
                .match_indices(job)
                .map(|(start, _)| (&name[..start], &name[start + job.len()..]));
            let is_digit = |character: char| character.is_ascii_digit();
            places.any(|(before, after)| !before.ends_with(is_digit) && !after.starts_with(is_digit))
        };
        for folder in LOG_FOLDERS {
            let entries = directory.join(folder).read_dir().into_iter().flatten().flatten();
            let named = entries.filter(|entry| has_id(&entry.file_name().to_string_lossy()));
            self.consoles
                .extend(named.map(|entry| entry.path()).filter(|path| path.is_file()));
        }
    }
}
