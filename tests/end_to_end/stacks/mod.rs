//! The real training stacks, with faults planted while they run. tests/stacks has the jobs.

mod diagnose;
mod matrix;
mod memory;
mod rl;
mod stages;
mod steps;
mod tensors;
mod verl;

use std::fs;

use harness::{Host, Job, Outcome, RunningTracer, Stream, Time, Trace, Tracer, require};
use serde_json::{Value, json};

/// A running job on a real training stack, on a host of its own.
pub struct Stack {
    pub job: Job,
    ranks: u32,
    command: String,
    // The host is dropped last, which ends all of the job's processes.
    _host: Host,
}

/// What the job printed at the end of a step.
struct StepLine {
    step: u64,
    rank: u32,
    text: String,
    end: Time,
}

impl StepLine {
    /// The number that follows the word `name`.
    fn number(&self, name: &str) -> Option<f64> {
        self.text
            .split(' ')
            .skip_while(|word| *word != name)
            .nth(1)?
            .parse()
            .ok()
    }
}

impl Stack {
    /// Starts the job, and waits for three steps of each rank. `command` is a script of tests/stacks with its
    /// arguments.
    pub fn start(ranks: u32, command: &str) -> Self {
        let stack = Self::spawn(ranks, "", command, &[]);
        stack.job.wait_until_steps(3 * ranks as usize);
        stack
    }

    /// Starts `ray_rl.py` with these arguments, and waits for one step of its two actors. The job's process is the driver.
    pub fn on_ray(arguments: &str) -> Self {
        let host = Host::boot("node");
        let command = format!("ray_rl.py {arguments}");
        let job = Job::ray_driver("ray", &command).inside(&host).spawn();
        job.wait_until_steps(2);
        Self {
            job,
            ranks: 2,
            command,
            _host: host,
        }
    }

    fn spawn(ranks: u32, launcher: &str, command: &str, variables: &[(&str, &str)]) -> Self {
        let host = Host::boot("node");
        let needs_launcher = ranks > 1 || !launcher.is_empty();
        let launcher = if needs_launcher {
            format!("--nproc-per-node {ranks} {launcher}")
        } else {
            String::new()
        };
        let job = variables
            .iter()
            .fold(Job::stack(launcher.trim(), command), |job, (name, value)| {
                job.env(name, value)
            });
        Self {
            job: job.inside(&host).spawn(),
            ranks,
            command: command.into(),
            _host: host,
        }
    }

    /// A command of npu-trace on this job, with `--json`.
    pub fn tracer(&self, command: &str, arguments: &str) -> Tracer {
        Tracer::on(
            self.job.process().child(),
            command,
            &format!("--json {arguments}"),
        )
    }

    fn lines(&self) -> Vec<StepLine> {
        let line = |line: &String| {
            let (text, end) = line.rsplit_once(" end ").unwrap();
            let words = line.split(' ').collect::<Vec<_>>();
            let step = words[1].parse().unwrap();
            let rank = words[3].parse().unwrap();
            StepLine {
                step,
                rank,
                text: text.into(),
                end: end.parse().unwrap(),
            }
        };
        self.job.step_lines().iter().map(line).collect()
    }

    fn wait_for_steps(&self, count: usize) {
        self.job.wait_for_steps(count * self.ranks as usize);
    }

    /// Plants a fault in the running job, and returns the step in which it began.
    fn plant(&self, fault: &str) -> u64 {
        let planted = |lines: &[String]| -> Vec<u64> {
            lines
                .iter()
                .filter_map(|line| line.strip_prefix("planted in ")?.parse().ok())
                .collect()
        };
        let known = self
            .job
            .process()
            .wait_for(Stream::Stdout, "any line", |lines| Some(planted(lines).len()));
        fs::write(self.job.directory().join("faults.new"), fault).unwrap();
        fs::rename(
            self.job.directory().join("faults.new"),
            self.job.directory().join("faults"),
        )
        .unwrap();
        self.job.process().wait_for(Stream::Stdout, "the fault", |lines| {
            planted(lines).get(known).copied()
        })
    }

