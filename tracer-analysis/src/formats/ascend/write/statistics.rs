//! Writes the tables of statistics: the durations of each type of operator, of collective, and of call to CANN.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::columns::{CsvWriter, create_csv};
use super::work::Work;
use crate::formats::ascend::schema::ApiType;
use crate::formats::microseconds::Microseconds;
use crate::model::text::escape_formula;
use crate::model::{Category, StepData, Time};

const OPERATORS_HEADER: &str =
    "Device_id,OP Type,Core Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)";
const COLLECTIVES_HEADER: &str =
    "Device_id,OP Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)";
const CALLS_HEADER: &str = "Device_id,Level,API Name,Time(us),Count,Avg(us),Min(us),Max(us),Variance";

/// The durations of one rank's operators and calls.
#[derive(Default)]
pub struct Statistics {
    /// By type of operator and by core.
    operators: BTreeMap<[String; 2], Durations>,
    /// By type.
    collectives: BTreeMap<[String; 1], Durations>,
    /// By the name of the call's [`ApiType`] and by its own name.
    calls: BTreeMap<(&'static str, String), Durations>,
}

/// A summary of one or more durations.
#[derive(Default)]
struct Durations {
    count: i64,
    total: Time,
    min: Time,
    max: Time,
    sum_of_squared_microseconds: f64,
}

impl Statistics {
    pub fn add(&mut self, step: &StepData, all_work: &[Work]) {
        for work in all_work.iter().filter(|work| work.slice.is_computing()) {
            let durations = self
                .operators
                .entry([work.op_type(), work.core().into()])
                .or_default();
            durations.add(work.slice.duration());
        }
        for work in all_work.iter().filter(|work| work.group_hash.is_some()) {
            self.collectives
                .entry([work.op_type()])
                .or_default()
                .add(work.slice.duration());
        }
        for call in step.slices.iter().filter(|slice| slice.category == Category::Api) {
            let (api_type, name) = ApiType::of_call(&call.name);
            let durations = self.calls.entry((api_type.name(), name.into())).or_default();
            durations.add(call.duration());
        }
    }

    pub fn write_operators(&self, path: &Path, device: &str) -> Result<()> {
        write_by_cost(create_csv(path, OPERATORS_HEADER)?, device, &self.operators)
    }

    /// Writes no file if there was no collective.
    pub fn write_collectives(&self, path: &Path, device: &str) -> Result<()> {
        if self.collectives.is_empty() {
            return Ok(());
        }
        write_by_cost(create_csv(path, COLLECTIVES_HEADER)?, device, &self.collectives)
    }

    pub fn write_calls(&self, path: &Path) -> Result<()> {
        let mut table = create_csv(path, CALLS_HEADER)?;
        for ((api_type, name), durations) in &self.calls {
            table.write_record([
                "host",
                api_type,
                &escape_formula(name),
                &duration_cell(durations.total),
                &durations.count.to_string(),
                &duration_cell(durations.mean()),
                &duration_cell(durations.min),
                &duration_cell(durations.max),
                &format!("{:.3}", durations.variance_of_microseconds()),
            ])?;
        }
        Ok(table.flush()?)
    }
}

/// Writes a row for each entry, the costliest first. An entry's key is its first cells.
fn write_by_cost<const N: usize>(
    mut table: CsvWriter,
    device: &str,
    entries: &BTreeMap<[String; N], Durations>,
) -> Result<()> {
    let total_of_all: f64 = entries.values().map(|durations| durations.total as f64).sum();
    let mut entries: Vec<_> = entries.iter().collect();
    entries.sort_by_key(|(_, durations)| Reverse(durations.total));
    for (names, durations) in entries {
        let mut cells = vec![device.to_owned()];
        cells.extend(names.iter().map(|name| escape_formula(name).into_owned()));
        cells.push(durations.count.to_string());
        cells.extend([durations.total, durations.min, durations.mean(), durations.max].map(duration_cell));
        cells.push(format!(
            "{:.3}",
            100.0 * durations.total as f64 / total_of_all.max(1.0)
        ));
        table.write_record(cells)?;
    }
    Ok(table.flush()?)
}

impl Durations {
    fn add(&mut self, duration: Time) {
        self.min = if self.count == 0 {
            duration
        } else {
            self.min.min(duration)
        };
        self.max = self.max.max(duration);
        self.count += 1;
        self.total = self.total.saturating_add(duration);
        self.sum_of_squared_microseconds += (duration as f64 / 1e3).powi(2);
    }

    fn mean(&self) -> Time {
        self.total / self.count
    }

    fn variance_of_microseconds(&self) -> f64 {
        let count = self.count as f64;
        let mean = self.total as f64 / 1e3 / count;
        (self.sum_of_squared_microseconds / count - mean.powi(2)).max(0.0)
    }
}

fn duration_cell(duration: Time) -> String {
    Microseconds(duration).to_string()
}
