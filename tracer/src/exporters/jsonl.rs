//! msMonitor's JSONL, with each line's rank added, and a line of our own for each rank and interval.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracer_analysis::formats::ascend::names::data_type_word;
use tracer_analysis::formats::import::open_regular;
use tracer_analysis::model::metrics::{ActivityRecord, MonitorMessage, Place, RankLabel};
use tracer_analysis::model::{ActivityKind, Time};

use super::{Directory, Exporter};

const BUFFER_BYTES: usize = 256 << 10;
const RANK_KIND: &str = "rank_device_map";
const INTERVAL_KIND: &str = "Interval";

#[derive(Clone, Copy, Default)]
pub struct Rotation {
    pub lines: Option<u64>,
    /// With the one that is being written.
    pub files: Option<usize>,
}

pub struct Jsonl {
    directory: Directory,
    name: String,
    file: File,
    rotation: Rotation,
    /// In this file.
    lines: u64,
    /// Whole lines.
    buffer: Vec<u8>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    kind: ActivityKind,
    name: &'a str,
    start_ns: Time,
    end_ns: Time,
    rank: u32,
    #[serde(flatten)]
    place: Whereabouts,
    #[serde(flatten)]
    rest: Particulars<'a>,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Whereabouts {
    Host { process_id: u32, thread_id: u32 },
    Device { device_id: u32, stream_id: u32 },
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Particulars<'a> {
    Kernel {
        r#type: &'a str,
        correlation_id: Option<i64>,
    },
    Communication {
        data_type: String,
        count: i64,
        comm_name: &'a str,
        alg_type: &'a str,
        correlation_id: Option<i64>,
    },
    Api {
        correlation_id: Option<i64>,
    },
    Marker {
        domain: &'a str,
        id: Option<i64>,
        source_kind: &'a str,
    },
}

fn line<'a>(who: &RankLabel, it: &'a ActivityRecord) -> Line<'a> {
    let (place, source_kind) = match it.place {
        Place::Thread(thread_id) => (
            Whereabouts::Host {
                process_id: who.pid,
                thread_id,
            },
            "Host",
        ),
        Place::Stream { device, id } => (
            Whereabouts::Device {
                device_id: device,
                stream_id: id,
            },
            "Device",
        ),
    };
    let rest = match (&it.transfer, it.kind) {
        (Some(transfer), _) => Particulars::Communication {
            data_type: data_type_word(&transfer.data_type),
            count: transfer.count,
            comm_name: &it.class,
            alg_type: &transfer.algorithm,
            correlation_id: it.id,
        },
        (_, ActivityKind::Kernel) => Particulars::Kernel {
            r#type: &it.class,
            correlation_id: it.id,
        },
        (_, ActivityKind::Marker) => Particulars::Marker {
            domain: &it.class,
            id: it.id,
            source_kind,
        },
        _ => Particulars::Api {
            correlation_id: it.id,
        },
    };
    let (start_ns, end_ns) = (it.start, it.end);
    Line {
        kind: it.kind,
        name: &it.name,
        start_ns,
        end_ns,
        rank: who.rank,
        place,
        rest,
    }
}

/// By its first line, which may be unfinished.
fn is_own(file: &File) -> bool {
    let mut line = Vec::new();
    let _ = BufReader::new(file.take(BUFFER_BYTES as u64)).read_until(b'\n', &mut line);
    let is_kind =
        |kind: &Value| kind == RANK_KIND || kind == INTERVAL_KIND || ActivityKind::deserialize(kind).is_ok();
    match serde_json::from_slice::<Value>(&line) {
        Ok(line) => is_kind(&line["kind"]) && line["rank"].is_u64(),
        Err(error) => {
            let is_all = file.metadata().is_ok_and(|it| it.len() == line.len() as u64);
            error.is_eof()
                && is_all
                && [&b"{\"kind\":"[..], b"{\"device\":"]
                    .iter()
                    .any(|it| line.starts_with(it))
        }
    }
}

