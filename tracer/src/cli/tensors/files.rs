//! What is written once, at the end, where msprobe has it: the modules, their stacks, and the anomalies. And the steps'
//! own figures.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value, json};
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::output::{self, Output};
use tracer_analysis::model::text::inert;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Usage};

use crate::commands::tensors::training::FIGURES;
use crate::commands::tensors::{Anomaly, Measures, Member, Session};
use crate::exporters::{Csv, Directory};
use crate::sources::bridge::{Shape, Structure};

/// These two have the same names in every run.
fn anomaly_file(root: &Path, rank: u32) -> PathBuf {
    root.join(format!("anomaly_detected/rank{rank}/anomaly.json"))
}

fn structure_file(root: &Path, rank: u32) -> PathBuf {
    root.join(format!("module_struct/rank{rank}/module_struct.json"))
}

/// Finds a file that is in the way before the job is touched.
pub fn check(root: &Path, rank: u32, measures: &Measures) -> Result<(), Usage> {
    let structure = measures.structure.then(|| structure_file(root, rank));
    structure
        .into_iter()
        .chain([anomaly_file(root, rank)])
        .try_for_each(|it| Author::current().check(&it))
}

/// A failure costs only that file.
pub fn write(root: &Path, csv: &Csv, session: &Session) -> Vec<Notice> {
    let outcomes = session
        .members
        .iter()
        .map(|member| write_rank(root, csv, session, member));
    outcomes
        .chain([write_training(root, csv, session)])
        .filter_map(Result::err)
        .take(1)
        .map(|error| Notice::warning(NoticeKind::WriteFailed, Diagnostic::of(&error)))
        .collect()
}

fn save(path: &Path, content: &[u8]) -> Result<()> {
    Directory::of_file(path)?;
    let (output, mut file) = Output::create(path)?;
    if let Err(error) = file.write_all(content) {
        output.discard();
        return Err(output::explain(path, &error));
    }
    output.finish().map(drop)
}

fn write_training(root: &Path, csv: &Csv, session: &Session) -> Result<()> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(["step"].into_iter().chain(FIGURES).chain(["skipped"]))?;
    for (step, figures) in &session.training.steps {
        let values = figures
            .values()
            .map(|it| it.map(|value| csv.number(value)).unwrap_or_default());
        table.write_record(
            [step.to_string()]
                .into_iter()
                .chain(values)
                .chain([figures.is_skipped.to_string()]),
        )?;
    }
    save(&root.join(csv.training_file()), &table.into_inner()?)
}

fn anomaly(it: &Anomaly) -> (String, Value) {
    let tag = format!(
        "{}:{}/rank{}/{}_{}",
        it.vpp_stage, it.name, it.rank, it.kind, it.statistic
    );
    let mut value = json!(it);
    (value["tag_name"], value["message"], value["group_mates"]) =
        (json!(tag), json!(format!("{}: {it}", it.rule)), json!([it.rank]));
    value["micro_step"] = json!(it.micro_step.unwrap_or(0));
    // msprobe's own reader takes no other members.
    let known = [
        "rank",
        "step",
        "micro_step",
        "pp_stage",
        "vpp_stage",
        "call_id",
        "tag_name",
        "message",
        "group_mates",
    ];
    (
        format!("{tag}_step_{}_call_{}", it.step, it.call_id),
        known.into_iter().map(|key| (key, value[key].take())).collect(),
    )
}

fn write_rank(root: &Path, csv: &Csv, session: &Session, member: &Member) -> Result<()> {
    let (wanted, rank) = (&session.settings.measures, member.who.rank);
    let anomalies: Map<_, _> = session
        .alerts
        .anomalies
        .iter()
        .filter(|it| it.rank == rank)
        .map(anomaly)
        .collect();
    if !anomalies.is_empty() {
        // An earlier run's stay.
        let path = anomaly_file(root, rank);
        let earlier = std::fs::read(&path)
            .ok()
            .and_then(|it| serde_json::from_slice::<Map<_, _>>(&it).ok());
        let all: Value = earlier.into_iter().flatten().chain(anomalies).collect();
        save(&path, format!("{all:#}\n").as_bytes())?;
    }
    if wanted.structure && !member.structure.is_empty() {
        let tensors = |all: &[Shape]| {
            all.iter()
                .map(|(shape, dtype)| json!({ "shape": shape, "dtype": dtype }))
                .collect::<Value>()
        };
        let module = |it: &Structure| {
            (
                format!("{}:{}", it.stage, it.name),
                json!({ "type": it.r#type, "input": tensors(&it.inputs), "output": tensors(&it.outputs) }),
            )
        };
        let all: Value = member.structure.iter().map(module).collect();
        save(&structure_file(root, rank), format!("{all:#}\n").as_bytes())?;
    }
    if wanted.stacks && !member.structure.is_empty() {
        let mut table = csv::Writer::from_writer(Vec::new());
        table.write_record(["module_name", "stack_info"])?;
        for it in &member.structure {
            table.write_record([
                &*format!("{}:{}", it.stage, it.name),
                &inert(&it.stack.join("\n")),
            ])?;
        }
        save(
            &csv.folder(&member.who).join("stack_info.csv"),
            &table.into_inner()?,
        )?;
    }
    Ok(())
}
