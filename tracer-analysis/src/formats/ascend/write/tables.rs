//! The CSV files: kernels, steps, and the statistics of operators and of API calls.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use csv::Writer;

use super::{Row, api_level};
use crate::analysis::Breakdown;
use crate::formats::microseconds::Microseconds;
use crate::model::text::inert;
use crate::model::{Category, Rank, StepData, Time, key};

const KERNELS: &str = "Step Id,Device_id,Model ID,Task ID,Stream ID,Name,Type,OP State,Accelerator Core,Start Time(us),\
    Duration(us),Wait Time(us),Block Dim,Input Shapes";
const OP_SUMMARY: &str = "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,Task Start Time(us),\
    Task Duration(us),Task Wait Time(us),Block Dim,Input Shapes,Step Id";
const STEPS: &str = "Device_id,Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage,Bubble,\
    Communication(Not Overlapped and Exclude Receive),Preparing";
const OP_STATISTIC: &str =
    "Device_id,OP Type,Core Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)";
const API_STATISTIC: &str = "Device_id,Level,API Name,Time(us),Count,Avg(us),Min(us),Max(us),Variance";

pub struct Tables {
    device: String,
    kernels: Writer<File>,
    /// Only the framework's profiler has this table.
    steps: Option<Writer<File>>,
    statistics_paths: [PathBuf; 2],
    last_end: Option<Time>,
    operators: BTreeMap<(String, String), Statistic>,
    calls: BTreeMap<(&'static str, String), Statistic>,
}

#[derive(Default)]
struct Statistic {
    count: i64,
    total: Time,
    least: Option<Time>,
    most: Time,
    /// Of microseconds.
    squares: f64,
}

impl Statistic {
    fn add(&mut self, time: Time) {
        (self.count, self.total) = (self.count + 1, self.total.saturating_add(time));
        (self.least, self.most) = (Some(self.least.unwrap_or(time).min(time)), self.most.max(time));
        self.squares += (time as f64 / 1e3).powi(2);
    }

    /// Total, least, mean and most.
    fn cells(&self) -> [String; 4] {
        [
            self.total,
            self.least.unwrap_or(0),
            self.total / self.count,
            self.most,
        ]
        .map(|it| Microseconds(it).to_string())
    }
}

pub fn cell(value: Option<impl Display>) -> String {
    value.map(|it| it.to_string()).unwrap_or_default()
}

pub fn table(path: &Path, header: &str) -> Result<Writer<File>> {
    let mut writer = Writer::from_path(path)?;
    writer.write_record(header.split(','))?;
    Ok(writer)
}

/// In the order of the vendor's columns.
pub fn step_figures(unit: &StepData) -> Option<[Option<Time>; 9]> {
    let it = Breakdown::of(unit);
    let without_receives = it
        .exposed_communication
        .zip(it.bubble)
        .map(|(exposed, bubble)| (exposed - bubble).max(0));
    let figures = [
        it.computing,
        it.exposed_communication,
        it.overlapped,
        it.communication,
        it.free,
        it.stage,
        it.bubble,
        without_receives,
        it.preparing,
    ];
    it.computing.map(|_| figures)
}

impl Tables {
    pub fn of_profiler(folder: &Path, rank: &Rank) -> Result<Self> {
        let (kernels, steps) = (
            table(&folder.join("kernel_details.csv"), KERNELS)?,
            table(&folder.join("step_trace_time.csv"), STEPS)?,
        );
        Ok(Self::new(
            rank,
            kernels,
            Some(steps),
            ["op", "api"].map(|it| folder.join(format!("{it}_statistic.csv"))),
        ))
    }

    pub fn of_msprof(folder: &Path, rank: &Rank, stamp: u64) -> Result<Self> {
        let kernels = table(&folder.join(format!("op_summary_{stamp}.csv")), OP_SUMMARY)?;
        Ok(Self::new(
            rank,
            kernels,
            None,
            ["op", "api"].map(|it| folder.join(format!("{it}_statistic_{stamp}.csv"))),
        ))
    }

