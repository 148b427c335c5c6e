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
    let job = Job::start(&mut Command::new(paths::stand_in().join("bin/trainer")))?;
    let sudo = if is_root() { "" } else { "sudo " };
    heading(&format!("{sudo}npu-trace attach --pid {} {WINDOW}", job.pid()));
    job.trace(as_root(paths::tracer(), ""), Path::new("target/demo.pftrace"))?;
    job.finish()?;
    heading("The job ran on, passed its own checks and ended with status 0");
    Ok(())
}

/// The stand-in's trainer, which is killed unless it is finished.
pub struct Job(Child);

impl Job {
    /// Returns once the job has made a step.
    pub fn start(trainer: &mut Command) -> Result<Self> {
        let mut job = Self(
            trainer
                .stdout(Stdio::piped())
                .spawn()
                .context("cannot start the trainer")?,
        );
        let mut output = BufReader::new(job.0.stdout.take().context("the trainer has no output")?);
        ensure!(
            output.read_line(&mut String::new())? > 0,
            "the trainer ended before its first step"
        );
        thread::spawn(move || io::copy(&mut output, &mut io::sink()));
        Ok(job)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// `tracer` is a command that runs npu-trace as root.
    pub fn trace(&self, mut tracer: Command, file: &Path) -> Result<()> {
        fs::create_dir_all(paths::target())?;
        tracer
            .args(format!("attach --pid {} {WINDOW} --output", self.pid()).split(' '))
            .arg(file)
            .run()
    }

    pub fn finish(mut self) -> Result<()> {
        command("sh", "-c")
            .arg(format!("kill -USR1 {}", self.pid()))
            .run()?;
        let status = self.0.wait()?;
        ensure!(status.success(), "the trainer ended with {status}");
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
