//! The files that are written once, at the end: anomalies, modules and stacks in msprobe's layout, and the steps' metrics.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value, json};
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::output::{self, Output};
use tracer_analysis::model::text::escape_formula;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Usage};

use super::samples::{RankSamples, TensorSamples};
use super::settings::Measurements;
use super::training::{METRIC_NAMES, TrainingMetrics};
use crate::exporters::{Csv, Directory, python_tuple};
use crate::sources::bridge::{ModuleDescription, TensorShape};
use tracer_analysis::analysis::tensors::{Anomaly, RecordedAnomaly};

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
        let recorded = RecordedAnomaly::from(*anomaly);
        entries.insert(recorded.key(), json!(recorded));
    }
    write_json(path, entries)
}

fn write_structure(path: &Path, modules: &[ModuleDescription]) -> Result<()> {
    let mut entries = Map::new();
    for module in modules {
        let entry = json!({
            "type": module.class,
            "input": tuple_json(&module.inputs, |_| true),
            "output": tuple_json(&module.outputs, |_| true),
            "input_grad": tuple_json(&module.inputs, |shape| shape.has_gradient),
            "output_grad": tuple_json(&module.outputs, |shape| shape.has_gradient),
        });
        entries.insert(staged_name(module), entry);
    }
    write_json(path, entries)
}

/// Describes some tensors, or their gradients, as msprobe does.
fn tuple_json(shapes: &[TensorShape], exists: impl Fn(&TensorShape) -> bool) -> Value {
    let mut entries = Map::new();
    entries.insert("config".into(), json!(format!("tuple[{}]", shapes.len())));
    for (index, shape) in shapes.iter().enumerate() {
        let description = if exists(shape) {
            format!("size={}, dtype={}", python_tuple(&shape.sizes), shape.data_type)
        } else {
            "<class 'NoneType'>".into()
        };
        entries.insert(index.to_string(), json!(description));
    }
    Value::Object(entries)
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
