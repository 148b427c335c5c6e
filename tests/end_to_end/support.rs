//! Helpers that most tests share.

use harness::{Job, JobBuilder, Outcome, Slice, Trace, Tracer, Truth};

/// Short steps with few kernels, for tests in which the workload does not matter.
pub const LIGHT: &str = "--step-ms 50 --kernels 40";

/// A finished capture: what the tracer printed, its trace, and the job's truth log.
pub struct Capture {
    pub outcome: Outcome,
    pub trace: Trace,
    pub truth: Truth,
}

/// The native trainer with the [`LIGHT`] workload.
pub fn light_trainer(extra_arguments: &str) -> JobBuilder {
    Job::trainer(&format!("{LIGHT} {extra_arguments}"))
}

/// Starts a job, traces it, and asserts the tracer's exit status and that the job is unharmed.
#[track_caller]
pub fn capture(job: JobBuilder, arguments: &str, status: i32) -> Capture {
    let job = job.start();
    Capture::of(Tracer::attach(&job, arguments).run().expect_status(status), job)
}

/// Asserts that the trace has just these ranks, that each is true to the job, and that all show the same steps of
/// it under the same numbers. Returns those numbers.
#[track_caller]
pub fn assert_same_steps(trace: &Trace, truth: &Truth, ranks: &[u32]) -> Vec<i64> {
    assert_eq!(trace.ranks(), ranks);
    let has_device = !trace.in_category("kernel").is_empty();
    let steps_of = |rank: &u32| {
        let trace = trace.of_rank(*rank);
        let comparison = harness::Comparison::of_rank(&trace, truth, *rank);
        if has_device {
            comparison.assert_everything()
        } else {
            comparison.assert_host_side()
        }
        let true_steps = comparison.steps().iter().map(|step| step.truth.step).collect();
        RankSteps {
            numbers: trace.step_numbers(),
            true_steps,
        }
    };
    let mut steps: Vec<_> = ranks.iter().map(steps_of).collect();
    assert!(
        steps.iter().all(|rank_steps| *rank_steps == steps[0]),
        "the ranks' numbers and true steps differ: {steps:?}"
    );
    steps.remove(0).numbers
}

/// The whole steps of one rank in a trace.
#[derive(Debug, PartialEq)]
struct RankSteps {
    /// The numbers that the trace gives them.
    numbers: Vec<i64>,
    /// The job's own numbers for them.
    true_steps: Vec<u64>,
}

impl Capture {
    /// Asserts that the job is unharmed, ends it, and loads the trace.
    #[track_caller]
    pub fn of(outcome: Outcome, job: Job) -> Self {
        let truth = job.finish();
        Self {
            trace: outcome.trace(),
            outcome,
            truth,
        }
    }

    /// Compares the trace with the truth log of rank 0.
    pub fn compare(&self) -> harness::Comparison<'_> {
        harness::Comparison::new(&self.trace, &self.truth)
    }

    /// Asserts that the trace has a notice of this kind.
    #[track_caller]
    pub fn assert_notice(&self, kind: &str) {
        let kinds = self.trace.notice_kinds();
        assert!(
            kinds.contains(&kind),
            "the trace has no notice {kind}, but {kinds:?}"
        );
    }

    /// Asserts that the timeline itself says what is missing.
    #[track_caller]
    pub fn assert_health_slice(&self, text: &str) {
        let names: Vec<&str> = self
            .trace
            .in_category("health")
            .iter()
            .map(|slice| slice.name.as_str())
            .collect();
        assert!(
            names.iter().any(|name| name.contains(text)),
            "no health slice says {text:?}: {names:?}"
        );
    }

    /// For each whole step, how many slices of this name start in it.
    pub fn count_per_step(&self, name: &str) -> Vec<usize> {
        let slices = self.trace.named(name);
        let count = |step: &&Slice| {
            slices
                .iter()
                .filter(|slice| (step.start..step.end).contains(&slice.start))
                .count()
        };
        self.trace.whole_steps().iter().map(count).collect()
    }

    /// Asserts that each kernel was launched inside the operator that the truth names, and that an arrow leads
    /// to that operator from its enqueue.
    #[track_caller]
    pub fn assert_operators_lead_to_kernels(&self) {
        let calls = self.trace.in_category("api");
        for (slice, kernel) in self.compare().assert_kernels() {
            let launch = self.trace.cause_of(slice).unwrap();
            let is_its_operator = |call: &&&Slice| {
                Some(&call.name) == kernel.operator.as_ref()
                    && call.track == launch.track
                    && call.encloses(launch)
            };
            let operator = calls
                .iter()
                .find(is_its_operator)
                .unwrap_or_else(|| panic!("no operator for {kernel:?}"));
            let enqueue = self
                .trace
                .cause_of(operator)
                .unwrap_or_else(|| panic!("no arrow to {operator:?}"));
            assert_eq!(&*enqueue.category, "framework");
            assert_eq!(enqueue.name, operator.name);
            assert_ne!(enqueue.thread(), operator.thread());
            assert_eq!(
                operator.number("queue_delay_ns"),
                Some(operator.start - enqueue.start)
            );
        }
    }
}

/// What the real TensorBoard, SQLite or an HTTP client finds; see tests/readers/read.py.
#[track_caller]
pub fn read_with(reader: &str, path: &std::path::Path, extra: &[&str]) -> serde_json::Value {
    let mut python = std::process::Command::new(harness::settings::tool("tensorboard/bin/python"));
    python
        .arg(harness::settings::repository().join("tests/readers/read.py"))
        .arg(reader)
        .arg(path)
        .args(extra);
    serde_json::from_str(&harness::Process::output_of(&mut python)).unwrap()
}

/// Asserts that tensor_job.py gets rid of every hook, and that its losses so far are those of a run left alone.
#[track_caller]
pub fn assert_untouched(job: Job, arguments: &str) {
    let is_clean = || job.step_lines().pop().filter(|line| line.ends_with("hooks 0"));
    harness::wait_until("every hook is gone", is_clean);
    let losses = |job: &Job| {
        job.step_lines()
            .iter()
            .map(|line| line.split(" hooks").next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let traced = losses(&job);
    assert_eq!(job.process().text(harness::Stream::Stderr), "");
    job.stop();
    let untraced = Job::tensors(1, &format!("{arguments} --step-ms 0 --steps {}", traced.len())).spawn();
    assert!(untraced.process().wait().success());
    assert_eq!(losses(&untraced), traced);
}
