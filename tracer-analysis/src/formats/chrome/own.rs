//! Our export as Chrome JSON, and reading it back.
//!
//! Viewers drop slices that overlap on one thread without nesting, so each lane of a track is a thread of its own.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Map;

use super::events::{Document, Raw};
use super::writer::{Events, Row, Times, json_args};
use crate::formats::import::draft::{Draft, Link, Step};
use crate::formats::output::Output;
use crate::formats::perfetto::lanes::Lanes;
use crate::formats::perfetto::layout::{self, annotation};
use crate::model::{CaptureOutcome, Category, Names, Notice, Rank, SECOND, StepData, Track};

pub const HEADER: &str = "npuTrace";
const ARROW: &str = "arrow";

#[derive(Deserialize, Serialize)]
struct Header {
    /// The process numbered 1 is the first.
    ranks: Vec<Rank>,
    notices: Vec<Notice>,
}

pub struct Export {
    output: Output,
    events: Events<BufWriter<File>>,
    ranks: Vec<Rank>,
    /// The threads that stand for each track's lanes.
    tracks: HashMap<(usize, Track), (Lanes, Vec<u64>)>,
    last_id: u64,
}

impl Export {
    pub fn create(path: &Path) -> Result<Self> {
        let (output, file) = Output::create(path)?;
        let mut file = BufWriter::new(file);
        let events = file
            .write_all(b"{\"traceEvents\":")
            .and_then(|()| Events::open(file, Times::Quoted))?;
        Ok(Self {
            output,
            events,
            ranks: Vec::new(),
            tracks: HashMap::default(),
            last_id: 0,
        })
    }

    pub fn add_rank(&mut self, rank: &Rank) -> io::Result<usize> {
        self.ranks.push(rank.clone());
        let row = (self.ranks.len() as u64, 0);
        self.events.label("process_name", row, "name", rank.title())?;
        self.events
            .label("process_sort_index", row, "sort_index", rank.rank)?;
        self.events
            .label("thread_name", row, "name", layout::UNIT_TRACK)
            .map(|()| self.ranks.len() - 1)
    }

    pub fn write(&mut self, rank: usize, unit: &StepData) -> io::Result<()> {
        if let Times::Quoted = self.events.times {
            // Early enough for every other rank.
            self.events.times = Times::From((unit.start / SECOND - 3600).max(0) * SECOND);
        }
        let (pid, mut args) = (rank as u64 + 1, Map::new());
        args.extend(unit.step.map(|step| (annotation::STEP.to_string(), step.into())));
        args.extend(
            unit.partial
                .then(|| (annotation::PARTIAL.to_string(), true.into())),
        );
        args.extend(
            unit.device
                .map(|device| (annotation::MISSING.to_string(), device.missing.into())),
        );
        args.extend(
            unit.is_inferred
                .then(|| (annotation::INFERRED.to_string(), "start, end".into())),
        );
        let name = unit.step.map_or("No step".into(), |step| format!("Step {step}"));
        self.events.slice(
            &name,
            layout::STEP_CATEGORY,
            (pid, 0),
            (unit.start, unit.end),
            args,
        )?;

        unit.counter_values
            .iter()
            .try_for_each(|reading| self.events.reading(pid, reading))?;

        let mut order: Vec<usize> = (0..unit.slices.len()).collect();
        order.sort_by_key(|it| (unit.slices[*it].start, Reverse(unit.slices[*it].end)));
        let mut rows: Vec<Row> = vec![(pid, 0); order.len()];
        for index in order {
            let slice = &unit.slices[index];
            let (lanes, threads) = self.tracks.entry((rank, slice.track.clone())).or_default();
            let (lane, _) = lanes.place(slice.start, slice.end);
            if lane == threads.len() {
                self.last_id += 1;
                threads.push(self.last_id);
                self.events.label(
                    "thread_name",
                    (pid, self.last_id),
                    "name",
                    layout::track_name(&slice.track),
                )?;
            }
            rows[index].1 = threads[lane];
            let mut args = json_args(&slice.args);
            args.extend(unit.step.map(|step| (annotation::STEP.to_string(), step.into())));
            args.extend(
                layout::inferred_text(slice.inferred).map(|it| (annotation::INFERRED.to_string(), it.into())),
            );
            self.events.slice(
                &slice.name,
                &slice.category.name(),
                rows[index],
                (slice.start, slice.end),
                args,
            )?;
        }
        for (to, from) in unit
            .slices
            .iter()
            .enumerate()
            .filter_map(|(to, it)| Some((to, it.cause? as usize)))
        {
            self.last_id += 1;
            self.events.arrow(
                ARROW,
                ARROW,
                self.last_id,
                [from, to].map(|it| (rows[it], unit.slices[it].start)),
            )?;
        }
        Ok(())
    }