    fn new(
        rank: &Rank,
        kernels: Writer<File>,
        steps: Option<Writer<File>>,
        statistics_paths: [PathBuf; 2],
    ) -> Self {
        let (last_end, operators, calls) = Default::default();
        Self {
            device: cell(rank.device),
            kernels,
            steps,
            statistics_paths,
            last_end,
            operators,
            calls,
        }
    }

    pub fn write(&mut self, unit: &StepData, rows: &[Row]) -> Result<()> {
        let step = cell(unit.step);
        for row in rows {
            let (slice, op_type) = (row.slice, row.op_type());
            let wait = self
                .last_end
                .replace(slice.end)
                .map_or(0, |end| (slice.start - end).max(0));
            // The tab keeps a spreadsheet from rounding the time, as in the vendor's files.
            let times = [
                format!("{}\t", Microseconds(slice.start)),
                Microseconds(slice.duration()).to_string(),
                Microseconds(wait).to_string(),
            ];
            let (stream, state) = (cell(row.stream()), cell(slice.text(key::OP_STATE)));
            let shapes = cell(
                slice
                    .text(key::INPUT_SHAPES)
                    .map(|shapes| format!("\"{shapes}\"")),
            );
            let texts = [&row.name, &*op_type, &*state, row.core()].map(inert);
            let mut cells = vec![&*self.device, "", "", &stream];
            cells.extend(
                texts
                    .iter()
                    .map(|it| &**it)
                    .chain(times.iter().map(|it| &**it))
                    .chain(["", &*shapes]),
            );
            cells.insert(if self.steps.is_some() { 0 } else { cells.len() }, &step);
            self.kernels.write_record(cells)?;
            if slice.is_computing() {
                self.operators
                    .entry((op_type.clone(), row.core().into()))
                    .or_default()
                    .add(slice.duration());
            }
        }
        for slice in unit.slices.iter().filter(|slice| slice.category == Category::Api) {
            let (level, name) = api_level(&slice.name);
            self.calls
                .entry((level, name.into()))
                .or_default()
                .add(slice.duration());
        }
        if let Some((steps, figures)) = self.steps.as_mut().zip(step_figures(unit)) {
            steps.write_record(
                [self.device.clone(), step]
                    .into_iter()
                    .chain(figures.map(|it| cell(it.map(Microseconds)))),
            )?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let [mut operators, mut calls] = [
            table(&self.statistics_paths[0], OP_STATISTIC)?,
            table(&self.statistics_paths[1], API_STATISTIC)?,
        ];
        let all = self
            .operators
            .values()
            .map(|it| it.total as f64)
            .sum::<f64>()
            .max(1.0);
        let mut sorted: Vec<_> = self.operators.iter().collect();
        sorted.sort_by_key(|(_, it)| -it.total);
        for ((op_type, core), it) in sorted {
            let ([total, least, mean, most], ratio) =
                (it.cells(), format!("{:.3}", 100.0 * it.total as f64 / all));
            operators.write_record([
                &*self.device,
                &inert(op_type),
                &inert(core),
                &it.count.to_string(),
                &total,
                &least,
                &mean,
                &most,
                &ratio,
            ])?;
        }
        for ((level, name), it) in &self.calls {
            let ([total, least, mean, most], count) = (it.cells(), it.count as f64);
            let variance = format!(
                "{:.3}",
                (it.squares / count - (it.total as f64 / 1e3 / count).powi(2)).max(0.0)
            );
            calls.write_record([
                "host",
                level,
                &inert(name),
                &total,
                &it.count.to_string(),
                &mean,
                &least,
                &most,
                &variance,
            ])?;
        }
        Ok([&mut self.kernels, &mut operators, &mut calls]
            .into_iter()
            .chain(&mut self.steps)
            .try_for_each(Writer::flush)?)
    }
}
