//! Finds the files at the paths that the user named, and reads the chosen ones.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::anomalies;
use super::folder_time::TimeRange;
use super::rank_folder::{RankFolder, keep_in_order, rank_folders};
use super::selection::TensorSelection;
use super::steps::{self, StatisticsFile, unreadable_file};
use crate::analysis::tensors::{RecordedAnomaly, StoredStep};
use crate::model::{Diagnostic, Notice, NoticeKind, RangeSet};

/// The files of one or more `monitor_output` folders.
pub struct MonitorOutput {
    /// In the order of their runs, and then of their ranks.
    folders: Vec<RankFolder>,
    anomaly_files: Vec<PathBuf>,
}

impl MonitorOutput {
    /// Returns `None` unless each path is a `monitor_output` folder, a rank's folder in one, or `anomaly_detected`.
    pub fn find(paths: &[PathBuf]) -> Option<Self> {
        let mut found = Self {
            folders: Vec::new(),
            anomaly_files: Vec::new(),
        };
        for path in paths {
            let mut folders = rank_folders(path, &TimeRange::default());
            folders.extend(RankFolder::at(path.clone()));
            let anomaly_files = anomalies::files_in(path);
            if folders.is_empty() && anomaly_files.is_empty() {
                return None;
            }
            found.folders.extend(folders);
            found.anomaly_files.extend(anomaly_files);
        }
        found.anomaly_files.dedup();
        Some(found)
    }

    /// Leaves out the folders that are not wanted. It is an error if there were some, and none is left.
    pub fn select(&mut self, selection: &TensorSelection) -> Result<()> {
        keep_in_order(&mut self.folders, &TimeRange::default());
        let all = self.folders.clone();
        keep_in_order(&mut self.folders, &selection.times);
        self.folders.retain(|folder| selection.has_rank(folder.rank));
        if let (Some(first), Some(last), true) = (all.first(), all.last(), self.folders.is_empty()) {
            let ranks = RangeSet::of_ranks(all.iter().map(|folder| folder.rank)).labelled("rank");
            let advice = match first.time.zip(last.time) {
                Some((first, last)) => format!("There are folders of {ranks}, from {first} to {last}."),
                None => format!("There are folders of {ranks}."),
            };
            bail!(Diagnostic::new("no folder has the ranks and times that you chose").with_advice(advice));
        }
        Ok(())
    }

    /// The folders and the files that will be read.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let folders = self.folders.iter().map(|folder| folder.path.as_path());
        folders.chain(self.anomaly_files.iter().map(PathBuf::as_path))
    }

    /// Whether there are ranks' folders, and not only anomalies.
    pub fn has_statistics(&self) -> bool {
        !self.folders.is_empty()
    }

    /// How many ranks have a folder.
    pub fn rank_count(&self) -> usize {
        self.folders
            .iter()
            .map(|folder| folder.rank)
            .collect::<BTreeSet<_>>()
            .len()
    }

    /// The anomalies that were found while the job ran. A file that cannot be read gives a notice.
    pub fn recorded_anomalies(
        &self,
        selection: &TensorSelection,
        notices: &mut Vec<Notice>,
    ) -> Vec<RecordedAnomaly> {
        let mut recorded = Vec::new();
        for path in &self.anomaly_files {
            match anomalies::read(path) {
                Ok(anomalies) => recorded.extend(anomalies),
                Err(error) => notices.push(unreadable_file(path, &error)),
            }
        }
        recorded.retain(|anomaly| {
            selection.has_rank(anomaly.rank)
                && selection.has_step(anomaly.step)
                && selection.has_kind(anomaly.kind())
        });
        recorded
    }

    /// Gives `visit` each step of each folder, and returns notices. It is an error if the folders have no such step.
    pub fn read_steps(
        &self,
        selection: &TensorSelection,
        mut visit: impl FnMut(StoredStep) -> Result<()>,
    ) -> Result<Vec<Notice>> {
        let mut notices = Vec::from_iter(self.several_runs_notice());
        let mut has_step = false;
        let mut previous_time = None;
        for folder in &self.folders {
            let is_first_of_run = previous_time.replace(folder.time) != Some(folder.time);
            steps::read(folder, is_first_of_run, selection, &mut notices, &mut |step| {
                has_step = true;
                visit(step)
            })?;
        }
        if self.has_statistics() && !has_step {
            let unreadable = notices.into_iter().find(|notice| notice.incomplete);
            bail!(unreadable.map_or_else(|| self.nothing_read(), |notice| notice.diagnostic));
        }
        Ok(notices)
    }

    fn several_runs_notice(&self) -> Option<Notice> {
        let mut seen_ranks = BTreeSet::new();
        let later_run = self
            .folders
            .iter()
            .find(|folder| !seen_ranks.insert(folder.rank))?;
        let text = "the folders are of several runs, which are read one after another";
        let example = later_run.time.map(|time| format!(", as in --since {time}"));
        let advice = format!(
            "Choose runs with --since and --until{}.",
            example.unwrap_or_default()
        );
        Some(Notice::note(NoticeKind::CapturesJoined, text).with_advice(advice))
    }

    fn nothing_read(&self) -> Diagnostic {
        let files: Vec<StatisticsFile> = self
            .folders
            .iter()
            .flat_map(|folder| steps::files_in(&folder.path))
            .collect();
        if files.is_empty() {
            return Diagnostic::new("the ranks' folders have no CSV file of statistics").with_advice(
                "msprobe writes them with \"format\": \"csv\". TensorBoard's files are not read.",
            );
        }
        let kinds: BTreeSet<&str> = files.iter().map(|file| &*file.kind).collect();
        let steps = RangeSet::of_ranges(files.iter().map(|file| file.steps)).labelled("step");
        Diagnostic::new("no row has the kinds and steps that you chose").with_advice(format!(
            "The files are for {steps}, of these kinds: {}.",
            Vec::from_iter(kinds).join(", ")
        ))
    }
}