    pub fn explain(&self, error: &io::Error) -> anyhow::Error {
        self.output.write_failure(error).into()
    }

    pub fn finish(self, ending: &CaptureOutcome) -> Result<PathBuf> {
        let Self {
            output,
            events,
            ranks,
            ..
        } = self;
        let base = if let Times::From(base) = events.times {
            base
        } else {
            0
        };
        let header = serde_json::to_string(&Header {
            ranks,
            notices: ending.notices.clone(),
        })?;
        let written = events.close().and_then(|mut out| {
            writeln!(
                out,
                ",\n\"displayTimeUnit\":\"ns\",\"baseTimeNanoseconds\":{base},\"{HEADER}\":{header}}}"
            )?;
            out.flush()
        });
        if let Err(error) = written {
            let error = output.write_failure(&error).into();
            output.discard();
            return Err(error);
        }
        output.finish()
    }

    pub fn discard(self) {
        self.output.discard();
    }
}

pub fn read(document: &Document) -> Result<Vec<Draft>> {
    let Header { ranks, notices } = document
        .field(HEADER)
        .and_then(Raw::parse)
        .context("its list of ranks is damaged")?;
    let draft = |rank: Rank| {
        let own = notices
            .iter()
            .filter(|it| it.ranks.is_empty() || it.ranks.contains(&rank.rank));
        Draft {
            notices: own.cloned().collect(),
            rank,
            ..Draft::default()
        }
    };
    let (mut drafts, mut names): (Vec<Draft>, _) = (ranks.into_iter().map(draft).collect(), Names::default());
    let tracks: HashMap<Raw, Track> = document
        .labels("thread_name", "name")
        .filter_map(|(event, name)| Some((event.tid, layout::parse_track(&name)?)))
        .collect();
    let (mut places, mut sources) = (HashMap::default(), HashMap::default());
    for event in &document.events {
        let Some(draft) = event
            .pid
            .number::<usize>()
            .and_then(|pid| drafts.get_mut(pid.checked_sub(1)?))
        else {
            continue;
        };
        let step = document.arg(event, &annotation::STEP).and_then(Raw::number);
        let category = Category::ALL
            .into_iter()
            .find(|it| *it.name() == *event.category.bare());
        match (event.phase, category.zip(tracks.get(&event.tid))) {
            (b'X', Some((category, track))) => {
                let mut slice = document.slice(event, category, track.clone(), &mut names)?;
                slice.args.clear();
                document.copy_args(event, &mut slice, &mut names);
                let inferred = document.arg(event, &annotation::INFERRED);
                slice.inferred = inferred
                    .map(|it| layout::parse_inferred(it.bare()))
                    .unwrap_or_default();
                places.insert((event.tid, slice.start), draft.pieces.len());
                draft.push(slice, None).step = step;
            }
            (b'X', None) if document.arg(event, &annotation::INFERRED).is_none() => {
                let slice = document.slice(event, Category::Framework, Track::Health, &mut names)?;
                let partial = document.arg(event, &annotation::PARTIAL).is_some();
                let missing = document
                    .arg(event, &annotation::MISSING)
                    .and_then(Raw::number)
                    .unwrap_or(0);
                draft.steps.push(Step {
                    number: step,
                    start: slice.start,
                    end: slice.end,
                    partial,
                    missing,
                });
            }
            (b's', _) => {
                _ = sources.insert(event.id, places.get(&(event.tid, document.time(event)?)).copied())
            }
            (b'f', _) => {
                let ends = sources
                    .remove(&event.id)
                    .flatten()
                    .zip(places.get(&(event.tid, document.time(event)?)));
                if let Some((from, to)) = ends.filter(|(from, to)| draft.pieces.len() > *from.max(to)) {
                    draft.pieces[from].link.get_or_insert(Link::Launch(from as i64));
                    draft.pieces[*to].link = Some(Link::Launched(from as i64));
                }
            }
            _ => {}
        }
    }
    drafts.retain(|draft| !draft.pieces.is_empty());
    Ok(drafts)
}
