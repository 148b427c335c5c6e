//! `postmortem`: reads a dead job's logs, here or on its hosts, and examines them.

#[cfg(target_os = "linux")]
pub mod hosts;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tracer_analysis::analysis::postmortem::{Run, examine_runs};
use tracer_analysis::formats::logs::LogReader;
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::model::logs::LogSummary;
use tracer_analysis::model::text::counted;
use tracer_analysis::model::{Diagnostic, Notice, Usage};

/// The runs in some logs, and the one that is shown.
pub struct Examined {
    pub runs: Bilingual<Vec<Run>>,
    pub chosen: usize,
    pub notices: Vec<Notice>,
}

/// Reads files, archives and folders. `-` is standard input.
pub fn read(paths: &[PathBuf]) -> Result<LogSummary> {
    let mut reader = LogReader::default();
    for path in paths {
        if path == Path::new("-") {
            reader.read_stream("-", std::io::stdin().lock())?;
        } else {
            reader.read_path(path)?;
        }
    }
    Ok(reader.finish())
}

/// `run` counts from 1. With `prefers_console`, a run without a console is probably another job's.
pub fn examine(mut summary: LogSummary, run: Option<usize>, prefers_console: bool) -> Result<Examined> {
    let notices = std::mem::take(&mut summary.notices);
    if summary.bytes == 0 {
        let cause = notices
            .iter()
            .find(|notice| notice.incomplete)
            .map(|notice| notice.diagnostic.clone());
        let diagnostic = Diagnostic::new("there is no log to read").with_advice(
            "Give CANN's logs (~/ascend/log), the job's console output or the output of dmesg: files, folders or archives.",
        );
        return Err(cause.into_iter().fold(diagnostic, Diagnostic::because_of).into());
    }
    let runs = Bilingual::of(|| examine_runs(summary.clone()));
    let with_console = runs.iter().rposition(|run| prefers_console && run.has_console);
    let chosen = run.map_or(with_console.unwrap_or(Run::default_among(&runs)), |number| {
        number - 1
    });
    ensure!(
        chosen < runs.len(),
        Usage::new(
            format!("there is no run {}", chosen + 1),
            format!("These logs hold {}.", counted(runs.len(), "run"))
        )
    );
    Ok(Examined {
        runs,
        chosen,
        notices,
    })
}
