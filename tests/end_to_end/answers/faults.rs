//! Faults that are planted in live jobs of 8 ranks.

use harness::{Job, Random, Time, Truth, require};

use super::*;

/// The stand-in's word for each cause, and the report's.
const CAUSES: [(&str, &str); 5] = [
    ("host", "host"),
    ("loader", "data_loading"),
    ("device", "device"),
    ("work", "uneven_work"),
    ("link", "link"),
];

/// The tracer's outcome on a job, and the job's truth log.
struct TracedJob {
    outcome: Outcome,
    truth: Truth,
}

fn trace(options: &str) -> TracedJob {
    let job = Job::trainer(&format!("--ranks 8 {options}")).start();
    job.wait_for_steps(8);
    let outcome = Tracer::attach(&job, "--iterations 3 --json")
        .run()
        .expect_status(0);
    let truth = job.finish();
    TracedJob { outcome, truth }
}

fn random_job_options(random: &mut Random, needs_grid: bool) -> String {
    let extra = ["--grid 2", "--grid 4", "", "--all-collectives", "--accumulate 2"];
    let extra = random.pick(&extra[..if needs_grid { 2 } else { extra.len() }]);
    format!(
        "--step-ms {} --kernels {} {extra}",
        100 + random.below(80),
        40 + random.below(150)
    )
}

/// Plants a fault in each of `jobs` jobs, and counts those whose first finding is wrong.
fn count_misses(jobs: u64, min_percent: u32) -> usize {
    let is_missed = |seed: &u64| {
        let mut random = Random::new(*seed, 0);
        let (planted, cause) = CAUSES[*seed as usize % CAUSES.len()];
        let rank = random.below(8);
        let percent = min_percent + random.below(40);
        let job_options = random_job_options(&mut random, planted == "link");
        let options =
            format!("{job_options} --slow-rank {rank} --slow-cause {planted} --slow-percent {percent}");
        let summary = trace(&options).outcome.json();
        let is_missed = culprit(&summary) != Some((rank.into(), cause));
        if is_missed {
            println!("{options}: {}", summary["findings"][0]);
        }
        is_missed
    };
    (0..jobs).filter(is_missed).count()
}

/// Whether the truth log shows that the rank was really held up, as it can be on a busy machine.
fn was_late(outcome: &Outcome, truth: &Truth, rank: u32) -> bool {
    let trace = outcome.trace();
    let seen = trace.in_category("collective");
    let first_start = seen.iter().map(|slice| slice.start).min().unwrap();
    let last_end = seen.iter().map(|slice| slice.end).max().unwrap();
    let window = first_start..=last_end;
    let time_in_collectives = |rank: u32| -> Time {
        let own = truth
            .collectives
            .iter()
            .filter(|collective| collective.rank == rank && window.contains(&collective.end));
        own.map(|collective| collective.end - collective.start).sum()
    };
    let mut times: Vec<Time> = (0..8).map(time_in_collectives).collect();
    times.sort_unstable();
    times[4] - time_in_collectives(rank) > (window.end() - window.start()) / 25
}

fn assert_nobody_is_blamed(jobs: u64) {
    for seed in 0..jobs {
        let options = random_job_options(&mut Random::new(seed, 1), false);
        let TracedJob { outcome, truth } = trace(&options);
        let summary = outcome.json();
        if let Some((rank, _)) = culprit(&summary) {
            println!("{options}: {}", summary["findings"][0]);
            assert!(
                was_late(&outcome, &truth, rank as u32),
                "rank {rank} was not late"
            );
        }
    }
}

#[test]
fn planted_faults_are_found_with_their_causes() {
    require!(Root);
    assert!(count_misses(10, 50) <= 1);
    assert_nobody_is_blamed(2);
}

#[test]
#[ignore = "slow tier"]
fn of_200_planted_faults_95_percent_come_first_and_no_healthy_rank_is_blamed() {
    require!(Root);
    let misses = count_misses(200, 20);
    println!("{misses} of 200 were missed");
    assert!(misses <= 10);
    assert_nobody_is_blamed(40);
}

#[test]
fn attach_ends_with_the_findings_that_report_gives_for_its_trace() {
    require!(Root);
    let job = Job::trainer("--ranks 4 --pipeline --slow-rank 3 --slow-cause loader").start();
    let outcome = Tracer::attach(&job, "--iterations 3").run().expect_status(0);
    job.finish();

    let report = report(&outcome.file());
    assert_eq!(
        culprit(&report),
        Some((3, "data_loading")),
        "{}",
        report["verdict"]
    );
    let printed = outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        printed.contains(report["findings"][0]["text"].as_str().unwrap()),
        "{printed}"
    );
}

#[test]
fn a_stage_with_more_kernels_is_named_and_the_replay_agrees_with_the_capture() {
    require!(Root);
    let job = Job::trainer("--ranks 2 --pipeline --slow-rank 1 --slow-cause work --slow-percent 80").start();
    let outcome = Tracer::attach(&job, "--iterations 4").run().expect_status(0);
    job.finish();

    let report = report(&outcome.file());
    assert_eq!(report["verdict"]["kind"], "imbalance", "{}", report["findings"]);
    assert_eq!(culprit(&report), Some((1, "uneven_work")));
    assert_eq!(report["replay"]["trusted"], true, "{}", report["replay"]);
    assert_eq!(report["pipeline"]["stage_count"], 2);
}
