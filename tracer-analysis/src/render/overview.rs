//! Single lines that describe a whole capture.

use std::collections::BTreeSet;

use crate::analysis::{Breakdown, RankSummary, has_only_totals, is_server};
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::{counted, printable};
use crate::model::{RangeSet, Time};

/// Device time that has no column is mentioned from this share of a step on.
const MIN_MENTIONED_SHARE: f64 = 0.01;
/// Instead of a longer list of steps, the headline has their number.
const MAX_STEP_LIST_WIDTH: usize = 30;

/// Says which ranks a capture has, and how many kernels and collectives.
pub(super) fn headline(ranks: &[RankSummary]) -> String {
    let title = match ranks {
        [only] => only.rank.title(),
        _ => title_of_many(ranks),
    };
    let title = printable(&title);
    let mut steps = ranks.iter().flat_map(|rank| &rank.summary.steps);
    if is_server(ranks) && steps.clone().next().is_none() {
        return title;
    }
    if has_only_totals(ranks) {
        return tr!(
            "{title}: totals from msprof-analyze's summary, with no kernels",
            title
        );
    }
    if !steps.any(|step| step.computing.is_some()) {
        return tr!("{title}: host side only", title);
    }
    let kernels: u64 = ranks.iter().map(|rank| rank.summary.kernels).sum();
    let collectives: u64 = ranks.iter().map(|rank| rank.summary.collectives).sum();
    tr!(
        "{title}: {kernels} kernels, {collectives} collectives",
        title,
        kernels,
        collectives
    )
}

/// Such as `16 ranks · 2 hosts · steps 3-4`.
fn title_of_many(ranks: &[RankSummary]) -> String {
    let mut parts = vec![counted(ranks.len(), "rank")];
    let hosts: BTreeSet<&String> = ranks
        .iter()
        .map(|rank| &rank.rank.host)
        .filter(|host| !host.is_empty())
        .collect();
    if hosts.len() > 1 {
        parts.push(tr!("{count} hosts", count = hosts.len()));
    } else {
        parts.extend(hosts.into_iter().cloned());
    }
    let steps = shared_step_numbers(ranks);
    if !steps.is_empty() {
        let list = steps.labelled("step");
        parts.push(if list.len() > MAX_STEP_LIST_WIDTH {
            counted(steps.count() as usize, "step")
        } else {
            list
        });
    }
    parts.join(" · ")
}

/// The numbers of the whole steps, of all ranks that share one numbering.
pub(super) fn shared_step_numbers(ranks: &[RankSummary]) -> RangeSet {
    ranks
        .iter()
        .filter(|rank| !rank.rank.has_own_steps)
        .flat_map(|rank| &rank.summary.steps)
        .filter(|step| !step.partial)
        .filter_map(|step| step.step)
        .collect()
}

/// Says how long the phases of a typical step take on the host, as a mean over the ranks.
pub(super) fn host_phases(ranks: &[RankSummary]) -> Option<String> {
    let steps: Vec<_> = ranks.iter().filter_map(|rank| rank.summary.typical()).collect();
    let describe = |name: &str, length_in: fn(&Breakdown) -> Option<Time>| {
        let mut sum = 0;
        for step in &steps {
            sum += length_in(step)?;
        }
        (sum > 0).then(|| format!("{name} {}", time(sum / steps.len() as Time)))
    };
    let phases = [
        describe(phrase("data loading"), |step| step.phases.data_loading),
        describe(phrase("backward"), |step| step.phases.backward),
        describe(phrase("optimizer"), |step| step.phases.optimizer),
    ];
    sentence(phrase("On the host"), phases)
}

/// Says how much device time goes to what the tables of steps have no column for, as a mean over the ranks.
pub(super) fn other_device_time(ranks: &[RankSummary]) -> Option<String> {
    let steps: Vec<Breakdown> = ranks.iter().filter_map(|rank| rank.summary.mean()).collect();
    let total = steps
        .iter()
        .map(Breakdown::period)
        .fold(0, Time::saturating_add)
        .max(1);
    let describe = |name: &str, length_in: fn(&Breakdown) -> Option<Time>| {
        let sum = steps.iter().filter_map(length_in).fold(0, Time::saturating_add);
        let share = sum as f64 / total as f64;
        (share >= MIN_MENTIONED_SHARE).then(|| {
            let mean = sum / steps.len() as Time;
            format!("{name} {} ({})", time(mean), percent(share))
        })
    };
    let parts = [
        describe(phrase("kernels that compute and communicate"), |step| step.fused),
        describe(phrase("copies"), |step| step.copying),
    ];
    sentence(phrase("Also on the device"), parts)
}

/// Lists the items that exist, or gives `None` if none does.
fn sentence(introduction: &str, items: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    let items: Vec<String> = items.into_iter().flatten().collect();
    (!items.is_empty()).then(|| tr!("{introduction}: {items}.", introduction, items = items.join(", ")))
}
