//! TensorBoard's event files, in msMonitor's layout: a run for each device, and one for the host.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use prost::Message as _;
use tracer_analysis::model::metrics::{Interval, MonitorMessage, RankLabel, RankMetrics, TensorRow};
use tracer_analysis::model::{ActivityKind, Time};

use super::{Directory, Exporter};

pub struct TensorBoard {
    directory: Directory,
    /// Each host has a folder of its own.
    has_hosts: bool,
    runs: BTreeMap<String, Run>,
    /// Containers number their devices anew, so two ranks may have the same. It is the first one's.
    owners: BTreeMap<(String, Option<u32>), u32>,
}

struct Run {
    file: File,
    /// The points of a run are counted from 0.
    points: i64,
}

#[derive(prost::Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(prost::Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(prost::Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
    #[prost(message, optional, tag = "5")]
    histogram: Option<Histogram>,
}

#[derive(prost::Message)]
struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    count: f64,
    #[prost(double, repeated, tag = "6")]
    limits: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    buckets: Vec<f64>,
}

fn scalar((tag, value): (String, f64)) -> Scalar {
    Scalar {
        tag,
        value: Some(value as f32),
        histogram: None,
    }
}

/// Under msprobe's tags.
fn of_tensor(rank: u32, row: &TensorRow) -> Vec<Scalar> {
    let batch = row.micro_step.map(|it| format!(":{it}")).unwrap_or_default();
    let tag = format!("{}:{}{batch}/rank{rank}/{}", row.stage, row.name, row.kind);
    if !row.columns.first().is_some_and(|it| it.starts_with("bin_")) {
        return row
            .columns
            .iter()
            .zip(&row.values)
            .map(|(column, value)| scalar((format!("{tag}_{column}"), *value)))
            .collect();
    }
    let limits = (1..=row.values.len())
        .map(|bin| 2.0 * bin as f64 / row.values.len() as f64 - 1.0)
        .collect();
    let histogram = Histogram {
        min: -1.0,
        max: 1.0,
        count: row.values.iter().sum(),
        limits,
        buckets: row.values.clone(),
    };
    vec![Scalar {
        tag,
        value: None,
        histogram: Some(histogram),
    }]
}

fn write(mut file: &File, event: &Event) -> Result<()> {
    let checksum = |bytes: &[u8]| {
        crc32c::crc32c(bytes)
            .rotate_right(15)
            .wrapping_add(0xa282_ead8)
            .to_le_bytes()
    };
    let payload = event.encode_to_vec();
    let (length, end) = ((payload.len() as u64).to_le_bytes(), file.metadata()?.len());
    // A torn record would end the reading there.
    let outcome = file.write_all(&[&length[..], &checksum(&length), &payload, &checksum(&payload)].concat());
    Ok(outcome.inspect_err(|_| _ = file.set_len(end))?)
}

fn own_scalars(it: &RankMetrics) -> impl Iterator<Item = (String, f64)> {
    let all = [
        ("Step/median_ms", it.step_median_us.map(|it| it / 1e3)),
        ("Step/p99_ms", it.step_p99_us.map(|it| it / 1e3)),
        ("Step/computing", it.computing),
        ("Step/exposed_communication", it.exposed_communication),
        ("Step/fused", it.fused.filter(|share| *share > 0.0)),
        ("Step/copying", it.copying.filter(|share| *share > 0.0)),
        ("Step/idle", it.idle),
    ];
    all.into_iter()
        .filter_map(|(tag, value)| Some((tag.into(), value?)))
}

impl TensorBoard {
    pub fn open(path: &Path, has_hosts: bool) -> Result<Self> {
        Ok(Self {
            directory: Directory::open(path)?,
            has_hosts,
            runs: BTreeMap::new(),
            owners: BTreeMap::new(),
        })
    }

    fn name(&self, host: &str, run: &str) -> String {
        let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        if self.has_hosts {
            format!("{host}/{run}")
        } else {
            run.into()
        }
    }

    fn name_of(&mut self, who: &RankLabel) -> String {
        let is_owner = *self
            .owners
            .entry((who.host.clone(), who.device))
            .or_insert(who.rank)
            == who.rank;
        let run = who
            .device
            .filter(|_| is_owner)
            .map_or(format!("rank_{}", who.rank), |it| format!("device_{it}"));
        self.name(&who.host, &run)
    }

    /// With no `step`, it is the run's next point.
    fn add(&mut self, name: String, time: Time, step: Option<i64>, values: Vec<Scalar>) -> Result<()> {
        let wall_time = time as f64 / 1e9;
        let run = match self.runs.remove(&name) {
            Some(run) => run,
            None => {
                let directory = Directory::open(&self.directory.path.join(&name))?;
                // TensorBoard reads a run's files in the order of their names.
                let is_first = !directory.pinned("tfevents.pb").exists();
                let file = directory.append_to(&if is_first {
                    "tfevents.pb".into()
                } else {
                    format!("tfevents.pb.{time}")
                })?;
                write(
                    &file,
                    &Event {
                        wall_time,
                        file_version: Some("brain.Event:2".into()),
                        ..Event::default()
                    },
                )?;
                Run { file, points: 0 }
            }
        };
        let run = self.runs.entry(name).or_insert(run);
        let step = step.unwrap_or(run.points);
        run.points += 1;
        write(
            &run.file,
            &Event {
                wall_time,
                step,
                file_version: None,
                summary: Some(Summary { values }),
            },
        )
    }

    fn interval(&mut self, interval: &Interval) -> Result<()> {
        let mut of_host: BTreeMap<String, f64> = BTreeMap::new();
        for it in &interval.ranks {
            let mut values: Vec<_> = own_scalars(it).collect();
            for (kind, total) in it.kinds.iter().filter(|(kind, _)| **kind != ActivityKind::Marker) {
                match kind {
                    ActivityKind::Api => {
                        *of_host.entry(kind.to_string()).or_default() += total.time_ns as f64
                    }
                    _ => values.push((kind.to_string(), total.time_ns as f64)),
                }
            }
            for (domain, total) in &it.marker_domains {
                *of_host.entry(format!("Marker/{domain}")).or_default() += total.time_ns as f64;
            }
            let name = self.name_of(&it.label);
            self.add(
                name,
                interval.end_ns,
                None,
                values.into_iter().map(scalar).collect(),
            )?;
        }
        if of_host.is_empty() {
            return Ok(());
        }
        self.add(
            self.name(&interval.host, "device_host"),
            interval.end_ns,
            None,
            of_host.into_iter().map(scalar).collect(),
        )
    }
}

impl Exporter for TensorBoard {
    fn take(&mut self, message: &MonitorMessage) -> Result<()> {
        match message {
            MonitorMessage::Interval(interval) => {
                self.directory.check_room().and_then(|()| self.interval(interval))
            }
            MonitorMessage::Tensors {
                who,
                step,
                time,
                rows,
            } => {
                self.directory.check_room()?;
                let values = rows.iter().flat_map(|row| of_tensor(who.rank, row)).collect();
                self.add(format!("rank_{}", who.rank), *time, Some(*step as i64), values)
            }
            MonitorMessage::Left(who) => {
                self.owners
                    .retain(|place, rank| (&place.0, place.1, *rank) != (&who.host, who.device, who.rank));
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
