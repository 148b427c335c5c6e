//! Reinforcement learning on real Ray: the phases that a trace shows are compared with the job's own log.

use std::time::Duration;

use harness::MILLISECOND;

use super::*;

/// Each method of the job's actors, with the name of its phase in a trace.
const PHASES: [(&str, &str); 4] = [
    ("update_weights", "weight transfer"),
    ("generate_sequences", "generation"),
    ("compute_log_prob", "log-probabilities"),
    ("update_actor", "update"),
];
/// How far a sampled edge may be from the true one on a loaded machine.
const TOLERANCE: Time = 150 * MILLISECOND;
/// The tiny model is so host-bound that a loaded machine would drop the probes on its task queue.
const EVERY_PROBE: &str = "--overhead-budget 100%";

/// One call of an actor's method, as the job has logged it.
struct Call {
    method: String,
    rank: u32,
    start: Time,
    end: Time,
}

impl Stack {
    /// The calls whose middle lies in a slice of the trace.
    fn calls_in(&self, step: &harness::Slice) -> Vec<Call> {
        let call = |line: &str| {
            let words: Vec<&str> = line.strip_prefix("phase ")?.split(' ').collect();
            Some(Call {
                method: words[0].into(),
                rank: words[2].parse().unwrap(),
                start: words[6].parse().unwrap(),
                end: words[8].parse().unwrap(),
            })
        };
        let log = self.job.process().text(Stream::Stdout);
        log.lines()
            .filter_map(call)
            .filter(|call| (step.start..step.end).contains(&call.start.midpoint(call.end)))
            .collect()
    }
}

/// The time of a phase in a report's mean step, in nanoseconds.
#[track_caller]
pub fn phase_time(result: &Value, name: &str) -> Time {
    let mut phases = result["rl"]["phases"].as_array().unwrap().iter();
    let phase = phases.find(|phase| phase["phase"] == name);
    nanoseconds(&phase.unwrap_or_else(|| panic!("no {name} in {}", result["rl"]))["time_us"])
}

pub fn nanoseconds(microseconds: &Value) -> Time {
    (microseconds.as_f64().unwrap() * 1e3) as Time
}

fn dump_reasons(events: &[Value]) -> Vec<&Value> {
    let dumps = events.iter().filter(|event| event["event"] == "dump");
    dumps.map(|dump| &dump["reason"]).collect()
}

#[test]
fn the_driver_gives_one_trace_of_a_whole_rl_step_with_its_true_phases() {
    require!(Root, Ray);
    let stack = Stack::on_ray("--npu --tail 0.8 --reward 0.3");

    let outcome = stack.tracer("attach", EVERY_PROBE).run().expect_status(0);

    stack.wait_for_steps(1);
    let trace = outcome.trace();
    let result = outcome.json();
    assert_eq!(trace.ranks(), [0, 1]);
    let mut generation_times = Vec::new();
    for rank in [0, 1] {
        let of_rank = trace.of_rank(rank);
        let [step] = of_rank.whole_steps()[..] else {
            panic!("rank {rank} has the steps {:?}", of_rank.step_numbers())
        };
        assert_eq!(of_rank.named("Optimizer.step#AdamW.step").len(), 4);
        assert!(!of_rank.in_category("kernel").is_empty());
        let calls = stack.calls_in(step);
        for (method, phase) in PHASES {
            let call = calls
                .iter()
                .find(|call| call.rank == rank && call.method == method);
            let call = call.unwrap_or_else(|| panic!("the step of rank {rank} has no {method}"));
            let slice = of_rank
                .named(phase)
                .into_iter()
                .max_by_key(|slice| slice.duration());
            let slice = slice.unwrap_or_else(|| panic!("rank {rank} shows no {phase}"));
            let errors = [slice.start - call.start, slice.end - call.end];
            assert!(
                errors.iter().all(|error| error.abs() < TOLERANCE),
                "{phase}: {errors:?}"
            );
            if phase == "generation" {
                generation_times.push(call.end - call.start);
            }
        }
    }
    assert!(trace.named("reward")[0].track.contains("driver"));
    assert!((phase_time(&result, "reward") - 300 * MILLISECOND).abs() < TOLERANCE);
    let true_idle = (generation_times[0] - generation_times[1]).abs() / 2;
    assert!((nanoseconds(&result["rl"]["generation"]["idle_us"]) - true_idle).abs() < TOLERANCE);
    assert!(finding(&result, "generation_tail").is_some());

    let stored = Tracer::new("report --json")
        .arg(outcome.file())
        .run()
        .expect_status(0)
        .json();
    assert_eq!(stored["rl"], result["rl"]);
    assert_eq!(stored["findings"], result["findings"]);

    let marked = stack
        .tracer("attach", &format!("--step-marker py:update_actor {EVERY_PROBE}"))
        .run();
    let marked = marked.expect_status(0);
    assert!(phase_time(&marked.json(), "generation") > phase_time(&marked.json(), "weight_transfer"));
    let marked = marked.trace().of_rank(0);
    assert_eq!(marked.whole_steps().len(), 1);
    assert_eq!(marked.named("Optimizer.step#AdamW.step").len(), 4);
}

