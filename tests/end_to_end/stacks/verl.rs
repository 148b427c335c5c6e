//! verl's own trainers on the CPU, with real vLLM as their rollout servers. Phases are compared with verl's own timers.

use harness::{MILLISECOND, settings, with_vllm_variables};

use super::rl::{nanoseconds, phase_time};
use super::*;

/// Each of verl's timers, with the phase that it measures.
const TIMERS: [(&str, &str); 5] = [
    ("update_weights", "weight_transfer"),
    ("gen", "generation"),
    ("old_log_prob", "log_probabilities"),
    ("ref", "reference"),
    ("update_actor", "update"),
];
/// verl and two servers take minutes to start, which is longer than one wait.
const START_WAITS: u32 = 15;

/// A running job of verl, on a host of its own.
struct Verl {
    job: Job,
    _host: Host,
}

impl Verl {
    /// Waits for the first step. `settings` are verl's own.
    fn start(verl_settings: &str) -> Self {
        let host = Host::boot("node");
        let driver = Job::ray_driver("verl", &format!("verl_ppo.py {verl_settings}"));
        let job = with_vllm_variables(driver)
            .env("VLLM_PROGRAM", settings::tool("vllm/bin/vllm"))
            .env("PYTHONUNBUFFERED", "1")
            .inside(&host)
            .spawn();
        let verl = Self { job, _host: host };
        let deadline = std::time::Instant::now() + START_WAITS * settings::wait_timeout();
        while verl.step_lines().is_empty() {
            assert_eq!(verl.job.process().status(), None, "verl has ended");
            assert!(std::time::Instant::now() < deadline, "verl did not start");
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        verl
    }

    fn step_lines(&self) -> Vec<String> {
        let log = self.job.process().text(Stream::Stdout);
        let lines = log.lines().filter(|line| line.contains("timing_s/step:"));
        lines.map(Into::into).collect()
    }

    fn wait_for_steps(&self, count: usize) {
        for _ in 0..count {
            let known = self.step_lines().len();
            harness::wait_until("verl logs a step", || {
                (self.step_lines().len() > known).then_some(())
            });
        }
    }

    fn tracer(&self, command: &str, arguments: &str) -> Tracer {
        Tracer::on(
            self.job.process().child(),
            command,
            &format!("--json {arguments}"),
        )
    }

    /// Every time that verl has logged for a timer.
    fn times_of(&self, timer: &str) -> Vec<Time> {
        let time_in = |line: &String| {
            let (_, rest) = line.split_once(&format!("timing_s/{timer}:"))?;
            Some((rest.split(' ').next()?.parse::<f64>().ok()? * 1e9) as Time)
        };
        self.step_lines().iter().filter_map(time_in).collect()
    }

    /// Captures a step with no options. Each phase must have a time that verl has measured too.
    fn assert_capture_matches_timers(&self) {
        // On the CPU there is no device data, so the capture is incomplete.
        let outcome = self.tracer("attach", "").run().expect_status(3);
        self.wait_for_steps(1);
        let result = outcome.json();

        assert_eq!(outcome.trace().ranks(), [0, 1, 2, 3]);
        for (timer, phase) in TIMERS {
            let time = phase_time(&result, phase);
            let logged = self.times_of(timer);
            let is_near = |logged: &Time| (logged - time).abs() < 200 * MILLISECOND + time / 10;
            assert!(
                logged.iter().any(is_near),
                "{phase} took {time}, and verl logged {logged:?}"
            );
        }
        let generators = result["rl"]["generation"]["ranks"].as_array().unwrap();
        assert_eq!(
            Vec::from_iter(generators.iter().map(|rank| &rank["rank"])),
            [2, 3]
        );
        let longest = generators
            .iter()
            .max_by_key(|rank| nanoseconds(&rank["generating_us"]));
        let most_idle = generators.iter().max_by_key(|rank| nanoseconds(&rank["idle_us"]));
        assert_ne!(longest, most_idle);
        assert!(result["rl"]["phases"].to_string().contains("reward"));
    }
}

#[test]
#[ignore = "slow tier"]
fn the_phases_of_verl_are_those_of_its_own_timers() {
    require!(Root, Verl, Vllm);
    for trainer in ["trainer.use_v1=True", "trainer.use_v1=False"] {
        Verl::start(trainer).assert_capture_matches_timers();
    }
}

#[test]
#[ignore = "slow tier"]
fn the_monitor_sees_verl_evaluate_and_finds_no_hang() {
    require!(Root, Verl, Vllm);
    let verl = Verl::start("trainer.test_freq=2");
    let monitor = verl
        .tracer("monitor", "--report-interval-s 1 --on-hang 10s --dump-dir dumps")
        .start();

    verl.wait_for_steps(5);

    let events = stop(monitor);
    assert!(total(&events, "evaluation_us") > 0.0);
    assert!((2.0..=6.0).contains(&total(&events, "steps")));
    assert_eq!(events.iter().find(|event| event["event"] == "dump"), None);
}
