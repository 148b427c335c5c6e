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

fn trace(options: &str) -> (Outcome, Truth) {
    let job = Job::trainer(&format!("--ranks 8 {options}")).start();
    job.wait_for_steps(8);
    (
        Tracer::attach(&job, "--iterations 3 --json")
            .run()
            .expect_status(0),
        job.finish(),
    )
}

fn shape(random: &mut Random, needs_grid: bool) -> String {
    let further = ["--grid 2", "--grid 4", "", "--all-collectives", "--accumulate 2"];
    let further = random.pick(&further[..if needs_grid { 2 } else { further.len() }]);
    format!(
        "--step-ms {} --kernels {} {further}",
        100 + random.below(80),
        40 + random.below(150)
    )
}

/// How many of so many jobs get the wrong first finding.
fn misses(jobs: u64, least_percent: u32) -> usize {
    let is_missed = |seed: &u64| {
        let (mut random, (planted, cause)) = (Random::new(*seed, 0), CAUSES[*seed as usize % CAUSES.len()]);
        let (rank, percent) = (random.below(8), least_percent + random.below(40));
        let shape = shape(&mut random, planted == "link");
        let options = format!("{shape} --slow-rank {rank} --slow-cause {planted} --slow-percent {percent}");
        let summary = trace(&options).0.json();
        let is_missed = culprit(&summary) != Some((rank.into(), cause));
        if is_missed {
            println!("{options}: {}", summary["findings"][0]);
        }
        is_missed
    };
    (0..jobs).filter(is_missed).count()
}

/// On a busy machine a rank can really be held up, which the job's own log then shows.
fn was_late(outcome: &Outcome, truth: &Truth, rank: u32) -> bool {
    let trace = outcome.trace();
    let seen = trace.in_category("collective");
    let window = seen.iter().map(|it| it.start).min().unwrap()..=seen.iter().map(|it| it.end).max().unwrap();
    let time_in_collectives = |rank: u32| -> Time {
        let own = truth
            .collectives
            .iter()
            .filter(|it| it.rank == rank && window.contains(&it.end));
        own.map(|it| it.end - it.start).sum()
    };
    let mut times: Vec<Time> = (0..8).map(time_in_collectives).collect();
    times.sort_unstable();
    times[4] - time_in_collectives(rank) > (window.end() - window.start()) / 25
}

fn assert_nobody_is_blamed(jobs: u64) {
    for seed in 0..jobs {
        let options = shape(&mut Random::new(seed, 1), false);
        let (outcome, truth) = trace(&options);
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
    assert!(misses(10, 50) <= 1);
    assert_nobody_is_blamed(2);
}

#[test]
#[ignore = "slow tier"]
fn of_200_planted_faults_95_percent_come_first_and_no_healthy_rank_is_blamed() {
    require!(Root);
    let misses = misses(200, 20);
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
    let said = outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        said.contains(report["findings"][0]["text"].as_str().unwrap()),
        "{said}"
    );
}
