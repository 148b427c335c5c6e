//! `npu-trace convert`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::warnings::Warnings;
use super::{Status, summary};
use crate::error::Usage;
use crate::recording::{Cut, Desk, Part, merge};
use crate::timeline::{Ending, Numbers};

const EXAMPLES: &str = "\
Examples:
  npu-trace convert node1.pftrace node2.pftrace -o all.pftrace
  npu-trace convert all.pftrace --ranks 0,17 --steps 11 -o part.pftrace

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Traces, or directories of them
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,

    /// The trace to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// Keep only these ranks, such as 0,4-7
    #[arg(long, value_name = "LIST")]
    ranks: Option<Numbers>,

    /// Keep only these steps, by their numbers in the merged trace
    #[arg(long, value_name = "LIST")]
    steps: Option<Numbers>,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    let mut parts = Vec::new();
    for named in &args.traces {
        for path in
            traces_at(named, &args.output).with_context(|| format!("cannot read {}", named.display()))?
        {
            if [&args.output, &args.output.with_added_extension("partial")]
                .iter()
                .any(|output| is_same_file(&path, output))
            {
                bail!(Usage(format!(
                    "{} would be overwritten\nChoose another name with -o.",
                    path.display()
                )));
            }
            let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let name = path.display().to_string();
            parts.push(Part { name, file, clock: None, is_agreed: false, ending: Ending::default() });
        }
    }

    let cut = Cut { ranks: args.ranks, steps: args.steps };
    let merger = merge(&parts, &cut)?;
    let mut desk = Desk::create(&args.output, u64::MAX, &merger.provenance())?;
    match merger.write(&mut desk) {
        Ok(ending) => Ok(summary::show(&desk.finish(ending)?, &mut Warnings::default(), args.json)),
        Err(error) => {
            desk.discard();
            Err(error)
        }
    }
}

fn traces_at(named: &Path, output: &Path) -> Result<Vec<PathBuf>> {
    let metadata = fs::metadata(named)?;
    if !metadata.is_dir() {
        ensure!(metadata.is_file(), "it is not a regular file\nA trace is read twice, so save it first.");
        return Ok(vec![named.into()]);
    }
    let mut paths: Vec<PathBuf> =
        fs::read_dir(named)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    paths.retain(|path| {
        path.extension().is_some_and(|it| it == "pftrace") && path.is_file() && !is_same_file(path, output)
    });
    ensure!(!paths.is_empty(), "it holds no file whose name ends in .pftrace");
    paths.sort();
    Ok(paths)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}
