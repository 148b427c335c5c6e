//! Chooses the captures in a directory, and keeps the names of those that it passes over.
//!
//! Originals go before what npu-trace made from them. Of originals, our traces come first, then the vendor's files
//! of one capture, then the directories below, and last loose files, each of which is a rank.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use super::find::{Input, identify, sniff};
use super::passed_over::{PassedOver, Reason};
use super::{Form, Source};
use crate::formats::ascend::read::files::{self, FileName};
use crate::formats::authorship::{has_written, is_trace};
use crate::formats::perfetto::{Item, Reader};
use crate::model::Rank;

/// How far below the named directory captures are looked for.
const MAX_DEPTH: u32 = 4;
/// A Mac's archiver and a file system make these.
const NEVER_SEARCHED: [&str; 2] = ["__MACOSX", "lost+found"];
const ARCHIVES: [&str; 6] = [".tar", ".tgz", ".zip", ".7z", ".tar.xz", ".tar.zst"];

#[derive(Default)]
pub struct Found {
    pub captures: Vec<Candidate>,
    pub passed_over: PassedOver,
}

pub struct Candidate {
    pub path: PathBuf,
    /// `None` for a trace of ours.
    form: Option<Form>,
    /// `convert` wrote it, or it is an export.
    is_derived: bool,
}

struct Entry {
    /// With no `.gz`.
    name: String,
    path: PathBuf,
    /// `None` for a link that leads nowhere.
    kind: Option<fs::FileType>,
}

impl Candidate {
    fn file(path: &Path, form: Option<Form>) -> Self {
        Self {
            path: path.into(),
            form,
            is_derived: has_written("convert", path),
        }
    }

    fn folder(path: &Path) -> Self {
        Self {
            path: path.into(),
            form: Some(Form::Folder),
            is_derived: files::is_export(path),
        }
    }

    fn name(&self) -> String {
        name_of(&self.path)
    }

    pub fn open(self) -> anyhow::Result<Input> {
        match self.form {
            Some(form @ Form::Folder) => Ok(Input::Foreign(Source {
                path: self.path,
                form,
            })),
            _ => identify(&self.path),
        }
    }

    /// Of a trace. It is read to its end for them.
    fn ranks(&self) -> Vec<Rank> {
        let Ok(Input::Trace(_, file)) = identify(&self.path) else {
            return Vec::new();
        };
        let items = Reader::new(BufReader::new(file)).flatten();
        items
            .filter_map(|item| {
                if let Item::Rank(_, rank) = item {
                    Some(rank)
                } else {
                    None
                }
            })
            .collect()
    }

    /// Whether it shows only these processes. A folder has its process or its rank in its name.
    fn is_of(&self, ranks: &[Rank]) -> bool {
        let name = self.name();
        let is_named = |it: &Rank| {
            [it.pid, it.inner_pid]
                .iter()
                .any(|pid| name.contains(&format!("_{pid}_")))
                || name.starts_with(&format!("PROF_{:06}_", it.rank)) && name.contains(&dashed(&it.host))
        };
        let is_among = |own: &Rank| {
            ranks
                .iter()
                .any(|it| (&it.host, it.pid, it.rank) == (&own.host, own.pid, own.rank))
        };
        match self.form {
            None => self.is_derived && self.ranks().iter().all(is_among),
            Some(Form::Folder) => ranks.iter().any(is_named),
            Some(_) => self.is_derived,
        }
    }
}

fn dashed(host: &str) -> String {
    host.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .trim_end_matches(".gz")
        .into()
}

/// In an order in which `rank2` comes before `rank10`.
fn list(directory: &Path) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory)? {
        let (path, kind) = entry.and_then(|it| Ok((it.path(), it.file_type()?)))?;
        let kind = if kind.is_symlink() {
            path.metadata().ok().map(|it| it.file_type())
        } else {
            Some(kind)
        };
        entries.push(Entry {
            name: name_of(&path),
            path,
            kind,
        });
    }
    entries.retain(|it| !it.name.starts_with('.') && !NEVER_SEARCHED.contains(&&*it.name));
    entries.sort_by_cached_key(|it| {
        let runs = it
            .name
            .as_bytes()
            .chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
        let runs: Vec<_> = runs.map(|run| (run.len(), run.to_vec())).collect();
        (runs, it.path.clone())
    });
    // A file that was unpacked beside its gzipped self.
    entries.dedup_by(|packed, plain| packed.name == plain.name);
    Ok(entries)
}

