//! `report --html`, in headless Chromium.

use harness::require;

use super::synthetic::{self, RankPlan, USUAL};
use super::*;

/// Writes the job's report as a page, opens it in Chromium, and returns what tests/ui/report.mjs finds there.
fn open(job: &TempDir) -> Value {
    let outcome = run("report --html page.html", &[job.path()]).expect_status(0);
    let mut node = Command::new("node");
    node.arg(settings::repository().join("tests/ui/report.mjs"))
        .arg(settings::tool(""));
    serde_json::from_str(&Process::output_of(
        node.arg(outcome.directory().join("page.html")),
    ))
    .unwrap()
}

#[test]
fn the_page_shows_the_slow_one_among_1024_ranks_and_fetches_nothing() {
    require!(Browser);
    let page = open(&synthetic::with_one(
        1024,
        777,
        RankPlan {
            kernel_time: 16.0,
            ..USUAL
        },
    ));

    assert_eq!(page["title"], "Rank 777 is slow.");
    assert_eq!(page["cells"], 3 * 1024);
    assert!(page["smallestCell"].as_f64().unwrap() >= 6.0, "{page}");
    assert!(
        page["hottest"].as_str().unwrap().starts_with("rank 777, step"),
        "{page}"
    );
    assert!(
        page["waiting"].as_str().unwrap().contains("for rank 777"),
        "{page}"
    );
    assert!(page["bars"].as_str().unwrap().contains("rank 777"), "{page}");
    assert_eq!(page["overflows"], false);
    assert_eq!(page["requests"], 1);
}

#[test]
fn a_name_stays_text_on_the_page() {
    require!(Browser);
    const NAME: &str = "</td><img src=x onerror=alert(1)>\"'&amp;";
    let page = open(&synthetic::job(
        &[RankPlan {
            kernel: NAME,
            core: "AI_CPU",
            ..USUAL
        }; 2],
    ));

    assert_eq!(
        page["text"].as_str().unwrap().matches(NAME).count(),
        2,
        "in the finding and the table: {page}"
    );
    assert_eq!(page["foreignElements"], 0);
}
