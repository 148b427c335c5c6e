//! The order of the folders in the two large crates. docs/architecture.md gives the reasons.

use std::collections::BTreeSet;

use super::resolve::{Import, Target};

/// A folder imports only those before it.
const ANALYSIS_FOLDERS: &[&str] = &["model", "align", "analysis", "formats", "merge", "render"];
const TRACER_FOLDERS: &[&str] = &[
    "os",
    "target",
    "plan",
    "sources",
    "capture",
    "exporters",
    "worker",
    "hosts",
    "commands",
    "cli",
];

/// The crates that tracer-analysis must not import.
const OUR_OTHER_CRATES: &[&str] = &[
    "npu_trace",
    "tracer_agent",
    "tracer_common",
    "tracer_gate",
    "harness",
    "xtask",
];

/// The folders of tracer-analysis that `sources` must not import. The last two are built on the first two.
const CLOSED_TO_SOURCES: &[&str] = &["analysis", "formats", "merge", "render"];

/// The modules of `worker` that `hosts` may import.
const WORKER_INTERFACE: &[&str] = &["mod", "request", "protocol", "discover"];

pub fn find_faults(crate_folder: &str, imports: &[Import]) -> Vec<String> {
    let mut faults = BTreeSet::new();
    for import in imports {
        let broken_rule = match crate_folder {
            "tracer/src" => check_order(TRACER_FOLDERS, import).or_else(|| check_tracer_limits(import)),
            "tracer-analysis/src" => {
                check_order(ANALYSIS_FOLDERS, import).or_else(|| check_independence(import))
            }
            _ => None,
        };
        if let Some(rule) = broken_rule {
            let imported = match &import.target {
                Target::Module { file } | Target::Item { file, .. } => file.to_string(),
                Target::Other(path) => path[..path.len().min(2)].join("::"),
            };
            faults.insert(format!("{} imports {imported}: {rule}", import.file));
        }
    }
    faults.into_iter().collect()
}

/// The name at `depth` in a file's path, without `.rs`.
fn path_part(file: &str, depth: usize) -> &str {
    file.trim_end_matches(".rs")
        .split('/')
        .nth(depth)
        .unwrap_or_default()
}

/// Like the other checks, this returns the rule that the import breaks.
fn check_order(folders: &[&str], import: &Import) -> Option<String> {
    let from = path_part(import.file, 0);
    let to = path_part(import.target.file()?, 0);
    if from == to || from == "lib" || to == "lib" {
        return None;
    }
    let position = |name| folders.iter().position(|folder| *folder == name);
    match (position(from), position(to)) {
        (Some(from_position), Some(to_position)) if to_position < from_position => None,
        (Some(_), Some(_)) => Some(format!("`{from}` comes before `{to}` in the order of folders")),
        _ => Some(format!("each folder needs a place in the order, in {}", file!())),
    }
}

fn check_independence(import: &Import) -> Option<String> {
    let is_ours =
        matches!(&import.target, Target::Other(path) if OUR_OTHER_CRATES.contains(&path[0].as_str()));
    is_ours.then(|| "tracer-analysis imports no other crate of ours".into())
}

fn check_tracer_limits(import: &Import) -> Option<String> {
    let target = &import.target;
    let rule = match path_part(import.file, 0) {
        "sources" if !may_sources_import(target) => "`sources` imports neither formats nor analysis",
        "exporters" if !may_exporters_import(target) => "`exporters` imports only `os`",
        "hosts" if !may_hosts_import(target) => {
            "`hosts` imports only `os`, the interface of `worker` and the types of `target`"
        }
        _ => return None,
    };
    Some(rule.into())
}

fn may_sources_import(target: &Target) -> bool {
    let Target::Other(path) = target else {
        return true;
    };
    !matches!(path.as_slice(), [crate_name, folder, ..]
        if crate_name == "tracer_analysis" && CLOSED_TO_SOURCES.contains(&folder.as_str()))
}

fn may_exporters_import(target: &Target) -> bool {
    target
        .file()
        .is_none_or(|file| matches!(path_part(file, 0), "exporters" | "os"))
}

fn may_hosts_import(target: &Target) -> bool {
    let Some(file) = target.file() else {
        return true;
    };
    match path_part(file, 0) {
        "hosts" | "os" => true,
        "worker" => WORKER_INTERFACE.contains(&path_part(file, 1)),
        "target" => match target {
            Target::Item { name, .. } => name.starts_with(char::is_uppercase),
            _ => true,
        },
        _ => false,
    }
}
