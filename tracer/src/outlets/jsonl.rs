//! msMonitor's JSONL, with each line's rank added, and a line of our own for each rank and interval.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::{Directory, Message, Outlet, Place, Record, Who};
use crate::analysis::Kind;
use crate::formats::ascend::names::data_type_word;
use crate::timeline::Time;

const BUFFER_BYTES: usize = 256 << 10;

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
    /// A kill or a failed write has left a line unfinished.
    is_torn: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    kind: Kind,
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

fn line<'a>(who: &Who, it: &'a Record) -> Line<'a> {
    let (place, source_kind) = match it.place {
        Place::Thread(thread_id) => (Whereabouts::Host { process_id: who.pid, thread_id }, "Host"),
        Place::Stream { device, id } => (Whereabouts::Device { device_id: device, stream_id: id }, "Device"),
    };
    let rest = match (&it.transfer, it.kind) {
        (Some(transfer), _) => Particulars::Communication {
            data_type: data_type_word(&transfer.data_type),
            count: transfer.count,
            comm_name: &it.class,
            alg_type: &transfer.algorithm,
            correlation_id: it.id,
        },
        (_, Kind::Kernel) => Particulars::Kernel { r#type: &it.class, correlation_id: it.id },
        (_, Kind::Marker) => Particulars::Marker { domain: &it.class, id: it.id, source_kind },
        _ => Particulars::Api { correlation_id: it.id },
    };
    let (start_ns, end_ns) = (it.start, it.end);
    Line { kind: it.kind, name: &it.name, start_ns, end_ns, rank: who.rank, place, rest }
}

impl Jsonl {
    /// Adds to the file if it is there.
    pub fn open(path: &Path, rotation: Rotation) -> Result<Self> {
        let (directory, name) = Directory::of_file(path)?;
        let (file, mut last) = (directory.append_to(&name)?, [b'\n']);
        if let Some(end) = file.metadata()?.len().checked_sub(1) {
            file.read_exact_at(&mut last, end)?;
        }
        Ok(Self { directory, name, file, rotation, lines: 0, buffer: Vec::new(), is_torn: last != [b'\n'] })
    }

    fn add(&mut self, line: &impl Serialize) -> Result<()> {
        if self.rotation.lines.is_some_and(|most| self.lines >= most) {
            self.rotate()?;
        }
        serde_json::to_writer(&mut self.buffer, line)?;
        self.buffer.push(b'\n');
        self.lines += 1;
        if self.buffer.len() > BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    /// `a.jsonl` becomes `a.1.jsonl`, and the next time `a.2.jsonl`.
    fn rotate(&mut self) -> Result<()> {
        self.flush()?;
        if !self.file.metadata()?.is_file() {
            self.rotation.lines = None;
            return Ok(());
        }
        let (stem, ending) =
            self.name.strip_suffix(".jsonl").map_or((&*self.name, ""), |stem| (stem, ".jsonl"));
        let number = |name: &str| {
            name.strip_prefix(stem)?.strip_prefix('.')?.strip_suffix(ending)?.parse::<u32>().ok()
        };
        let names = fs::read_dir(self.directory.pinned(""))?.flatten();
        let mut old: BTreeSet<u64> =
            names.filter_map(|it| number(it.file_name().to_str()?).map(u64::from)).collect();
        let path = |number: u64| self.directory.pinned(&format!("{stem}.{number}{ending}"));
        let next = old.last().map_or(1, |last| last + 1);
        fs::rename(self.directory.pinned(&self.name), path(next))?;
        old.insert(next);
        for number in old.into_iter().rev().skip(self.rotation.files.map_or(usize::MAX, |files| files - 1)) {
            fs::remove_file(path(number))?;
        }
        (self.file, self.lines) = (self.directory.append_to(&self.name)?, 0);
        Ok(())
    }
}

impl Outlet for Jsonl {
    fn take(&mut self, message: &Message) -> Result<()> {
        self.directory.check_room()?;
        match message {
            Message::Joined(who) => self.add(
                &json!({ "kind": "rank_device_map", "rank": who.rank, "device": Vec::from_iter(who.device) }),
            ),
            Message::Records(who, records) => records.iter().try_for_each(|it| self.add(&line(who, it))),
            Message::Interval(interval) => interval.ranks.iter().try_for_each(|figures| {
                let mut line = json!(figures);
                (line["kind"], line["startNs"], line["endNs"]) =
                    (json!("Interval"), json!(interval.start_ns), json!(interval.end_ns));
                self.add(&line)
            }),
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let mend: &[u8] = if self.is_torn { b"\n" } else { b"" };
        let outcome = self.file.write_all(mend).and_then(|()| self.file.write_all(&self.buffer));
        self.buffer.clear();
        self.is_torn = outcome.is_err();
        Ok(outcome?)
    }

    fn wants_records(&self) -> bool {
        true
    }
}
