//! Writes TensorBoard's event files in msMonitor's layout: a run for each device, and one for the host.

mod by_kind;
mod event_file;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;

use anyhow::Result;
use tracer_analysis::analysis::tensors::row_kind::BIN_PREFIX;
use tracer_analysis::model::metrics::{
    Interval, MonitorMessage, RankLabel, RankMetrics, ServingMetrics, TensorRow,
};
use tracer_analysis::model::{ActivityKind, Time};

pub use self::by_kind::RunsByKind;
use self::event_file::{EventFile, SummaryValue};
use super::directory::{Directory, file_name_part};
use super::exporter::Exporter;

/// The exporter to a TensorBoard directory.
pub struct TensorBoard {
    directory: Directory,
    has_folder_per_host: bool,
    /// The key is the run's path within the directory.
    runs: BTreeMap<String, EventFile>,
    /// The rank whose run is named after each device. Containers number their devices from 0, so two ranks of a host
    /// may give the same number. The first of them gets the name.
    device_owners: BTreeMap<DeviceKey, u32>,
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct DeviceKey {
    host: String,
    device: Option<u32>,
}

impl DeviceKey {
    fn of(label: &RankLabel) -> Self {
        Self {
            host: label.host.clone(),
            device: label.device,
        }
    }
}

impl TensorBoard {
    /// Creates the directory if it does not exist.
    pub fn open(path: &Path, has_folder_per_host: bool) -> Result<Self> {
        Ok(Self {
            directory: Directory::open(path)?,
            has_folder_per_host,
            runs: BTreeMap::new(),
            device_owners: BTreeMap::new(),
        })
    }

    fn run_path(&self, host: &str, run: &str) -> String {
        if self.has_folder_per_host {
            format!("{}/{run}", file_name_part(host))
        } else {
            run.into()
        }
    }

    fn run_path_of_rank(&mut self, label: &RankLabel) -> String {
        let owner = *self
            .device_owners
            .entry(DeviceKey::of(label))
            .or_insert(label.rank);
        let run = match label.device {
            Some(device) if owner == label.rank => format!("device_{device}"),
            _ => format!("rank_{}", label.rank),
        };
        self.run_path(&label.host, &run)
    }

    fn release_device(&mut self, label: &RankLabel) {
        let device = DeviceKey::of(label);
        if self.device_owners.get(&device) == Some(&label.rank) {
            self.device_owners.remove(&device);
        }
    }

    /// Returns a run's file, which is created at its first use.
    fn event_file(&mut self, run_path: String, time: Time) -> Result<&mut EventFile> {
        Ok(match self.runs.entry(run_path) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let directory = Directory::open(&self.directory.path.join(entry.key()))?;
                entry.insert(EventFile::create(&directory, time)?)
            }
        })
    }

    fn export_interval(&mut self, interval: &Interval) -> Result<()> {
        let time = interval.end_ns;
        for metrics in &interval.ranks {
            let run_path = self.run_path_of_rank(&metrics.label);
            self.event_file(run_path, time)?
                .add_summary(time, None, device_values(metrics))?;
        }
        let values = host_values(interval);
        if !values.is_empty() {
            let run_path = self.run_path(&interval.host, "device_host");
            self.event_file(run_path, time)?.add_summary(time, None, values)?;
        }
        Ok(())
    }
}

impl Exporter for TensorBoard {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        match message {
            MonitorMessage::Interval(interval) => {
                self.directory.check_free_space()?;
                self.export_interval(interval)?;
            }
            MonitorMessage::Tensors {
                label,
                step,
                time,
                rows,
            } => {
                self.directory.check_free_space()?;
                let values = rows
                    .iter()
                    .flat_map(|row| tensor_values(label.rank, row))
                    .collect();
                let file = self.event_file(format!("rank_{}", label.rank), *time)?;
                file.add_summary(*time, Some(*step as i64), values)?;
            }
            MonitorMessage::Left(label) => self.release_device(label),
            _ => {}
        }
        Ok(())
    }
}

