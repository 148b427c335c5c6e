//! Makes the input of the merging benchmark.
//!
//! `many_ranks TRACE COUNT DIRECTORY` writes COUNT copies of a trace of one rank. They are the ranks of hosts with eight
//! each, whose clocks and step numbers all differ.

use std::env;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Result, bail};
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::perfetto::{TraceItem, TraceReader};
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{CaptureOutcome, MILLISECOND, Provenance, Rank, Time};

const RANKS_PER_HOST: u32 = 8;
const FIRST_PID: u32 = 100;
/// Each host's clock is this far ahead of the previous host's.
const CLOCK_SKEW: Time = 37 * MILLISECOND;
/// A rank's step numbers are raised by less than this.
const STEP_OFFSETS: u32 = 3;

fn main() -> Result<()> {
    let author = Author {
        command: "many_ranks".into(),
        is_forced: false,
    };
    author.declare();
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [trace, count, directory] = &arguments[..] else {
        bail!("usage: many_ranks TRACE COUNT DIRECTORY")
    };
    let reader = TraceReader::new(BufReader::new(File::open(trace)?));
    let items: Vec<TraceItem> = reader.collect::<Result<_>>()?;
    for rank in 0..count.parse()? {
        write_copy(
            &items,
            rank,
            &Path::new(directory).join(format!("{rank:05}.pftrace")),
        )?;
    }
    Ok(())
}

fn write_copy(items: &[TraceItem], rank: u32, path: &Path) -> Result<()> {
    let host = rank / RANKS_PER_HOST;
    let mut writer = TraceWriter::create(path, u64::MAX, &Provenance::default())?;
    for item in items.iter().cloned() {
        match item {
            TraceItem::Rank(_, original) => {
                writer.add_rank(Rank {
                    rank,
                    pid: FIRST_PID + rank % RANKS_PER_HOST,
                    host: format!("node{host}"),
                    ..original
                });
            }
            TraceItem::Step(_, mut step) => {
                step.step = step.step.map(|number| number + u64::from(rank % STEP_OFFSETS));
                step.shift(Time::from(host) * CLOCK_SKEW);
                writer.write(0, &step);
            }
            TraceItem::Provenance(_) | TraceItem::AmendedRank(..) | TraceItem::Outcome(_) => {}
        }
    }
    writer.finish(CaptureOutcome::default())?;
    Ok(())
}