pub fn search(directory: &Path, depth: u32) -> io::Result<Found> {
    let entries = list(directory)?;
    let mut passed_over = PassedOver::default();
    let (traces, mut loose) = sort_out(&entries, depth, &mut passed_over);
    let (mut converted, mut traces): (Vec<_>, Vec<_>) = traces.into_iter().partition(|it| it.is_derived);
    let exported: Vec<_> = loose.extract_if(.., |it| it.is_derived).collect();

    let names: Vec<&str> = entries.iter().map(|it| &*it.name).collect();
    let is_profilers = files::is_capture_folder(directory, &names);
    let Found {
        captures: below,
        passed_over: passed_below,
    } = if is_profilers {
        Found::default()
    } else {
        search_below(&entries, depth)
    };
    let mut folder = Vec::new();
    if is_profilers || is_one_capture(&loose) {
        folder.push(Candidate::folder(directory));
        loose.retain(|it| !files::is_part(&it.name()));
    }
    // The same ranks may be there in several forms.
    let best = [Form::Json, Form::Database, Form::Table]
        .map(Some)
        .into_iter()
        .find(|it| loose.iter().any(|own| own.form == *it));
    let (loose, lesser): (Vec<_>, Vec<_>) = loose.into_iter().partition(|it| Some(it.form) == best);

    if !traces.is_empty() {
        let others: Vec<_> = [folder, below, loose, lesser, exported]
            .into_iter()
            .flatten()
            .collect();
        let is_alone = others.is_empty() && converted.is_empty();
        let ranks: Vec<Rank> = traces
            .iter()
            .filter(|_| !is_alone)
            .flat_map(Candidate::ranks)
            .collect();
        traces.extend(converted.extract_if(.., |it| !it.is_of(&ranks)));
        converted
            .into_iter()
            .for_each(|it| passed_over.add(Reason::Copy, it.path));
        for it in others {
            passed_over.add(
                if it.is_of(&ranks) {
                    Reason::Copy
                } else {
                    Reason::OtherCapture
                },
                it.path,
            );
        }
        return Ok(Found {
            captures: traces,
            passed_over,
        });
    }

    let is_below_first = below.iter().any(|it| !it.is_derived)
        || (loose.is_empty()
            && !below.is_empty()
            && converted.iter().flat_map(Candidate::ranks).count() <= below.len());
    if folder.is_empty() && (is_below_first || (loose.is_empty() && converted.is_empty())) {
        passed_over.absorb(passed_below);
    }
    let groups = match is_below_first {
        true => [folder, below, loose, converted, exported, lesser],
        false => [folder, loose, converted, below, exported, lesser],
    };
    let mut groups = groups.into_iter().filter(|group| !group.is_empty());
    let captures = groups.next().unwrap_or_default();
    for it in groups.flatten() {
        passed_over.add(
            if it.is_derived {
                Reason::Copy
            } else {
                Reason::OtherCapture
            },
            it.path,
        );
    }
    Ok(Found {
        captures,
        passed_over,
    })
}

fn search_below(entries: &[Entry], depth: u32) -> Found {
    let (mut all, mut seen) = (Found::default(), BTreeSet::new());
    let directories = entries
        .iter()
        .filter(|it| it.kind.is_some_and(|kind| kind.is_dir()));
    // A link such as `latest` leads to one of the others.
    for Entry { path, .. } in directories.filter(|it| seen.insert(it.path.canonicalize().ok())) {
        match (depth < MAX_DEPTH).then(|| search(path, depth + 1)) {
            Some(Ok(found)) => {
                all.captures.extend(found.captures);
                all.passed_over.absorb(found.passed_over);
            }
            Some(Err(_)) => all.passed_over.add(Reason::Unreadable, path.clone()),
            None => all.passed_over.add(Reason::TooDeep, path.clone()),
        }
    }
    all
}

/// Gives the traces, and the other files that hold a capture. Only in the named directory is every file looked into.
fn sort_out(entries: &[Entry], depth: u32, passed_over: &mut PassedOver) -> (Vec<Candidate>, Vec<Candidate>) {
    let (mut traces, mut loose, mut unfinished) = (Vec::new(), Vec::new(), Vec::new());
    for Entry { name, path, kind } in entries {
        let ends_in = |endings: &[&str]| endings.iter().any(|it| name.to_lowercase().ends_with(it));
        match kind {
            None => passed_over.add(Reason::Unreadable, path.clone()),
            Some(kind) if !kind.is_file() => {}
            _ if ends_in(&[".partial"]) => unfinished.extend(is_trace(path).then_some(path)),
            _ if ends_in(&ARCHIVES) => passed_over.add(Reason::Archive, path.clone()),
            _ if ends_in(&[".pftrace"]) || (depth == 0 && is_trace(path)) => {
                traces.push(Candidate::file(path, None))
            }
            _ if depth == 0 || ends_in(&[".json", ".db", ".csv"]) => {
                loose.extend(form_of(name, path).map(|form| Candidate::file(path, Some(form))))
            }
            _ => {}
        }
    }
    // What a killed capture has left is read, unless the same name has been written since.
    unfinished.sort_by_cached_key(|path| path.metadata().and_then(|it| it.modified()).ok());
    let mut taken: BTreeSet<String> = traces.iter().map(Candidate::name).collect();
    for path in unfinished.into_iter().rev() {
        let name = name_of(&path.with_extension(""));
        let numbered = name
            .rsplit_once('.')
            .filter(|(stem, nth)| stem.ends_with(".pftrace") && nth.parse::<u32>().is_ok());
        match taken.insert(numbered.map_or(&*name, |(stem, _)| stem).into()) {
            true => traces.push(Candidate::file(path, None)),
            false => passed_over.add(Reason::Older, path.clone()),
        }
    }
    (traces, loose)
}

/// A file with a capture's name counts whatever is in it, so that a damaged one is told of.
fn form_of(name: &str, path: &Path) -> Option<Form> {
    match () {
        () if files::is_timeline(name) || name.ends_with("trace.json") => Some(Form::Json),
        () if files::is_table(name) => Some(Form::Table),
        () if files::is_database(name) || (name.starts_with("msmonitor_") && name.ends_with(".db")) => {
            Some(Form::Database)
        }
        () => sniff(path),
    }
}

/// Whether they are the vendor's files of one rank, and not a file for each of several.
fn is_one_capture(loose: &[Candidate]) -> bool {
    let mut series = BTreeMap::new();
    let is_only_one = |it: &Candidate| {
        let own = FileName::parse(&it.name()).series;
        *series.entry(it.form).or_insert_with(|| own.clone()) == own
    };
    loose.iter().any(|it| files::is_part(&it.name())) && loose.iter().all(is_only_one)
}
