//! Reads the CSV files in a rank's folder. Each has one kind of row for a range of steps, as in `actv_0-99.csv`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::rank_folder::RankFolder;
use super::selection::TensorSelection;
use crate::analysis::tensors::StoredStep;
use crate::formats::ascend::read::csv_table::{CsvTable, missing_column};
use crate::formats::content::read_text;
use crate::model::metrics::TensorRow;
use crate::model::{Diagnose, Diagnostic, Name, Notice, NoticeKind};

/// The keys of the columns that hold a statistic, besides a histogram's. Any other column is the user's own.
const STATISTIC_KEYS: [&str; 14] = [
    "norm",
    "min",
    "max",
    "mean",
    "nans",
    "zeros",
    "entropy",
    "softmax",
    "softmaxmax",
    "sr",
    "kernelnorm",
    "mgdirection",
    "routerweightsimilarity",
    "pertokenexpertentropy",
];

pub(super) struct StatisticsFile {
    path: PathBuf,
    pub kind: Name,
    /// The first and the last step that it may have.
    pub steps: (u64, u64),
}

/// The steps that have been read and not yet passed on.
type Steps = BTreeMap<u64, StoredStep>;

impl StatisticsFile {
    fn at(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?.to_ascii_lowercase();
        // Rows whose columns changed within a range are in `KIND_0-99.from-50.csv`.
        let (stem, _) = name.split_once('.').filter(|_| name.ends_with(".csv"))?;
        let (kind, range) = stem.rsplit_once('_')?;
        let (first, last) = range.split_once('-')?;
        let is_plain = kind
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let steps = (first.parse().ok()?, last.parse().ok()?);
        (is_plain && !kind.is_empty() && steps.0 <= steps.1).then(|| Self {
            path,
            kind: kind.into(),
            steps,
        })
    }
}

/// The files of a folder, in the order of their steps.
pub(super) fn files_in(folder: &Path) -> Vec<StatisticsFile> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut files: Vec<StatisticsFile> = entries
        .filter_map(|entry| StatisticsFile::at(entry.path()))
        .collect();
    files.sort_by(|first, second| (first.steps, &first.path).cmp(&(second.steps, &second.path)));
    files
}

/// Gives `visit` the folder's steps in their order. Only the files of one range of steps are in memory at a time.
///
/// The metrics of a whole run, such as its loss, are added to the steps of its first rank.
pub(super) fn read(
    folder: &RankFolder,
    is_first_of_run: bool,
    selection: &TensorSelection,
    notices: &mut Vec<Notice>,
    visit: &mut dyn FnMut(StoredStep) -> Result<()>,
) -> Result<()> {
    let mut metrics = Steps::new();
    if let Some(path) = training_file(folder)
        && let Err(error) = read_metrics(&path, &mut metrics)
        && is_first_of_run
    {
        notices.push(unreadable_file(&path, &error));
    }
    let mut pass_on = |steps: Steps| {
        for (step, mut stored) in steps.into_iter().filter(|(step, _)| selection.has_step(*step)) {
            if let Some(of_run) = metrics.remove(&step) {
                stored.is_overflow = of_run.is_overflow;
                if is_first_of_run && selection.has_kind(TensorRow::TRAINING_KIND) {
                    stored.rows.extend(of_run.rows);
                }
            }
            visit(StoredStep {
                rank: folder.rank,
                step,
                ..stored
            })?;
        }
        anyhow::Ok(())
    };

    let mut steps = Steps::new();
    for file in files_in(&folder.path)
        .iter()
        .filter(|file| selection.has_kind(&file.kind))
    {
        let unfinished = steps.split_off(&file.steps.0);
        pass_on(std::mem::replace(&mut steps, unfinished))?;
        // The rows before a damaged one count.
        if let Err(error) = read_rows(file, &mut steps) {
            notices.push(unreadable_file(&file.path, &error).for_ranks([folder.rank]));
        }
    }
    pass_on(steps)
}

