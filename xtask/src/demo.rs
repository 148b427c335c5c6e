//! `cargo xtask demo`: the main command, on a job that runs on the stand-in.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, as_root, command, heading, is_root};
use crate::{build, paths};

const WINDOW: &str = "--start-step 10 --iterations 2";

pub fn run() -> Result<()> {
    build::run()?;
    heading("Starting a training job on the stand-in, with nothing set");
    let job = Job::start()?;
    let sudo = if is_root() { "" } else { "sudo " };
    heading(&format!("{sudo}npu-trace attach --pid {} {WINDOW}", job.pid()));
    job.trace(as_root(paths::tracer(), ""), Path::new("target/demo.pftrace"))?;
    job.finish()?;
    heading("The job ran on, passed its own checks and ended with status 0");
    Ok(())
}

/// The stand-in's trainer, which is killed when this is dropped.
pub struct Job {
    trainer: Child,
}

impl Job {
    /// Returns once the job has made a step.
    pub fn start() -> Result<Self> {
        let trainer = Command::new(paths::stand_in().join("bin/trainer"))
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the trainer")?;
        let mut job = Self { trainer };
        let mut output = BufReader::new(job.trainer.stdout.take().context("the trainer has no output")?);
        let first_line_bytes = output.read_line(&mut String::new())?;
        ensure!(first_line_bytes > 0, "the trainer ended before its first step");
        thread::spawn(move || io::copy(&mut output, &mut io::sink()));
        Ok(job)
    }

    pub fn pid(&self) -> u32 {
        self.trainer.id()
    }

    /// `tracer` is a command that runs npu-trace as root.
    pub fn trace(&self, mut tracer: Command, file: &Path) -> Result<()> {
        fs::create_dir_all(paths::target())?;
        tracer
            .args(format!("attach --pid {} {WINDOW} --output", self.pid()).split(' '))
            .arg(file)
            .run()
    }

    /// Asks the trainer to end, and fails unless its own checks held.
    pub fn finish(mut self) -> Result<()> {
        command("sh", "-c")
            .arg(format!("kill -USR1 {}", self.pid()))
            .run()?;
        let status = self.trainer.wait()?;
        ensure!(status.success(), "the trainer ended with {status}");
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.trainer.kill();
        let _ = self.trainer.wait();
    }
}