    fn remove_fault(&self) {
        fs::remove_file(self.job.directory().join("faults")).unwrap();
        self.wait_for_steps(3);
    }

    /// Plants the fault while `tensors --until-alert` runs. Returns its step, and the outcome.
    fn first_alert(&self, arguments: &str, fault: &str) -> (u64, Outcome) {
        let running = self
            .tracer("tensors", &format!("--until-alert --fail-on-finding {arguments}"))
            .start();
        running.wait_for("sampled step");
        (self.plant(fault), running.wait().expect_status(4))
    }

    /// The job's numbers of the steps that a trace has of a rank. Each must end just before the job says so.
    #[track_caller]
    fn true_steps(&self, trace: &Trace, rank: u32) -> Vec<u64> {
        self.wait_for_steps(2);
        let lines: Vec<StepLine> = self
            .lines()
            .into_iter()
            .filter(|line| line.rank == rank)
            .collect();
        // That DeepSpeed has skipped a step is seen a moment after it has.
        let nearest = |end: Time| {
            lines.iter().min_by_key(|line| {
                if line.end < end {
                    2 * (end - line.end)
                } else {
                    line.end - end
                }
            })
        };
        let steps: Vec<u64> = trace
            .of_rank(rank)
            .whole_steps()
            .iter()
            .map(|step| nearest(step.end).unwrap().step)
            .collect();
        assert!(
            steps.windows(2).all(|pair| pair[1] == pair[0] + 1),
            "rank {rank} has the job's steps {steps:?}"
        );
        steps
    }

    /// Ends the job. Its lines so far must be those of a run that no tracer has touched.
    #[track_caller]
    pub fn assert_matches_untraced_run(self) {
        let lines = self.lines();
        let ranks = self.ranks;
        let command = self.command.clone();
        drop(self);
        assert_lines_match_untraced_run(ranks, &command, &lines);
    }
}

#[track_caller]
fn assert_lines_match_untraced_run(ranks: u32, command: &str, lines: &[StepLine]) {
    let steps = lines.iter().map(|line| line.step + 1).max().unwrap();
    let untraced = Stack::spawn(
        ranks,
        "",
        command,
        &[("STEPS", &steps.to_string()), ("STEP_SLEEP", "0")],
    );
    // Wait in stages, because one wait for all the steps could time out.
    for step_count in (1..=steps as usize).step_by(20).chain([steps as usize]) {
        untraced.job.wait_until_steps(step_count * ranks as usize);
    }
    let expected: Vec<String> = untraced.lines().into_iter().map(|line| line.text).collect();
    for line in lines {
        assert!(
            expected.contains(&line.text),
            "{command}: no untraced step is `{}`",
            line.text
        );
    }
}

/// Waits for the monitor's first event that `is_wanted` accepts.
#[track_caller]
fn await_event(monitor: &RunningTracer, is_wanted: impl Fn(&Value) -> bool) -> Value {
    monitor
        .process()
        .wait_for(Stream::Stdout, "the monitor's event", |lines| {
            lines
                .iter()
                .map(|line| serde_json::from_str(line).unwrap())
                .find(&is_wanted)
        })
}

/// Stops the monitor, and returns all its events.
fn stop(monitor: RunningTracer) -> Vec<Value> {
    monitor.signal(libc::SIGTERM);
    monitor
        .wait()
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The sum of a metric of rank 0 over all intervals.
fn total(events: &[Value], metric: &str) -> f64 {
    let ranks = events
        .iter()
        .filter(|event| event["event"] == "interval")
        .flat_map(|interval| interval["ranks"].as_array().unwrap());
    ranks
        .filter(|rank| rank["rank"] == 0)
        .map(|rank| rank[metric].as_f64().unwrap())
        .sum()
}

fn finding<'a>(result: &'a Value, kind: &str) -> Option<&'a Value> {
    result["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|finding| finding["kind"] == kind)
}