pub(super) fn unreadable_file(path: &Path, error: &anyhow::Error) -> Notice {
    let diagnostic = Diagnostic::of(error).prefixed(format!("cannot read {}", path.display()));
    Notice::warning(NoticeKind::FileUnreadable, diagnostic)
}

fn is_statistic(key: &str) -> bool {
    STATISTIC_KEYS.contains(&key)
        || key
            .strip_prefix("bin")
            .is_some_and(|number| number.parse::<u32>().is_ok())
}

fn read_rows(file: &StatisticsFile, steps: &mut Steps) -> Result<()> {
    let text = read_text(&file.path)?;
    let mut table = CsvTable::open(&text, &["vppstage"]).diagnose(|| missing_column("vpp_stage"))?;
    let name_column = table.required_column(&["name", "modulename"], "name")?;
    let step_column = table.required_column(&["step"], "step")?;
    let [stage, micro_step, shape, data_type] =
        ["vppstage", "microstep", "shape", "dtype"].map(|key| table.column(&[key]));
    let statistics = table.columns(|key| is_statistic(key).then_some(()));
    ensure!(!statistics.is_empty(), missing_column("norm"));
    let columns: Vec<Name> = statistics
        .iter()
        .map(|(column, ())| table.name_of(*column).to_lowercase().into())
        .collect();

    while table.advance()? {
        let step = table.integer(Some(step_column));
        if step.is_none() && table.has_summary_label() {
            continue;
        }
        let step = step.diagnose(|| table.bad_number(step_column, "a step's number"))?;
        let name: Name = table.name(Some(name_column)).unwrap_or_default().into();
        let stored = steps.entry(step).or_default();
        let shape_text = table.text(shape).unwrap_or_default();
        if shape.is_some() && (shape_text.is_empty() || shape_text.eq_ignore_ascii_case("nan")) {
            stored.absent.push((file.kind.clone(), name));
            continue;
        }
        let sizes = shape_text.split(|character: char| !character.is_ascii_digit());
        let values = statistics.iter().map(|(column, ())| table.any_float(*column));
        stored.rows.push(TensorRow {
            kind: file.kind.clone(),
            stage: table.integer(stage).unwrap_or(0),
            name,
            micro_step: table.integer(micro_step),
            shape: sizes.filter_map(|size| size.parse().ok()).collect(),
            data_type: table.text(data_type).unwrap_or_default().into(),
            columns: columns.clone(),
            values: values.collect::<Result<_>>()?,
        });
    }
    Ok(())
}

/// `tensors` writes `TIME-training-ID.csv` beside the folders of a run. msprobe has no such file.
fn training_file(folder: &RankFolder) -> Option<PathBuf> {
    let prefix = format!("{}-training-", folder.time?);
    let mut entries = folder.path.join("..").read_dir().ok()?.flatten();
    let entry = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))?;
    Some(entry.path())
}

fn read_metrics(path: &Path, steps: &mut Steps) -> Result<()> {
    let text = read_text(path)?;
    let mut table = CsvTable::open(&text, &["skipped"]).diagnose(|| missing_column("skipped"))?;
    let [step, skipped, loss, loss_scale] =
        ["step", "skipped", "loss", "lossscale"].map(|key| table.column(&[key]));
    let metrics = table.columns(|key| {
        ["loss", "gradientnorm", "learningrate", "lossscale"]
            .contains(&key)
            .then_some(())
    });
    while table.advance()? {
        let Some(step) = table.integer(step) else { continue };
        let stored = steps.entry(step).or_default();
        let is_skipped = table
            .text(skipped)
            .is_some_and(|text| text.eq_ignore_ascii_case("true"));
        let has_finite_loss = table.text(loss).is_none() || table.number(loss).is_some();
        stored.is_overflow = is_skipped && has_finite_loss && table.number(loss_scale) > Some(1.0);
        for (column, ()) in metrics
            .iter()
            .filter(|(column, ())| table.text(Some(*column)).is_some())
        {
            stored.rows.push(TensorRow::of_metric(
                table.name_of(*column),
                table.any_float(*column)?,
            ));
        }
    }
    Ok(())
}
