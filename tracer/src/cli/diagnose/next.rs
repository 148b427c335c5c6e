//! The one command to run after a diagnosis.

use std::path::{Path, PathBuf};

use tracer_analysis::analysis::diagnosis::NextStep;
use tracer_analysis::model::RangeSet;
use tracer_analysis::model::text::quoted;
use tracer_analysis::render::diagnosis::ExaminedJob;

use super::args::Args;
use crate::os::Caller;
use crate::target::cann_log_folder;

/// More ranks than this are not named in a command.
const MAX_NAMED_RANKS: usize = 8;

/// The command, as it is typed into a shell.
pub fn command(args: &Args, job: &ExaminedJob) -> String {
    let selectors = &args.selectors;
    let paths: Vec<String> = args.paths.iter().map(|path| quoted_path(path)).collect();
    let on_job = |command: &str, ranks: Option<&RangeSet>, options: &str| {
        let sudo = if selectors.is_remote() { "" } else { "sudo " };
        format!("{sudo}{} {options}", typed(command, selectors.words(ranks)))
            .trim_end()
            .into()
    };
    let culprits = &job.diagnosis.culprits;
    // `--ranks` cannot choose by a number that only the communicators give.
    let can_be_chosen = job.ranks.len() > 1 && job.ranks.iter().all(|rank| !rank.is_rank_inferred);
    let first_culprits = RangeSet::of_ranks(culprits.iter().copied().take(MAX_NAMED_RANKS));
    let first_culprits = Some(&first_culprits).filter(|ranks| can_be_chosen && !ranks.is_empty());

    match (job.diagnosis.next, &job.trace) {
        (NextStep::OpenTrace, Some(trace)) => typed("open", vec![quoted_path(trace)]),
        (NextStep::Monitor, Some(trace)) if args.reads_only_files() => {
            typed("open", vec![quoted_path(trace)])
        }
        (NextStep::WaitLonger, _) if args.reads_only_files() => on_job("diagnose", None, ""),
        (NextStep::ReadLogs, _) if selectors.is_remote() => typed("postmortem", selectors.words_for_hosts()),
        (NextStep::ReadLogs, _) if args.paths.is_empty() => typed("postmortem", log_paths(job)),
        (NextStep::ReadLogs, _) => typed("postmortem", paths),
        (NextStep::OpenTrace | NextStep::Capture, _) => on_job("attach", None, "--iterations 2 --with-stack"),
        (NextStep::Monitor, _) => on_job("monitor", None, "--on-slow-step 1.5x"),
        (NextStep::AwaitRequests, _) => on_job("attach", None, "--iterations 100"),
        (NextStep::WaitLonger, _) => on_job("diagnose", None, "--wait 10m"),
        (NextStep::ReadStacks, _) => on_job("hang", first_culprits, "--threads"),
        (NextStep::FindLayer, _) => on_job("diagnose", None, &format!("--tensors {}", paths.join(" "))),
        (NextStep::FollowTensors, _) => on_job(
            "tensors",
            None,
            "--grads --activations --alert turbulence=0.5 --until-alert",
        ),
        (NextStep::ProfileMemory, _) => on_job("attach", first_culprits, "--iterations 6 --profile-memory"),
    }
}

/// `words` are quoted already.
fn typed(command: &str, words: Vec<String>) -> String {
    format!("npu-trace {command} {}", words.join(" "))
}

fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

/// The logs on this host that showed the failure, or else the usual place of CANN's.
fn log_paths(job: &ExaminedJob) -> Vec<String> {
    let lines = job.run.iter().flat_map(|run| &run.postmortem.evidence);
    // A file that a worker has read is shown as `HOST:PATH`.
    let files = lines.filter_map(|line| Some(Path::new(&line.file[line.file.find('/')?..])));
    let whole_log = |file: &Path| {
        let of_cann = file
            .ancestors()
            .find(|folder| folder.ends_with("debug") || folder.ends_with("run"));
        quoted_path(of_cann.and_then(Path::parent).unwrap_or(file))
    };
    let mut paths: Vec<String> = files.filter(|file| file.is_file()).map(whole_log).collect();
    paths.sort();
    paths.dedup();
    if paths.is_empty() {
        let usual = cann_log_folder(|name| Caller::find().variable(name).map(PathBuf::from));
        paths.extend(usual.map(|folder| quoted_path(&folder)));
    }
    paths
}
