//! Makes the input of the merging benchmark: `many_ranks TRACE COUNT DIRECTORY` writes so many copies of a
//! one-rank trace, as ranks of hosts with eight each, whose clocks and step numbers all differ.

use std::env;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Result, bail};
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::perfetto::{Item, Reader};
use tracer_analysis::merge::TraceWriter;
use tracer_analysis::model::{CaptureOutcome, MILLISECOND, Provenance, Rank, Time};

fn main() -> Result<()> {
    Author {
        command: "many_ranks".into(),
        is_forced: false,
    }
    .declare();
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [trace, count, directory] = &arguments[..] else {
        bail!("usage: many_ranks TRACE COUNT DIRECTORY")
    };
    let items: Vec<Item> = Reader::new(BufReader::new(File::open(trace)?)).collect::<Result<_>>()?;
    for rank in 0..count.parse::<u32>()? {
        let (path, host) = (Path::new(directory).join(format!("{rank:05}.pftrace")), rank / 8);
        let mut desk = TraceWriter::create(&path, u64::MAX, &Provenance::default())?;
        for item in items.iter().cloned() {
            match item {
                Item::Rank(_, one) => {
                    _ = desk.add_rank(Rank {
                        rank,
                        pid: 100 + rank % 8,
                        host: format!("node{host}"),
                        ..one
                    })
                }
                Item::Unit(_, mut unit) => {
                    unit.step = unit.step.map(|step| step + u64::from(rank % 3));
                    unit.shift(Time::from(host) * 37 * MILLISECOND);
                    desk.write(0, &unit);
                }
                Item::Provenance(_) | Item::Ending(_) => {}
            }
        }
        desk.finish(CaptureOutcome::default())?;
    }
    Ok(())
}
