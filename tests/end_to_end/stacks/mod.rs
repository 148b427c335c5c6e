//! The real training stacks, with faults planted while they run. tests/stacks has the jobs.

mod matrix;
mod steps;
mod tensors;

use std::fs;

use harness::{Host, Job, Outcome, RunningTracer, Stream, Time, Trace, Tracer, require};
use serde_json::{Value, json};

pub struct Stack {
    pub job: Job,
    ranks: u32,
    command: String,
    // It goes last, and takes the job's processes with it.
    _host: Host,
}

/// What the job printed at the end of a step.
struct Line {
    step: u64,
    rank: u32,
    text: String,
    end: Time,
}

impl Line {
    fn number(&self, name: &str) -> Option<f64> {
        self.text
            .split(' ')
            .skip_while(|it| *it != name)
            .nth(1)?
            .parse()
            .ok()
    }
}

impl Stack {
    pub fn start(ranks: u32, command: &str) -> Self {
        let stack = Self::spawn(ranks, "", command, &[]);
        stack.job.wait_until_steps(3 * ranks as usize);
        stack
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
            .fold(Job::stack(launcher.trim(), command), |job, it| {
                job.env(it.0, it.1)
            });
        Self {
            job: job.inside(&host).spawn(),
            ranks,
            command: command.into(),
            _host: host,
        }
    }

    pub fn tracer(&self, command: &str, arguments: &str) -> Tracer {
        Tracer::on(
            self.job.process().child(),
            command,
            &format!("--json {arguments}"),
        )
    }

    fn lines(&self) -> Vec<Line> {
        let line = |line: &String| {
            let ((text, end), words) = (
                line.rsplit_once(" end ").unwrap(),
                line.split(' ').collect::<Vec<_>>(),
            );
            let (step, rank) = (words[1].parse().unwrap(), words[3].parse().unwrap());
            Line {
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

    /// Returns the step in which it began.
    fn plant(&self, fault: &str) -> u64 {
        let planted = |lines: &[String]| -> Vec<u64> {
            lines
                .iter()
                .filter_map(|it| it.strip_prefix("planted in ")?.parse().ok())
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

    fn heal(&self) {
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
        let lines: Vec<Line> = self.lines().into_iter().filter(|it| it.rank == rank).collect();
        // That DeepSpeed has skipped a step is seen a moment after it has.
        let nearest = |end: Time| {
            lines.iter().min_by_key(|it| {
                if it.end < end {
                    2 * (end - it.end)
                } else {
                    it.end - end
                }
            })
        };
        let steps: Vec<u64> = trace
            .of_rank(rank)
            .whole_steps()
            .iter()
            .map(|it| nearest(it.end).unwrap().step)
            .collect();
        assert!(
            steps.windows(2).all(|it| it[1] == it[0] + 1),
            "rank {rank} has the job's steps {steps:?}"
        );
        steps
    }

    /// Ends the job. Its lines so far must be those of a run that no tracer has touched.
    #[track_caller]
    pub fn assert_computes_as_if_left_alone(self) {
        let lines = self.lines();
        let (ranks, command) = (self.ranks, self.command.clone());
        drop(self);
        assert_as_if_left_alone(ranks, &command, &lines);
    }
}

#[track_caller]
fn assert_as_if_left_alone(ranks: u32, command: &str, lines: &[Line]) {
    let steps = lines.iter().map(|it| it.step + 1).max().unwrap();
    let alone = Stack::spawn(
        ranks,
        "",
        command,
        &[("STEPS", &steps.to_string()), ("STEP_SLEEP", "0")],
    );
    // In stages, as patience is for seconds.
    (1..=steps as usize)
        .step_by(20)
        .chain([steps as usize])
        .for_each(|it| alone.job.wait_until_steps(it * ranks as usize));
    let expected: Vec<String> = alone.lines().into_iter().map(|it| it.text).collect();
    for line in lines {
        assert!(
            expected.contains(&line.text),
            "{command}: no untraced step is `{}`",
            line.text
        );
    }
}

/// Its next event of this kind.
#[track_caller]
fn await_event(monitor: &RunningTracer, is_wanted: impl Fn(&Value) -> bool) -> Value {
    monitor
        .process()
        .wait_for(Stream::Stdout, "the monitor's event", |lines| {
            lines
                .iter()
                .map(|it| serde_json::from_str(it).unwrap())
                .find(&is_wanted)
        })
}

fn stop(monitor: RunningTracer) -> Vec<Value> {
    monitor.signal(libc::SIGTERM);
    monitor
        .wait()
        .stdout
        .lines()
        .map(|it| serde_json::from_str(it).unwrap())
        .collect()
}

/// A figure of rank 0, over all intervals.
fn total(events: &[Value], figure: &str) -> f64 {
    let ranks = events
        .iter()
        .filter(|it| it["event"] == "interval")
        .flat_map(|it| it["ranks"].as_array().unwrap());
    ranks
        .filter(|it| it["rank"] == 0)
        .map(|it| it[figure].as_f64().unwrap())
        .sum()
}

fn finding<'a>(result: &'a Value, kind: &str) -> Option<&'a Value> {
    result["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["kind"] == kind)
}
