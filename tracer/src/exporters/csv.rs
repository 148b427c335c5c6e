//! Writes msprobe Monitor's CSV files: a folder for each rank, and in it a file for each kind and range of steps.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel, TensorRow};
use tracer_analysis::model::text::escape_formula;

use super::directory::Directory;
use super::exporter::Exporter;

const DEFAULT_DIGITS: u8 = 6;

/// The exporter of tensor statistics as CSV. It ignores all other messages.
#[derive(Clone)]
pub struct Csv {
    root: PathBuf,
    /// When the run began, as it appears in the names of files and folders.
    start_time: String,
    /// The digits after the decimal point. `None` gives six, or more where six significant digits need them.
    pub digits: Option<u8>,
    /// How many steps share one file.
    pub steps_per_file: u64,
    /// The folder of an earlier run that each of these ranks adds to.
    pub continued_folders: BTreeMap<u32, PathBuf>,
}

impl Csv {
    /// Creates the directory `root` if it does not exist.
    pub fn open(root: &Path) -> Result<Self> {
        Directory::open(root)?.check_writable()?;
        Ok(Self {
            root: root.into(),
            start_time: jiff::Zoned::now().strftime("%b%d_%H-%M-%S").to_string(),
            digits: None,
            steps_per_file: 1,
            continued_folders: BTreeMap::new(),
        })
    }

    /// The folder of one rank's files.
    pub fn folder(&self, label: &RankLabel) -> PathBuf {
        if let Some(folder) = self.continued_folders.get(&label.rank) {
            return folder.clone();
        }
        let unique_id = label.pid ^ (std::process::id() << 10);
        self.root
            .join(format!("{}-rank{}-{unique_id:08x}", self.start_time, label.rank))
    }

    /// The name of the file with the metrics of whole steps, such as the loss, for all ranks.
    pub fn training_file(&self) -> String {
        format!("{}-training-{:08x}.csv", self.start_time, std::process::id())
    }

    /// Formats a value for a cell, rounded as [`Self::digits`] says.
    pub fn number(&self, value: f64) -> String {
        if value.is_nan() {
            return "nan".into();
        }
        let rounded = if self.digits.is_none() && value.abs() < 0.1 {
            // Six digits after the point would be fewer than six significant digits.
            format!("{value:.5e}").parse().unwrap_or(value)
        } else {
            round_to_digits(value, self.digits.unwrap_or(DEFAULT_DIGITS))
        };
        format!("{rounded:?}")
    }

    /// `rows` are all of one kind, and there is at least one.
    fn write_rows(&self, folder: &Directory, step: u64, rows: &[&TensorRow]) -> Result<()> {
        let header = header(rows[0]);
        let file = self.open_file(folder, &rows[0].kind, step, &header)?;
        let is_new = file.metadata()?.len() == 0;
        let mut writer = csv::Writer::from_writer(file);
        if is_new {
            writer.write_record(header)?;
        }
        for row in rows {
            writer.write_record(self.cells(row, step))?;
        }
        Ok(writer.flush()?)
    }

    fn open_file(&self, folder: &Directory, kind: &str, step: u64, header: &[&str]) -> Result<File> {
        let first_step = step / self.steps_per_file * self.steps_per_file;
        let last_step = first_step.saturating_add(self.steps_per_file - 1);
        let stem = format!("{kind}_{first_step}-{last_step}");
        let file = folder.append_to(&format!("{stem}.csv"))?;
        // The columns can change while a file is being filled. Rows with the new columns go to another file.
        let first_line = BufReader::new(&file).lines().next().transpose()?;
        if first_line.is_some_and(|line| line.trim_end() != header.join(",")) {
            return folder.append_to(&format!("{stem}.from-{step}.csv"));
        }
        Ok(file)
    }

    fn cells(&self, row: &TensorRow, step: u64) -> impl Iterator<Item = String> {
        [
            row.stage.to_string(),
            escape_formula(&row.name).into(),
            step.to_string(),
        ]
        .into_iter()
        .chain(row.micro_step.map(|micro_step| micro_step.to_string()))
        .chain(row.values.iter().map(|value| self.number(*value)))
        .chain([python_tuple(&row.shape), escape_formula(&row.data_type).into()])
    }
}

impl Exporter for Csv {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        let MonitorMessage::Tensors {
            label, step, rows, ..
        } = message
        else {
            return Ok(());
        };
        let folder = Directory::open(&self.folder(label))?;
        folder.check_free_space()?;
        let mut rows_by_kind: BTreeMap<&str, Vec<&TensorRow>> = BTreeMap::new();
        for row in rows {
            rows_by_kind.entry(&row.kind).or_default().push(row);
        }
        // msprobe has no such kind.
        rows_by_kind.remove(TensorRow::TRAINING_KIND);
        for rows in rows_by_kind.values() {
            self.write_rows(&folder, *step, rows)?;
        }
        Ok(())
    }
}

fn header(row: &TensorRow) -> Vec<&str> {
    let mut header = vec!["vpp_stage", "name", "step"];
    if row.micro_step.is_some() {
        header.push("micro_step");
    }
    header.extend(row.columns.iter().map(|column| &**column));
    header.extend(["shape", "dtype"]);
    header
}

/// A value that is too large to scale stays as it is.
fn round_to_digits(value: f64, digits: u8) -> f64 {
    let scale = 10f64.powi(digits.into());
    let rounded = (value * scale).round_ties_even() / scale;
    if rounded.is_finite() { rounded } else { value }
}

/// A shape as Python prints it: `(2, 3)`, or `(2,)` with one dimension.
pub fn python_tuple(shape: &[u64]) -> String {
    let sizes: Vec<String> = shape.iter().map(u64::to_string).collect();
    let trailing_comma = if sizes.len() == 1 { "," } else { "" };
    format!("({}{trailing_comma})", sizes.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_value_keeps_its_significant_digits_unless_the_digits_are_set() {
        let mut csv = Csv {
            root: PathBuf::new(),
            start_time: String::new(),
            digits: None,
            steps_per_file: 1,
            continued_folders: BTreeMap::new(),
        };
        assert_eq!(csv.number(3.711_712_3e-8), "3.71171e-8");
        assert_eq!(csv.number(12.345_678_9), "12.345679");
        csv.digits = Some(6);
        assert_eq!(csv.number(3.7e-8), "0.0");
    }

    #[test]
    fn a_shape_is_written_as_a_python_tuple() {
        assert_eq!(python_tuple(&[]), "()");
        assert_eq!(python_tuple(&[2]), "(2,)");
        assert_eq!(python_tuple(&[2, 3]), "(2, 3)");
    }
}
