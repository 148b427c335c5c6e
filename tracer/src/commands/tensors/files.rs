//! The files that are written once, at the end: anomalies, modules and stacks in msprobe's layout, and the steps' metrics.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value, json};
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::output::{self, Output};
use tracer_analysis::model::text::escape_formula;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Usage};

use super::anomaly::Anomaly;
use super::samples::{RankSamples, TensorSamples};
use super::settings::Measurements;
use super::training::{METRIC_NAMES, TrainingMetrics};
use crate::exporters::{Csv, Directory};
use crate::sources::bridge::{ModuleDescription, TensorShape};

fn anomaly_path(root: &Path, rank: u32) -> PathBuf {
    root.join(format!("anomaly_detected/rank{rank}/anomaly.json"))
}

fn structure_path(root: &Path, rank: u32) -> PathBuf {
    root.join(format!("module_struct/rank{rank}/module_struct.json"))
}

/// Two of a rank's files have the same names in every run. This checks that we may replace what is there.
pub fn check_replaceable(root: &Path, rank: u32, measurements: &Measurements) -> Result<(), Usage> {
    if measurements.structure {
        Author::current().check(&structure_path(root, rank))?;
    }
    Author::current().check(&anomaly_path(root, rank))
}

/// Writes the files of each rank, and then the metrics. Returns a notice about the first failure.
pub fn write_all(root: &Path, csv: &Csv, samples: &TensorSamples, wanted: &Measurements) -> Option<Notice> {
    let mut outcomes = Vec::new();
    for rank in &samples.ranks {
        outcomes.push(write_rank(root, csv, rank, &samples.alerts.anomalies, wanted));
    }
    outcomes.push(write_metrics(root, csv, &samples.training));
    let error = outcomes.into_iter().find_map(Result::err)?;
    Some(Notice::warning(NoticeKind::WriteFailed, Diagnostic::of(&error)))
}

fn write_rank(
    root: &Path,
    csv: &Csv,
    rank: &RankSamples,
    anomalies: &[Anomaly],
    wanted: &Measurements,
) -> Result<()> {
    let number = rank.label.rank;
    let own_anomalies: Vec<&Anomaly> = anomalies
        .iter()
        .filter(|anomaly| anomaly.rank == number)
        .collect();
    if !own_anomalies.is_empty() {
        write_anomalies(&anomaly_path(root, number), &own_anomalies)?;
    }
    if wanted.structure && !rank.modules.is_empty() {
        write_structure(&structure_path(root, number), &rank.modules)?;
    }
    if wanted.stacks && !rank.modules.is_empty() {
        write_stacks(&csv.folder(&rank.label).join("stack_info.csv"), &rank.modules)?;
    }
    Ok(())
}

/// The anomalies of earlier runs stay in the file.
fn write_anomalies(path: &Path, anomalies: &[&Anomaly]) -> Result<()> {
    let earlier = std::fs::read(path).unwrap_or_default();
    let mut entries: Map<String, Value> = serde_json::from_slice(&earlier).unwrap_or_default();
    for anomaly in anomalies {
        let tag = format!(
            "{}:{}/rank{}/{}_{}",
            anomaly.vpp_stage, anomaly.name, anomaly.rank, anomaly.kind, anomaly.statistic
        );
        // msprobe's own reader accepts no other keys.
        let entry = json!({
            "rank": anomaly.rank,
            "step": anomaly.step,
            "micro_step": anomaly.micro_step.unwrap_or(0),
            "pp_stage": anomaly.pp_stage,
            "vpp_stage": anomaly.vpp_stage,
            "call_id": anomaly.call_id,
            "tag_name": tag,
            "message": format!("{}: {anomaly}", anomaly.rule),
            "group_mates": [anomaly.rank],
        });
        entries.insert(
            format!("{tag}_step_{}_call_{}", anomaly.step, anomaly.call_id),
            entry,
        );
    }
    write_json(path, entries)
}

fn write_structure(path: &Path, modules: &[ModuleDescription]) -> Result<()> {
    let mut entries = Map::new();
    for module in modules {
        let entry = json!({
            "type": module.class,
            "input": shapes_json(&module.inputs),
            "output": shapes_json(&module.outputs),
        });
        entries.insert(staged_name(module), entry);
    }
    write_json(path, entries)
}

fn shapes_json(shapes: &[TensorShape]) -> Value {
    shapes
        .iter()
        .map(|shape| json!({ "shape": shape.sizes, "dtype": shape.data_type }))
        .collect()
}

fn staged_name(module: &ModuleDescription) -> String {
    format!("{}:{}", module.virtual_stage, module.name)
}

fn write_stacks(path: &Path, modules: &[ModuleDescription]) -> Result<()> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(["module_name", "stack_info"])?;
    for module in modules {
        let stack = module.stack.join("\n");
        table.write_record([&*staged_name(module), &escape_formula(&stack)])?;
    }
    write_file(path, &table.into_inner()?)
}

fn write_metrics(root: &Path, csv: &Csv, training: &TrainingMetrics) -> Result<()> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(["step"].into_iter().chain(METRIC_NAMES).chain(["skipped"]))?;
    for (step, metrics) in &training.steps {
        let mut record = vec![step.to_string()];
        for value in metrics.values() {
            record.push(value.map(|value| csv.number(value)).unwrap_or_default());
        }
        record.push(metrics.is_skipped.to_string());
        table.write_record(record)?;
    }
    write_file(&root.join(csv.training_file()), &table.into_inner()?)
}

fn write_json(path: &Path, entries: Map<String, Value>) -> Result<()> {
    write_file(path, format!("{:#}\n", Value::Object(entries)).as_bytes())
}

fn write_file(path: &Path, content: &[u8]) -> Result<()> {
    // This creates the folder.
    Directory::of_file(path)?;
    let (output, mut file) = Output::create(path)?;
    if let Err(error) = file.write_all(content) {
        output.discard();
        return Err(output::explain(path, &error));
    }
    output.finish()?;
    Ok(())
}
