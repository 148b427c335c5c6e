//! Checks the report on generated jobs with tensor, context, expert, data and pipeline parallelism.
//!
//! A seed gives a job and a fault. The job is simulated with the fault and without, so the true cost is known. The
//! simulation shares no code with the analysis, and must never be changed to suit it.
//!
//! `GENERATED_SEEDS=1000..1500` chooses other seeds. With one seed, all its findings are printed too.

mod capture;
mod case;
mod conditions;
mod draw;
mod fault;
mod job;
mod kernels;
mod launcher;
mod layer;
mod layout;
mod metadata;
mod planter;
mod program;
mod random;
mod run;
mod schedule;
mod score;
mod self_checks;
mod shape;
mod simulation;
mod trainer;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, iter, panic, thread};

use tracer_analysis::analysis::Report;

use self::case::{Case, SMALL_SEEDS};
use self::score::{Score, Tally, describe_finding, table};

const THREAD_COUNT: usize = 2;
const MIN_RIGHT_PERCENT: usize = 97;
const MIN_RIGHT_COST_PERCENT: usize = 90;

#[test]
fn small_jobs_get_the_right_verdict() {
    check(0..SMALL_SEEDS);
}

#[test]
#[ignore = "it takes minutes"]
fn five_hundred_jobs_get_the_right_verdict() {
    check(0..500);
}

#[test]
fn the_layout_is_never_wrong_and_is_mostly_known() {
    shape::check_layouts(chosen_seeds(0..SMALL_SEEDS / 2));
}

fn chosen_seeds(default_seeds: Range<u64>) -> Range<u64> {
    env::var("GENERATED_SEEDS").map_or(default_seeds, |text| {
        parse_seeds(&text).expect("GENERATED_SEEDS must be a number, or a range such as 1000..1500")
    })
}

fn check(default_seeds: Range<u64>) {
    let scores = score_all(chosen_seeds(default_seeds));
    println!("{}", table(&scores));

    let healthy = Tally::of(scores.iter().filter(|score| score.fault.is_none()));
    let faulty = Tally::of(scores.iter().filter(|score| score.fault.is_some()));
    assert_eq!(healthy.right, healthy.jobs, "a healthy job got a verdict");
    assert!(
        100 * faulty.right >= MIN_RIGHT_PERCENT * faulty.jobs,
        "the right ranks and cause come first for only {} of {} faults",
        faulty.right,
        faulty.jobs
    );
    assert!(
        100 * faulty.right_costs >= MIN_RIGHT_COST_PERCENT * faulty.jobs,
        "the cost is right for only {} of {} faults",
        faulty.right_costs,
        faulty.jobs
    );
}

fn parse_seeds(text: &str) -> Option<Range<u64>> {
    let seeds = match text.split_once("..") {
        Some((start, end)) => start.parse().ok()?..end.parse().ok()?,
        None => text.parse().ok()?..text.parse::<u64>().ok()?.checked_add(1)?,
    };
    (!seeds.is_empty()).then_some(seeds)
}

fn score_all(seeds: Range<u64>) -> Vec<Score> {
    let is_alone = seeds.end - seeds.start == 1;
    let next_seed = AtomicU64::new(seeds.start);
    let score_some = || -> Vec<Score> {
        iter::repeat_with(|| next_seed.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| seeds.contains(seed))
            .map(|seed| {
                panic::catch_unwind(|| score(seed, is_alone))
                    .unwrap_or_else(|_| panic!("seed {seed} panicked"))
            })
            .collect()
    };
    let mut scores: Vec<Score> = thread::scope(|scope| {
        let threads = [(); THREAD_COUNT].map(|()| scope.spawn(score_some));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    scores.sort_by_key(|score| score.seed);
    scores
}

fn score(seed: u64, prints_findings: bool) -> Score {
    let case = Case::of_seed(seed);
    let report = Report::of(&capture::summarize(&case));
    let score = Score::of(seed, &case, &report);
    if prints_findings {
        println!("{}\n{:?}\n{:?}\n", score.text, case.job.habits, case.job.machine);
        println!("{}\n", report.verdict.text);
        for finding in &report.findings {
            println!(
                "{}: {}\n    {}",
                describe_finding(finding),
                finding.text,
                finding.evidence
            );
        }
    }
    score
}
