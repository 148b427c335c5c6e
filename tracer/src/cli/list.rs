//! `npu-trace list`.

use anyhow::Result;
use serde_json::{Value, json};
use tracer_analysis::model::text::{counted, printable};
use tracer_analysis::model::{Notice, NoticeKind};
use tracer_analysis::render::{Column, Table};

use super::job_selection::JobSelectionArgs;
use super::root::is_root;
use super::status::Status;
use super::terminal;
use super::warnings::Warnings;
use crate::target::jobs::Job;
use crate::target::{Controller, Trainer};

const COLUMNS: [&str; 9] = [
    "rank",
    "host",
    "pid",
    "npu",
    "framework",
    "CANN",
    "container",
    "role",
    "title",
];

/// One cell for each of [`COLUMNS`].
type Row = [Option<String>; COLUMNS.len()];

/// The arguments of `list`.
#[derive(clap::Args)]
#[command(after_help = "With no option, it shows this host's. No trainer is touched.")]
pub struct Args {
    #[command(flatten)]
    selectors: JobSelectionArgs,

    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let found = args.selectors.find()?;
    let mut notices = found.all_notices();
    if found.hosts.is_local() && !is_root() {
        notices.push(
            Notice::note(NoticeKind::NotRoot, "only your own processes can be seen")
                .with_advice("Use sudo to see all."),
        );
    }
    let mut warnings = Warnings::default();
    warnings.add_all(&notices);
    warnings.flush();
    found.check_hosts()?;

    if args.json {
        terminal::result(&json(&found.jobs, &notices));
    } else if found.jobs.is_empty() {
        terminal::result("No trainer is running.\n");
    } else {
        let tables: Vec<String> = found.jobs.iter().map(job_text).collect();
        terminal::result(&tables.join("\n"));
    }
    Ok(Status::of(notices.iter().all(|notice| !notice.incomplete)))
}

fn json(jobs: &[Job], notices: &[Notice]) -> String {
    let trainers: Vec<Value> = jobs
        .iter()
        .flat_map(|job| job.trainers.iter().map(|trainer| trainer_json(job, trainer)))
        .collect();
    let controllers: Vec<Value> = jobs
        .iter()
        .flat_map(|job| {
            job.controllers()
                .map(|(host, controller)| controller_json(job, host, controller))
        })
        .collect();
    format!(
        "{:#}\n",
        json!({ "trainers": trainers, "controllers": controllers, "notices": notices })
    )
}

fn controller_json(job: &Job, host: &str, controller: &Controller) -> Value {
    json!({
        "job": job.name,
        "host": host,
        "pid": controller.pid,
        "title": controller.role.title,
        "role": controller.role.name,
    })
}

fn trainer_json(job: &Job, trainer: &Trainer) -> Value {
    let rank = &trainer.rank;
    json!({
        "job": job.name,
        "rank": (!rank.is_rank_inferred).then_some(rank.rank),
        "world_size": trainer.world_size,
        "host": rank.host,
        "pid": rank.pid,
        "inner_pid": rank.inner_pid,
        "parent": trainer.parent,
        "command": trainer.command,
        "title": trainer.title,
        "role": rank.role.as_ref().map(|role| &role.name),
        "engine": rank.role.as_ref().map(|role| &role.engine),
        "device": rank.device,
        "versions": rank.versions,
        "container": trainer.container,
    })
}

/// The job's headline, and a table of its trainers and then its controllers. A column of roles is there for engines.
fn job_text(job: &Job) -> String {
    let mut rows: Vec<Row> = job.trainers.iter().map(cells).collect();
    rows.extend(
        job.controllers()
            .map(|(host, controller)| controller_cells(host, controller)),
    );
    let has_roles = job.trainers.iter().any(|trainer| trainer.rank.role.is_some());
    let shown: Vec<usize> = (0..COLUMNS.len())
        .filter(|index| has_roles || COLUMNS[*index] != "role")
        .collect();
    let column = |index: &usize| Column::left(COLUMNS[*index]).gap(if *index == 0 { 0 } else { 2 });
    let mut table = Table::new(shown.iter().map(column));
    for row in rows {
        table.push(
            shown
                .iter()
                .map(|index| row[*index].as_deref().unwrap_or("-").to_owned()),
        );
    }
    format!("{}\n{}\n", printable(&headline(job)), table.lines().join("\n"))
}

/// Such as `job llama: 8 of 16 ranks, started by pid 4102`.
fn headline(job: &Job) -> String {
    let count = job.trainers.len();
    let first = &job.trainers[0];
    let ranks = match first.world_size {
        Some(world_size) if world_size as usize != count => format!("{count} of {world_size} ranks"),
        _ => counted(count, "rank"),
    };
    let mut headline = format!("job {}: {ranks}", job.name);
    let is_sibling =
        |trainer: &Trainer| trainer.rank.host == first.rank.host && trainer.parent == first.parent;
    if count > 1 && job.trainers.iter().all(is_sibling) {
        headline += &format!(", started by pid {}", first.parent);
    }
    headline
}

fn cells(trainer: &Trainer) -> Row {
    let rank = &trainer.rank;
    let framework = ["torch", "mindspore"]
        .into_iter()
        .find_map(|name| Some(format!("{name} {}", rank.versions.get(name)?)));
    [
        (!rank.is_rank_inferred).then(|| rank.rank.to_string()),
        Some(rank.host.clone()),
        Some(rank.pid.to_string()),
        rank.device.map(|device| device.to_string()),
        framework,
        rank.versions.get("CANN").cloned(),
        container_cell(trainer),
        rank.role.as_ref().map(|role| role.name.clone()),
        Some(trainer.title.clone()),
    ]
}

fn controller_cells(host: &str, controller: &Controller) -> Row {
    let Controller { pid, role, .. } = controller;
    COLUMNS.map(|column| match column {
        "host" => Some(host.into()),
        "pid" => Some(pid.to_string()),
        "role" => Some(role.name.clone()),
        "title" => Some(role.title.clone()),
        _ => None,
    })
}

/// The container's id, and the pid that the trainer has inside it.
fn container_cell(trainer: &Trainer) -> Option<String> {
    let mut parts = Vec::from_iter(trainer.container.clone());
    if trainer.rank.inner_pid != trainer.rank.pid {
        parts.push(format!("(pid {})", trainer.rank.inner_pid));
    }
    (!parts.is_empty()).then(|| parts.join(" "))
}
