//! `report` and `convert` on a `monitor_output` folder, and the flags that only such a folder has.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tracer_analysis::analysis::tensors::AlertRule;
use tracer_analysis::formats::monitor_output::{
    FolderTime, MonitorOutput, TensorSelection, TimeRange, anomalies_json,
};
use tracer_analysis::formats::output::{Output, OutputOption};
use tracer_analysis::model::Usage;
use tracer_analysis::model::language::in_chosen_language;
use tracer_analysis::render;

use super::alert_rule::parse_rule;
use super::status::Status;
use super::terminal;
use super::trace_selection::TraceSelectionArgs;
use super::warnings::Warnings;
use crate::commands::overwrite::check_output;
use crate::commands::stored_tensors;

const HEADING: &str = "For a monitor_output folder";
/// As in msprobe's `anomaly_processor`.
const DEFAULT_TOP: usize = 8;

/// The flags that choose among the statistics.
#[derive(clap::Args)]
pub struct TensorSelectionArgs {
    /// Only the runs whose folders have this time or a later one, such as Dec03_21-34-40
    #[arg(long, alias = "time-start", help_heading = HEADING, value_name = "TIME")]
    since: Option<FolderTime>,

    /// Only the runs whose folders have this time or an earlier one
    #[arg(long, alias = "time-end", help_heading = HEADING, value_name = "TIME")]
    until: Option<FolderTime>,

    /// Only these kinds of row, such as grad_reduced,actv
    #[arg(long, help_heading = HEADING, value_name = "LIST", value_delimiter = ',')]
    kinds: Vec<String>,
}

/// The flags of `report` for the statistics.
#[derive(clap::Args)]
pub struct TensorReportArgs {
    #[command(flatten)]
    selection: TensorSelectionArgs,

    /// Besides NaN and infinity: turbulence=0.5 for a rise over the history, nan=1e4 for any statistic above that
    #[arg(long, help_heading = HEADING, value_name = "RULE", value_delimiter = ',', value_parser = parse_rule)]
    alert: Vec<AlertRule>,

    /// Also write the first anomalies, as msprobe's anomaly_analyse.json has them
    #[arg(long, help_heading = HEADING, value_name = "FILE")]
    anomalies: Option<PathBuf>,
}

/// Statistics that the user has named, with the part of them that is wanted.
pub struct ChosenTensors {
    pub stored: MonitorOutput,
    pub selection: TensorSelection,
}

/// How `report` shows its result.
pub struct Presentation<'a> {
    pub top: Option<usize>,
    pub page: Option<&'a Path>,
    pub json: bool,
    pub fail_on_finding: bool,
}

impl TensorSelectionArgs {
    /// Returns `None` if the paths hold captures. That is an error if another flag says that tensors `are_asked_for`.
    pub fn find(
        &self,
        paths: &[PathBuf],
        part: &TraceSelectionArgs,
        are_asked_for: bool,
    ) -> Result<Option<ChosenTensors>> {
        let are_asked_for =
            are_asked_for || self.since.is_some() || self.until.is_some() || !self.kinds.is_empty();
        let Some(mut stored) = stored_tensors::find(paths, are_asked_for) else {
            if are_asked_for {
                bail!(Usage::new(
                    "these options are for a monitor_output folder, and not every input is one",
                    "Such a folder is written by `npu-trace tensors` or by msprobe's Monitor."
                ));
            }
            return Ok(None);
        };
        let selection = TensorSelection {
            ranks: part.ranks.clone(),
            steps: part.steps.clone(),
            times: TimeRange {
                since: self.since,
                until: self.until,
            },
            kinds: self.kinds.iter().map(|kind| kind.trim().into()).collect(),
        };
        stored.select(&selection)?;
        Ok(Some(ChosenTensors { stored, selection }))
    }
}

impl TensorReportArgs {
    pub fn find(&self, paths: &[PathBuf], part: &TraceSelectionArgs) -> Result<Option<ChosenTensors>> {
        self.selection
            .find(paths, part, !self.alert.is_empty() || self.anomalies.is_some())
    }

    pub fn report(self, chosen: &ChosenTensors, presentation: &Presentation) -> Result<Status> {
        if !self.alert.is_empty() && !chosen.stored.has_statistics() {
            let advice = "Name the monitor_output folder, which has a folder for each rank.";
            bail!(Usage::new(
                "--alert needs statistics, and there are only anomalies",
                advice
            ));
        }
        for (path, option) in [
            (presentation.page, OutputOption::Html),
            (self.anomalies.as_deref(), OutputOption::Anomalies),
        ] {
            if let Some(path) = path {
                check_output(chosen.stored.paths(), path, &option.to_string())?;
            }
        }
        let (health, outcome) = stored_tensors::check(&chosen.stored, &chosen.selection, self.alert)?;
        Warnings::show_all(&outcome, health.ranks.len() > 1);
        let top = presentation.top.unwrap_or(DEFAULT_TOP);
        if presentation.json {
            terminal::result(&render::tensors::json(&health, &outcome, top));
        } else {
            terminal::result(&in_chosen_language(|| {
                render::tensors::text(&health, &outcome, top, terminal::result_width())
            }));
        }
        if let Some(path) = presentation.page {
            Output::save(
                path,
                OutputOption::Html,
                in_chosen_language(|| render::tensors::html(&health, &outcome, top)).as_bytes(),
            )?;
            terminal::line(&format!("Page: {}", path.display()));
        }
        if let Some(path) = &self.anomalies {
            Output::save(
                path,
                OutputOption::Anomalies,
                &anomalies_json(&health.earliest(top))?,
            )?;
            terminal::line(&format!("Anomalies: {}", path.display()));
        }
        Ok(
            Status::of(outcome.is_complete())
                .or_finding(presentation.fail_on_finding && health.has_anomaly()),
        )
    }
}

/// Writes the statistics as a database, or else for TensorBoard.
#[cfg(target_os = "linux")]
pub fn convert(chosen: &ChosenTensors, output: &Path, is_database: bool, json: bool) -> Result<Status> {
    use crate::commands::tensor_export::{to_database, to_tensorboard};

    let write = if is_database { to_database } else { to_tensorboard };
    let outcome = write(&chosen.stored, &chosen.selection, output)?;
    Ok(super::export_result::show(
        &[output.into()],
        output,
        &outcome,
        json,
    ))
}

/// The exporters are a part of the program only on Linux.
#[cfg(not(target_os = "linux"))]
pub fn convert(_chosen: &ChosenTensors, _output: &Path, _is_database: bool, _json: bool) -> Result<Status> {
    bail!(Usage::new(
        "a monitor_output folder is converted only on Linux",
        "`npu-trace report` reads it here."
    ))
}
