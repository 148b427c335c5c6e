//! The printed address, followed by Chromium into the real Perfetto UI.

use std::env;

use harness::{Slice, Trace, require};
use serde_json::json;

use super::*;

/// The port of the site that stands in for the public UI.
const SITE_PORT: &str = "8000";

/// Returns what tests/ui/link.mjs finds. `NPU_TRACE_TEST_PICTURE` names a file for a picture of it.
fn follow(served: &Served, options: &[&str]) -> Value {
    let mut node = Command::new("node");
    node.arg(settings::repository().join("tests/ui/link.mjs"));
    node.arg(settings::tool("")).arg(served.url()).args(options);
    if let Some(picture) = env::var_os("NPU_TRACE_TEST_PICTURE") {
        node.arg("--picture").arg(picture);
    }
    let page: Value = serde_json::from_str(&Process::output_of(&mut node)).unwrap();
    assert_eq!(page["dialogs"], json!([]));
    page
}

fn pinned_slices<'a>(page: &'a Value, title: &str) -> &'a [Value] {
    let rows = page["pinned"].as_array().unwrap();
    let row = rows.iter().find(|row| row["name"] == title);
    row.unwrap_or_else(|| panic!("{title} is not pinned"))["slices"]
        .as_array()
        .unwrap()
}

/// Asserts that the UI shows the step of the served finding and little else, with its rank and its peer pinned.
fn assert_shows_finding(page: &Value, served: &Served, trace: &Trace) {
    let number = served.result["finding"].as_u64().unwrap();
    let finding = &served.result["findings"][number as usize - 1];
    assert_eq!(
        pinned_slices(page, &format!("Finding {number}")),
        [finding["text"].clone()]
    );

    let of_rank = |key: &str| trace.of_rank(finding[key].as_u64().unwrap() as u32);
    for (key, role) in [("rank", ""), ("peer", " (peer)")] {
        let title = |row: &str| format!("rank {}{role}: {row}", finding[key]);
        let own = of_rank(key);
        assert!(!pinned_slices(page, &title("host")).is_empty());
        for (row, category) in [("kernels", "kernel"), ("collectives", "collective")] {
            assert_eq!(
                pinned_slices(page, &title(row)).len(),
                own.in_category(category).len()
            );
        }
    }
    let title = format!("rank {} ", finding["rank"]);
    let mut expanded = page["expanded"].as_array().unwrap().iter();
    assert!(expanded.any(|name| name.as_str().unwrap().starts_with(&title)));

    let culprit = of_rank("rank");
    let step: &Slice = culprit.named(&format!("Step {}", finding["step"]))[0];
    let [start, end] = [0, 1].map(|side| page["visible"][side].as_str().unwrap().parse::<i64>().unwrap());
    assert!(
        start <= step.start && step.end <= end,
        "{start}..{end} lacks {step:?}"
    );
    let work = culprit
        .slices
        .iter()
        .filter(|slice| slice.number("step") == step.number("step"));
    let length = work.map(|slice| slice.end).max().unwrap() - step.start;
    assert!(
        end - start < length * 6 / 5,
        "{start}..{end} is more than {step:?} and its work"
    );
}

#[test]
fn a_local_ui_opens_at_the_first_finding_and_asks_no_other_host() {
    require!(Root, Browser, Program("ip"));
    in_own_network(|| {
        let outcome = converted("");
        let served = Served::start(
            open("--ui")
                .arg(settings::tool("perfetto-ui"))
                .arg(outcome.file()),
        );
        let page = follow(&served, &[]);

        assert_eq!(served.result["findings"][0]["rank"], 2);
        assert_shows_finding(&page, &served, &outcome.trace());
        let ranks = page["groups"].as_array().unwrap().iter();
        let ranks = ranks.filter_map(|name| name.as_str()?.strip_prefix("rank ")?.split(' ').next());
        assert_eq!(ranks.collect::<Vec<_>>(), ["0", "1", "2", "3"]);
        assert!(pinned_slices(&page, "Other: Critical path").contains(&"rank 2: own work".into()));
        assert_eq!(page["otherHosts"], json!([]));
    });
}

#[test]
#[ignore = "slow tier"]
fn a_ui_on_another_origin_opens_a_trace_of_the_release_at_the_chosen_finding() {
    require!(Root, Browser, Program("ip"));
    in_own_network(|| {
        let arguments = format!("--finding 3 --ui http://127.0.0.1:{SITE_PORT}");
        let served = Served::start(open(&arguments).arg(released_trace()));
        let page = follow(&served, &["--site", SITE_PORT]);

        assert_eq!(served.result["finding"], 3);
        assert_shows_finding(&page, &served, &Trace::load(&released_trace()));
    });
}