/// A kill or a full disk leaves one, at which readers would stop.
fn drop_unfinished_line(file: &File) -> io::Result<()> {
    let length = file.metadata()?.len();
    let (mut end, mut block) = (length, [0; 512]);
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(at) = memchr::memrchr(b'\n', block) {
            end = start + at as u64 + 1;
            break;
        }
        end = start;
    }
    if end < length { file.set_len(end) } else { Ok(()) }
}

impl Jsonl {
    /// Adds to the file of an earlier run.
    pub fn open(path: &Path, rotation: Rotation) -> Result<Self> {
        let (directory, name) = Directory::of_file(path)?;
        let file = directory.append_to_own(&name, "JSONL file", is_own)?;
        Ok(Self {
            directory,
            name,
            file,
            rotation,
            lines: 0,
            buffer: Vec::new(),
        })
    }

    fn add(&mut self, line: &impl Serialize) -> Result<()> {
        if self.rotation.lines.is_some_and(|most| self.lines >= most) {
            self.rotate()?;
        }
        serde_json::to_writer(&mut self.buffer, line)?;
        self.buffer.push(b'\n');
        self.lines += 1;
        if self.buffer.len() > BUFFER_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    /// `a.jsonl` becomes `a.1.jsonl`, and the next time `a.2.jsonl`.
    fn rotate(&mut self) -> Result<()> {
        self.flush()?;
        if !self.file.metadata()?.is_file() {
            self.rotation.lines = None;
            return Ok(());
        }
        let (stem, ending) = self
            .name
            .strip_suffix(".jsonl")
            .map_or((&*self.name, ""), |stem| (stem, ".jsonl"));
        let number = |name: &str| {
            name.strip_prefix(stem)?
                .strip_prefix('.')?
                .strip_suffix(ending)?
                .parse::<u32>()
                .ok()
        };
        let names = fs::read_dir(self.directory.pinned(""))?.flatten();
        let mut old: BTreeSet<u64> = names
            .filter_map(|it| number(it.file_name().to_str()?).map(u64::from))
            .collect();
        let path = |number: u64| self.directory.pinned(&format!("{stem}.{number}{ending}"));
        let next = old.last().map_or(1, |last| last + 1);
        fs::rename(self.directory.pinned(&self.name), path(next))?;
        old.insert(next);
        if let Some(most) = self.rotation.files.filter(|most| *most <= old.len()) {
            let own = old
                .into_iter()
                .rev()
                .map(path)
                .filter(|it| open_regular(it).is_ok_and(|it| is_own(&it)));
            own.skip(most - 1).try_for_each(fs::remove_file)?;
        }
        (self.file, self.lines) = (self.directory.append_to(&self.name)?, 0);
        Ok(())
    }
}

impl Exporter for Jsonl {
    fn take(&mut self, message: &MonitorMessage) -> Result<()> {
        self.directory.check_room()?;
        match message {
            MonitorMessage::Joined(who) => self
                .add(&json!({ "kind": RANK_KIND, "rank": who.rank, "device": Vec::from_iter(who.device) })),
            MonitorMessage::Records(who, records) => {
                records.iter().try_for_each(|it| self.add(&line(who, it)))
            }
            MonitorMessage::Interval(interval) => interval.ranks.iter().try_for_each(|figures| {
                let mut line = json!(figures);
                (line["kind"], line["startNs"], line["endNs"]) = (
                    json!(INTERVAL_KIND),
                    json!(interval.start_ns),
                    json!(interval.end_ns),
                );
                self.add(&line)
            }),
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        // Another monitor's line is not unfinished for being under way. Some file systems have no locks.
        let _ = self.file.lock();
        let outcome = drop_unfinished_line(&self.file).and_then(|()| self.file.write_all(&self.buffer));
        if outcome.is_err() {
            let _ = drop_unfinished_line(&self.file);
        }
        let _ = self.file.unlock();
        self.buffer.clear();
        Ok(outcome?)
    }

    fn wants_records(&self) -> bool {
        true
    }
}
