//! Checks the manual against the code: it lists exactly the kinds that exist, and its links lead somewhere.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use strum::IntoEnumIterator;
use tracer_analysis::analysis::diagnosis::State;
use tracer_analysis::analysis::hang::HangReason;
use tracer_analysis::analysis::postmortem::MemoryKind;
use tracer_analysis::analysis::{FindingKind, VerdictKind};
use tracer_analysis::model::NoticeKind;
use tracer_analysis::model::logs::Cause;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// The names in backticks in the first column of every table of the page that has this first column title.
fn names_in_column(page: &str, title: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let mut is_in_table = false;
    for line in read(&repository().join(page)).lines() {
        let Some(row) = line.strip_prefix('|') else {
            is_in_table = false;
            continue;
        };
        let first_cell = row.split('|').next().unwrap().trim();
        if is_in_table {
            names.extend(first_cell.split('`').skip(1).step_by(2).map(String::from));
        } else {
            is_in_table = first_cell == title;
        }
    }
    names
}

#[track_caller]
fn assert_lists_exactly(page: &str, title: &str, kinds: impl Iterator<Item = impl Display>) {
    let existing: BTreeSet<String> = kinds.map(|kind| kind.to_string()).collect();
    let listed = names_in_column(page, title);
    let missing: Vec<_> = existing.difference(&listed).collect();
    let unknown: Vec<_> = listed.difference(&existing).collect();
    assert!(missing.is_empty(), "{page} does not list {missing:?}");
    assert!(
        unknown.is_empty(),
        "{page} lists {unknown:?}, which the code does not have"
    );
}

#[test]
fn the_manual_lists_every_notice_kind() {
    let kinds = NoticeKind::iter().filter(|kind| !matches!(kind, NoticeKind::Other(_)));
    assert_lists_exactly("docs/notices.md", "Kind", kinds);
}

#[test]
fn the_manual_lists_every_finding_kind() {
    assert_lists_exactly("docs/report.md", "`kind`", FindingKind::iter());
}

#[test]
fn the_manual_lists_every_verdict_kind() {
    assert_lists_exactly("docs/report.md", "`verdict.kind`", VerdictKind::iter());
}

#[test]
fn the_manual_lists_every_state() {
    assert_lists_exactly("docs/diagnose.md", "`state`", State::iter());
}

#[test]
fn the_manual_lists_every_hang_reason() {
    assert_lists_exactly("docs/hangs.md", "`reason`", HangReason::iter());
}

#[test]
fn the_manual_lists_every_cause_of_a_death() {
    assert_lists_exactly("docs/dead-jobs.md", "`cause`", Cause::iter());
    assert_lists_exactly("docs/dead-jobs.md", "`out_of_memory.kind`", MemoryKind::iter());
}

/// Adds the Markdown files below `folder`. Hidden folders and build output are left out.
fn collect_markdown_files(folder: &Path, files: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') || name == "target" || name == "node_modules" {
            continue;
        }
        if entry.file_type().unwrap().is_dir() {
            collect_markdown_files(&entry.path(), files);
        } else if name.ends_with(".md") {
            files.push(entry.path());
        }
    }
}

/// The lines that are not in a block of code.
fn prose_lines(markdown: &str) -> impl Iterator<Item = &str> {
    markdown.split("```").step_by(2).flat_map(str::lines)
}

/// The anchor that GitHub gives to a heading.
fn anchor_of(heading: &str) -> String {
    let mut anchor = heading
        .trim_start_matches('#')
        .trim()
        .to_lowercase()
        .replace(' ', "-");
    anchor.retain(|character| character.is_alphanumeric() || matches!(character, '-' | '_'));
    anchor
}

/// Whether `link`, which stands in the file `page`, leads to a file and a heading that exist.
fn resolves(page: &Path, link: &str) -> bool {
    let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() {
        page.to_owned()
    } else {
        page.parent().unwrap().join(path)
    };
    if !target.exists() {
        return false;
    }
    anchor.is_empty()
        || prose_lines(&read(&target)).any(|line| line.starts_with('#') && anchor_of(line) == anchor)
}

#[test]
fn every_relative_link_resolves() {
    let mut pages = Vec::new();
    collect_markdown_files(repository(), &mut pages);
    assert!(pages.contains(&repository().join("docs/report.md")));

    let mut broken = Vec::new();
    for page in &pages {
        for line in prose_lines(&read(page)) {
            for rest in line.split("](").skip(1) {
                let link = rest.split(')').next().unwrap();
                if !link.contains("://") && !resolves(page, link) {
                    broken.push(format!("{}: {link}", page.display()));
                }
            }
        }
    }
    assert!(
        broken.is_empty(),
        "these links lead nowhere:\n{}",
        broken.join("\n")
    );
}
