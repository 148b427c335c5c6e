//! Runs the manual's commands as a reader would, on a host of the test's own.

use std::fs;

use harness::{Host, Job, Process, Stream, settings};

use super::pages::Example;
use crate::postmortem::write_logs;

/// `--at-step` is set this many steps ahead, so that the step has not passed when the capture is ready.
const AT_STEP_LEAD: usize = 250;

/// A host with `npu-trace` on its `PATH`.
///
/// Each page runs in its own copy of the folder /run/files, which holds the files that the examples name.
pub struct Terminal {
    pub host: Host,
}

impl Terminal {
    pub fn open() -> Self {
        let host = Host::boot("node");
        let binary = settings::tracer();
        host.run(&format!(
            "mkdir /run/files; ln -s '{}' /run/home/npu-trace",
            binary.display()
        ));
        Self { host }
    }

    /// Makes `python` and `torchrun` start a short stand-in job, for the examples of `run`.
    pub fn install_launchers(&self, job: &Job) {
        let trainer = job.stand_in().trainer();
        let script = format!(
            "#!/bin/sh\nexec '{}' --steps 30 --step-ms 20 >/dev/null\n",
            trainer.display()
        );
        for name in ["python", "torchrun"] {
            self.host.write(format!("/run/home/{name}"), &script);
            self.host.run(&format!("chmod +x /run/home/{name}"));
        }
    }

    /// Runs a script in /run/files. The script must succeed.
    #[track_caller]
    pub fn prepare_files(&self, script: &str) {
        self.host
            .run(&format!("cd /run/files; PATH=/run/home:$PATH\n{script}"));
    }

    /// Writes the logs of a dead job on two hosts.
    pub fn prepare_logs(&self) {
        write_logs(&self.host, "/run/files/logs/node1", 0..2);
        write_logs(&self.host, "/run/files/logs/node2", 2..4);
    }

    /// Starts an example. Only pids, a step number and a function name are replaced, by those of `job`.
    pub fn start(&self, example: &Example, job: &Job) -> Process {
        let pid_option = format!("--pid {}", pid_inside_host(job));
        let future_step = job.step_lines().len() + AT_STEP_LEAD;
        let command = example
            .command
            .replace("--pid 1234", &pid_option)
            .replace("--pid 4102", &pid_option)
            .replace("--at-step 5000", &format!("--at-step {future_step}"))
            .replace("py:execute_model", "py:Job.train");
        let page = &example.page;
        self.host.spawn(&format!(
            "mkdir -p /run/{page}; cd /run/{page}; cp -ru /run/files/. .
             PATH=/run/home:$PATH; exec {command}"
        ))
    }
}

/// Waits until a command that does not end by itself has begun its work.
#[track_caller]
pub fn wait_until_working(process: &Process) {
    let signs = ["Attached", "Monitoring", "sampled step", "Serving until"];
    process.wait_for(Stream::Stderr, "that it has begun", |lines| {
        let has_sign = |line: &&String| signs.iter().any(|sign| line.contains(sign));
        lines.iter().find(has_sign).map(drop)
    });
}

fn pid_inside_host(job: &Job) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", job.process().child())).unwrap();
    let pids = status.lines().find(|line| line.starts_with("NSpid")).unwrap();
    pids.rsplit('\t').next().unwrap().into()
}
