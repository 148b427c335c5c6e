//! msprobe Monitor's CSV files: a folder for each rank, and in it a file for each kind and range of steps.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel, TensorRow};
use tracer_analysis::model::text::inert;

use super::{Directory, Exporter};

#[derive(Clone)]
pub struct Csv {
    root: PathBuf,
    /// When the run began.
    time: String,
    /// After the point. With none given there are six, or more for six significant ones.
    pub digits: Option<u8>,
    pub steps_a_file: u64,
}

impl Csv {
    pub fn open(root: &Path) -> Result<Self> {
        Directory::open(root)?.check_writable()?;
        Ok(Self {
            root: root.into(),
            time: jiff::Zoned::now().strftime("%b%d_%H-%M-%S").to_string(),
            digits: None,
            steps_a_file: 1,
        })
    }

    pub fn folder(&self, who: &RankLabel) -> PathBuf {
        self.root.join(format!(
            "{}-rank{}-{:08x}",
            self.time,
            who.rank,
            who.pid ^ std::process::id() << 10
        ))
    }

    /// The file of all ranks' figures of whole steps.
    pub fn training_file(&self) -> String {
        format!("{}-training-{:08x}.csv", self.time, std::process::id())
    }

    pub fn number(&self, value: f64) -> String {
        let scale = 10f64.powi(self.digits.unwrap_or(6).into());
        let rounded = if self.digits.is_none() && value.abs() < 0.1 {
            format!("{value:.5e}").parse().unwrap_or(value)
        } else {
            Some((value * scale).round_ties_even() / scale)
                .filter(|it| it.is_finite())
                .unwrap_or(value)
        };
        if value.is_nan() {
            "nan".into()
        } else {
            format!("{rounded:?}")
        }
    }

    fn write(&self, folder: &Directory, step: u64, rows: &[&TensorRow]) -> Result<()> {
        let (first, has_batches) = (
            step / self.steps_a_file * self.steps_a_file,
            rows[0].micro_step.is_some(),
        );
        let head = ["vpp_stage", "name", "step"]
            .into_iter()
            .chain(has_batches.then_some("micro_step"));
        let head: Vec<&str> = head
            .chain(rows[0].columns.iter().map(|it| &**it))
            .chain(["shape", "dtype"])
            .collect();
        let stem = format!(
            "{}_{first}-{}",
            rows[0].kind,
            first.saturating_add(self.steps_a_file - 1)
        );
        let mut file = folder.append_to(&format!("{stem}.csv"))?;
        // The columns can change while a file is being filled.
        if BufReader::new(&file)
            .lines()
            .next()
            .transpose()?
            .is_some_and(|line| line != head.join(","))
        {
            file = folder.append_to(&format!("{stem}.from-{step}.csv"))?;
        }
        let (is_new, mut writer) = (file.metadata()?.len() == 0, csv::Writer::from_writer(file));
        is_new.then(|| writer.write_record(head)).transpose()?;
        for row in rows {
            let sizes: Vec<String> = row.shape.iter().map(u64::to_string).collect();
            let shape = format!(
                "({}{})",
                sizes.join(", "),
                if sizes.len() == 1 { "," } else { "" }
            );
            let place = [row.stage.to_string(), inert(&row.name).into(), step.to_string()];
            let cells = place
                .into_iter()
                .chain(row.micro_step.map(|it| it.to_string()))
                .chain(row.values.iter().map(|it| self.number(*it)));
            writer.write_record(cells.chain([shape, inert(&row.data_type).into()]))?;
        }
        Ok(writer.flush()?)
    }
}

impl Exporter for Csv {
    fn take(&mut self, message: &MonitorMessage) -> Result<()> {
        let MonitorMessage::Tensors { who, step, rows, .. } = message else {
            return Ok(());
        };
        let (folder, mut kinds) = (
            Directory::open(&self.folder(who))?,
            BTreeMap::<_, Vec<&TensorRow>>::new(),
        );
        folder.check_room()?;
        // msprobe has no such kind.
        let rows = rows.iter().filter(|it| &*it.kind != TensorRow::TRAINING_KIND);
        rows.for_each(|row| kinds.entry(&row.kind).or_default().push(row));
        kinds
            .values()
            .try_for_each(|rows| self.write(&folder, *step, rows))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_value_keeps_its_digits_unless_the_file_of_settings_rounds_it() {
        let mut csv = Csv {
            root: PathBuf::new(),
            time: String::new(),
            digits: None,
            steps_a_file: 1,
        };
        assert_eq!(
            [3.711_712_3e-8, 12.345_678_9].map(|it| csv.number(it)),
            ["3.71171e-8", "12.345679"]
        );
        csv.digits = Some(6);
        assert_eq!(csv.number(3.7e-8), "0.0");
    }
}
