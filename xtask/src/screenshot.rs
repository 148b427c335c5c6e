//! `cargo xtask screenshot`: the README's picture, which is the demo's trace in the real Perfetto UI.

use anyhow::Result;

use crate::demo::Job;
use crate::shell::{Run, as_root, command, heading};
use crate::{build, paths, setup};

const PICTURE: &str = "docs/trace.png";

pub fn run() -> Result<()> {
    setup::browser()?;
    build::run()?;
    let job = Job::start()?;
    let trace = paths::target().join("screenshot.pftrace");
    // The picture should not show this machine's name.
    let mut tracer = as_root("unshare", "--uts sh -c");
    tracer
        .args(["hostname node-1 && exec \"$@\"", "sh"])
        .arg(paths::tracer());
    job.trace(tracer, &trace)?;
    job.finish()?;

    heading(&format!("Drawing {PICTURE}"));
    command("node", "tests/ui/open.mjs")
        .arg(paths::tools())
        .arg(trace)
        .arg(PICTURE)
        .read()?;
    Ok(())
}