/// The values of a rank's own run: its steps, and the time of each kind of activity on its device.
fn device_values(metrics: &RankMetrics) -> Vec<SummaryValue> {
    let milliseconds = |microseconds: f64| microseconds / 1e3;
    let step_values = [
        ("Step/median_ms", metrics.step_median_us.map(milliseconds)),
        ("Step/p99_ms", metrics.step_p99_us.map(milliseconds)),
        ("Step/computing", metrics.computing),
        ("Step/exposed_communication", metrics.exposed_communication),
        ("Step/fused", metrics.fused.filter(|share| *share > 0.0)),
        ("Step/copying", metrics.copying.filter(|share| *share > 0.0)),
        ("Step/idle", metrics.idle),
    ];
    let mut values = Vec::new();
    for (tag, value) in step_values {
        if let Some(value) = value {
            values.push(SummaryValue::scalar(tag, value));
        }
    }
    values.extend(metrics.serving.iter().flat_map(serving_values));
    for (kind, total) in &metrics.kinds {
        if !matches!(kind, ActivityKind::Api | ActivityKind::Marker) {
            values.push(SummaryValue::scalar(kind.to_string(), total.time_ns as f64));
        }
    }
    values
}

/// The values of a server's rank: its steps by kind, their phases, and its waits for work.
fn serving_values(serving: &ServingMetrics) -> Vec<SummaryValue> {
    let mut values = vec![("waiting_ms".to_owned(), Some(serving.waiting_us / 1e3))];
    for (kind, batches) in &serving.batches {
        let per_step = |sum: Option<u64>| sum.map(|sum| sum as f64 / batches.steps as f64);
        let of_kind = [
            ("median_ms", Some(batches.median_us / 1e3)),
            ("p99_ms", Some(batches.p99_us / 1e3)),
            ("requests", per_step(batches.requests)),
            ("tokens", per_step(batches.tokens)),
            ("in_graph", per_step(batches.graph_steps)),
        ];
        values.extend(of_kind.map(|(name, value)| (format!("{kind}_{name}"), value)));
    }
    for (phase, times) in &serving.phases {
        values.push((format!("{phase}_ms"), Some(times.host_us / 1e3)));
    }
    let scalar =
        |(tag, value): (String, Option<f64>)| Some(SummaryValue::scalar(format!("Serving/{tag}"), value?));
    values.into_iter().filter_map(scalar).collect()
}

/// The values of the host's run: the time in API calls and in each domain of markers, summed over its ranks.
fn host_values(interval: &Interval) -> Vec<SummaryValue> {
    let mut time_by_tag: BTreeMap<String, f64> = BTreeMap::new();
    for metrics in &interval.ranks {
        if let Some(total) = metrics.kinds.get(&ActivityKind::Api) {
            *time_by_tag.entry(ActivityKind::Api.to_string()).or_default() += total.time_ns as f64;
        }
        for (domain, total) in &metrics.marker_domains {
            *time_by_tag.entry(format!("Marker/{domain}")).or_default() += total.time_ns as f64;
        }
    }
    time_by_tag
        .into_iter()
        .map(|(tag, time)| SummaryValue::scalar(tag, time))
        .collect()
}

/// The statistics of one tensor, under msprobe's tags.
fn tensor_values(rank: u32, row: &TensorRow) -> Vec<SummaryValue> {
    let micro_step = row
        .micro_step
        .map(|number| format!(":{number}"))
        .unwrap_or_default();
    let tag = format!("{}:{}{micro_step}/rank{rank}/{}", row.stage, row.name, row.kind);
    if is_histogram(row) {
        return vec![SummaryValue::histogram(tag, &row.values)];
    }
    let statistics = row.columns.iter().zip(&row.values);
    statistics
        .map(|(column, value)| SummaryValue::scalar(format!("{tag}_{column}"), *value))
        .collect()
}

fn is_histogram(row: &TensorRow) -> bool {
    row.columns
        .first()
        .is_some_and(|column| column.starts_with(BIN_PREFIX))
}
