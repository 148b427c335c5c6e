//! Chooses the captures in a directory, and keeps the names of those that it passes over.
//!
//! Originals go before what npu-trace made from them. Of originals, our traces come first, then the vendor's files
//! of one capture, then the directories below, and last loose files, each of which is a rank.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use super::candidate::Candidate;
use super::listing::{DirectoryEntry, capture_files, list};
use super::source::CaptureForm;
use crate::formats::ascend::read::files::{self, FileName};
use crate::formats::passed_over::{PassedOver, SkipReason};
use crate::model::Rank;

/// How far below the named directory captures are looked for.
const MAX_DEPTH: u32 = 4;
/// The same ranks may be there in several forms. The first of these that is there is read.
const PREFERRED_FORMS: [CaptureForm; 3] = [CaptureForm::Json, CaptureForm::Database, CaptureForm::Table];

/// What a search has chosen, and what it has not.
#[derive(Default)]
pub struct SearchResult {
    pub captures: Vec<Candidate>,
    pub passed_over: PassedOver,
}

/// Everything in one directory that could be read, in groups.
#[derive(Default)]
struct CandidateGroups {
    /// Traces that npu-trace recorded.
    traces: Vec<Candidate>,
    /// Traces that `convert` wrote.
    converted: Vec<Candidate>,
    /// The directory itself, if it is the capture of one rank.
    folder: Vec<Candidate>,
    /// What the search of the directories below has found.
    below: SearchResult,
    /// Other profilers' files in the preferred form.
    loose: Vec<Candidate>,
    /// Other profilers' files in any other form.
    other_forms: Vec<Candidate>,
    /// Files that `convert` wrote in another format.
    exported: Vec<Candidate>,
}

/// Searches a directory that is `depth` levels below the one that the user named.
pub fn search(directory: &Path, depth: u32) -> io::Result<SearchResult> {
    let mut passed_over = PassedOver::default();
    let groups = CandidateGroups::collect(directory, depth, &mut passed_over)?;
    let captures = if groups.traces.is_empty() {
        groups.choose_best_group(&mut passed_over)
    } else {
        groups.choose_traces(&mut passed_over)
    };
    Ok(SearchResult {
        captures,
        passed_over,
    })
}

impl CandidateGroups {
    fn collect(directory: &Path, depth: u32, passed_over: &mut PassedOver) -> io::Result<Self> {
        let entries = list(directory)?;
        let found = capture_files(&entries, depth == 0, passed_over);
        let (converted, traces) = found.traces.into_iter().partition(|trace| trace.is_derived);
        let (exported, mut loose): (_, Vec<_>) = found.foreign.into_iter().partition(|file| file.is_derived);
        let mut groups = Self {
            traces,
            converted,
            exported,
            ..Self::default()
        };

        let names: Vec<&str> = entries.iter().map(|entry| entry.name.as_str()).collect();
        let is_profiler_folder = files::is_capture_folder(directory, &names);
        if !is_profiler_folder {
            groups.below = search_below(&entries, depth);
        }
        if is_profiler_folder || is_one_capture(&loose) {
            groups
                .folder
                .push(Candidate::foreign(directory, CaptureForm::Folder));
            loose.retain(|file| !files::is_capture_file(&file.name()));
        }
        let best_form = PREFERRED_FORMS
            .into_iter()
            .find(|form| loose.iter().any(|file| file.form == Some(*form)));
        groups.other_forms = loose.extract_if(.., |file| file.form != best_form).collect();
        groups.loose = loose;
        Ok(groups)
    }

    /// Takes the recorded traces, and the converted ones that show other processes.
    fn choose_traces(self, passed_over: &mut PassedOver) -> Vec<Candidate> {
        let mut chosen = self.traces;
        let other_groups = [
            self.folder,
            self.below.captures,
            self.loose,
            self.other_forms,
            self.exported,
        ];
        let others: Vec<Candidate> = other_groups.into_iter().flatten().collect();
        if others.is_empty() && self.converted.is_empty() {
            // There is no need to read every trace for its ranks.
            return chosen;
        }
        let ranks: Vec<Rank> = chosen.iter().flat_map(Candidate::ranks).collect();
        for trace in self.converted {
            if trace.is_copy_of(&ranks) {
                passed_over.add(SkipReason::Copy, trace.path);
            } else {
                chosen.push(trace);
            }
        }
        for other in others {
            let reason = if other.is_copy_of(&ranks) {
                SkipReason::Copy
            } else {
                SkipReason::OtherCapture
            };
            passed_over.add(reason, other.path);
        }
        chosen
    }

    /// Takes the first group that is not empty, where there is no recorded trace.
    fn choose_best_group(self, passed_over: &mut PassedOver) -> Vec<Candidate> {
        let prefers_below = self.prefers_directories_below();
        let has_own_files = !self.loose.is_empty() || !self.converted.is_empty();
        if self.folder.is_empty() && (prefers_below || !has_own_files) {
            passed_over.append(self.below.passed_over);
        }
        let below = self.below.captures;
        let best_first = if prefers_below {
            [
                self.folder,
                below,
                self.loose,
                self.converted,
                self.exported,
                self.other_forms,
            ]
        } else {
            [
                self.folder,
                self.loose,
                self.converted,
                below,
                self.exported,
                self.other_forms,
            ]
        };
        let mut groups = best_first.into_iter().filter(|group| !group.is_empty());
        let chosen = groups.next().unwrap_or_default();
        for other in groups.flatten() {
            let reason = if other.is_derived {
                SkipReason::Copy
            } else {
                SkipReason::OtherCapture
            };
            passed_over.add(reason, other.path);
        }
        chosen
    }

    /// Originals below go first. Exports below go before converted traces, unless those have more ranks.
    fn prefers_directories_below(&self) -> bool {
        let below = &self.below.captures;
        if below.iter().any(|capture| !capture.is_derived) {
            return true;
        }
        let converted_ranks = || self.converted.iter().flat_map(Candidate::ranks).count();
        self.loose.is_empty() && !below.is_empty() && converted_ranks() <= below.len()
    }
}

fn search_below(entries: &[DirectoryEntry], depth: u32) -> SearchResult {
    let mut all = SearchResult::default();
    let mut visited = BTreeSet::new();
    for DirectoryEntry { path, file_type, .. } in entries {
        let is_directory = file_type.is_some_and(|file_type| file_type.is_dir());
        // A link such as `latest` leads to one of the others.
        if !is_directory || !visited.insert(path.canonicalize().ok()) {
            continue;
        }
        if depth >= MAX_DEPTH {
            all.passed_over.add(SkipReason::TooDeep, path);
        } else if let Ok(found) = search(path, depth + 1) {
            all.captures.extend(found.captures);
            all.passed_over.append(found.passed_over);
        } else {
            all.passed_over.add(SkipReason::Unreadable, path);
        }
    }
    all
}

/// Whether loose files are the vendor's files of one rank, and not a file for each of several ranks.
fn is_one_capture(loose: &[Candidate]) -> bool {
    let mut series_by_form = BTreeMap::new();
    for file in loose {
        let series = FileName::parse(&file.name()).series;
        if *series_by_form.entry(file.form).or_insert_with(|| series.clone()) != series {
            return false;
        }
    }
    loose.iter().any(|file| files::is_capture_file(&file.name()))
}
