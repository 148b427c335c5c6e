//! `npu-trace list`.

use anyhow::Result;
use serde_json::json;
use tracer_analysis::model::{Notice, NoticeKind};
use unicode_width::UnicodeWidthStr;

use super::Status;
use super::selectors::Selectors;
use super::terminal::{self, printable};
use super::warnings::Warnings;
use crate::target::Trainer;
use crate::target::jobs::Job;

const COLUMNS: [&str; 7] = ["rank", "host", "pid", "npu", "framework", "CANN", "container"];

#[derive(clap::Args)]
#[command(after_help = "With no option, it shows this host's. No trainer is touched.")]
pub struct Args {
    #[command(flatten)]
    selectors: Selectors,

    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let found = args.selectors.find()?;
    let mut notices = found.all_notices();
    if found.hosts.is_local() && !nix::unistd::geteuid().is_root() {
        notices.push(
            Notice::note(NoticeKind::NotRoot, "only your own processes can be seen")
                .with_advice("Use sudo to see all."),
        );
    }
    let mut warnings = Warnings::default();
    notices.iter().for_each(|notice| warnings.add(notice));
    warnings.flush();
    found.check_hosts()?;

    if args.json {
        let trainers: Vec<_> = found
            .jobs
            .iter()
            .flat_map(|job| job.trainers.iter().map(|it| entry(job, it)))
            .collect();
        terminal::result(&format!(
            "{:#}\n",
            json!({ "trainers": trainers, "notices": notices })
        ));
    } else if found.jobs.is_empty() {
        terminal::result("No trainer is running.\n");
    } else {
        terminal::result(&found.jobs.iter().map(table).collect::<Vec<_>>().join("\n"));
    }
    Ok(Status::of(notices.iter().all(|notice| !notice.incomplete)))
}

fn entry(
    job: &Job,
    Trainer {
        rank,
        command,
        parent,
        world_size,
        container,
        ..
    }: &Trainer,
) -> serde_json::Value {
    json!({
        "job": job.name,
        "rank": (!rank.is_rank_inferred).then_some(rank.rank),
        "world_size": world_size,
        "host": rank.host,
        "pid": rank.pid,
        "inner_pid": rank.inner_pid,
        "parent": parent,
        "command": command,
        "device": rank.device,
        "versions": rank.versions,
        "container": container,
    })
}

fn table(job: &Job) -> String {
    let row = |Trainer { rank, container, .. }: &Trainer| {
        let version = |name: &str| rank.versions.get(name);
        let framework = ["torch", "mindspore"]
            .iter()
            .find_map(|name| Some(format!("{name} {}", version(name)?)));
        let inner_pid = (rank.inner_pid != rank.pid).then(|| format!("(pid {})", rank.inner_pid));
        let cells = [
            (!rank.is_rank_inferred).then(|| rank.rank.to_string()),
            Some(rank.host.clone()),
            Some(rank.pid.to_string()),
            rank.device.map(|device| device.to_string()),
            framework,
            version("CANN").cloned(),
            container
                .iter()
                .cloned()
                .chain(inner_pid)
                .reduce(|id, pid| format!("{id} {pid}")),
        ];
        cells.map(|cell| printable(cell.as_deref().unwrap_or("-")))
    };
    let rows: Vec<[String; 7]> = std::iter::once(COLUMNS.map(String::from))
        .chain(job.trainers.iter().map(row))
        .collect();
    let widths: [usize; 7] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    let line = |row: &[String; 7]| {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| terminal::padded(cell, width + 2))
            .collect();
        format!("{}\n", cells.trim_end())
    };

    let (count, first) = (job.trainers.len(), &job.trainers[0]);
    let size = first
        .world_size
        .filter(|size| *size as usize != count)
        .map(|size| format!(" of {size}"));
    let noun = if count == 1 && size.is_none() {
        "rank"
    } else {
        "ranks"
    };
    let is_family = job
        .trainers
        .iter()
        .all(|it| (&it.rank.host, it.parent) == (&first.rank.host, first.parent));
    let parent = (is_family && count > 1).then(|| format!(", started by pid {}", first.parent));
    let head = format!(
        "job {}: {count}{} {noun}{}",
        job.name,
        size.unwrap_or_default(),
        parent.unwrap_or_default()
    );
    format!(
        "{}\n{}",
        printable(&head),
        rows.iter().map(line).collect::<String>()
    )
}