#[test]
#[ignore = "slow tier"]
fn a_long_generation_is_put_down_to_no_rank_but_a_slow_update_is() {
    require!(Root, Ray);
    let stack = Stack::on_ray("--npu --tail 1");
    let capture = || {
        stack
            .tracer("attach", &format!("--iterations 4 --level 1 {EVERY_PROBE}"))
            .run()
            .expect_status(0)
            .json()
    };

    let healthy = capture();
    fs::write(stack.job.directory().join("faults"), "slow 1 0.5").unwrap();
    stack.wait_for_steps(1);
    let slowed = capture();

    assert_eq!(finding(&healthy, "generation_tail").unwrap()["rank"], Value::Null);
    let steps = healthy["rl"]["steps"].as_array().unwrap();
    assert_ne!(
        steps[0]["longest_generation_ranks"],
        steps[1]["longest_generation_ranks"]
    );
    assert_eq!(finding(&slowed, "slow_rank").unwrap()["ranks"], json!([1]));
}

#[test]
#[ignore = "slow tier"]
fn the_monitor_takes_neither_a_rollout_nor_a_long_reward_for_a_fault() {
    require!(Root, Ray);
    let stack = Stack::on_ray("--tail 1");
    let monitor = |arguments: &str| {
        let arguments = format!("--report-interval-s 0.5 --dump-dir dumps {arguments}");
        let monitor = stack.tracer("monitor", &arguments).start();
        await_event(&monitor, |event| event["ranks"][0]["step"].as_u64() > Some(6));
        monitor
    };

    let watching_steps = monitor("--on-slow-step 3x");
    let events = stop(watching_steps);
    assert_eq!(dump_reasons(&events), [""; 0]);
    let steps = total(&events, "steps");
    let logged = stack.lines().len() as f64 / 2.0;
    assert!(steps <= logged, "{steps} steps of {logged}");

    let watching_hangs = monitor("--on-hang 3s");
    let reward = stack.job.directory().join("reward");
    fs::write(&reward, "").unwrap();
    std::thread::sleep(Duration::from_secs(7));
    fs::remove_file(reward).unwrap();
    stack.wait_for_steps(2);
    assert!(!watching_hangs.process().text(Stream::Stdout).contains("\"dump\""));
    fs::write(stack.job.directory().join("faults"), "stuck 1").unwrap();
    await_event(&watching_hangs, |event| event["event"] == "dump");
    assert_eq!(dump_reasons(&stop(watching_hangs)), ["hang"]);
}

#[test]
#[ignore = "slow tier"]
fn captures_leave_the_losses_of_an_rl_job_unchanged() {
    require!(Root, Ray);
    let stack = Stack::on_ray("");
    for arguments in [
        "",
        "--duration 1s",
        "--step-marker py:update_actor --iterations 2",
    ] {
        stack.tracer("attach", arguments).run().expect_status(3);
    }
    let killed = stack
        .tracer("attach", "--step-marker py:update_actor --iterations 999")
        .start();
    killed.wait_for("recording step");
    killed.signal(libc::SIGKILL);
    stack.wait_for_steps(3);
    let texts = |stack: &Stack| Vec::from_iter(stack.lines().into_iter().map(|line| line.text));
    let traced = texts(&stack);
    drop(stack);

    let untraced = Stack::on_ray("");
    for count in 1..=traced.len() {
        untraced.job.wait_until_steps(count);
    }
    assert_eq!(texts(&untraced)[..traced.len()], traced);
}

#[test]
#[ignore = "slow tier"]
fn roles_in_actors_of_their_own_get_one_window_with_names_from_a_file() {
    require!(Root, Ray);
    let host = Host::boot("node");
    let job = Job::ray_driver("ray", "ray_roles.py").inside(&host).start();
    let names = "[[engine.mine.phase]]\nname = 'update'\nfunction = '^train_policy$'\n\
        [[engine.mine.phase]]\nname = 'generation'\nfunction = '^sample_answers$'\n";

    let result = Tracer::attach_to(job.process().child(), "--json --engines mine.toml --iterations 2")
        .with_file("mine.toml", names)
        .run()
        .expect_status(3)
        .json();

    assert_eq!(result["ranks"].as_array().unwrap().len(), 3);
    assert_eq!(result["rl"]["steps"].as_array().unwrap().len(), 2);
    let times = [
        (phase_time(&result, "generation"), 800),
        (phase_time(&result, "controller"), 400),
        (phase_time(&result, "update"), 300),
        (nanoseconds(&result["rl"]["generation"]["idle_us"]), 300),
    ];
    for (time, expected) in times {
        assert!((time - expected * MILLISECOND).abs() < TOLERANCE, "{times:?}");
    }
    let notices = result["notices"].as_array().unwrap();
    assert!(
        notices.iter().all(|notice| notice["kind"] == "no_device_data"),
        "{notices:?}"
    );
}
