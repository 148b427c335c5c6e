//! What a monitor shows of a server's steps by kind.

use std::collections::BTreeMap;

use crate::model::metrics::{BatchMetrics, ServingMetrics};
use crate::model::quantity::time;
use crate::model::serving::BatchKind;
use crate::model::{MICROSECOND, Time};
use crate::render::table::{Column, Table};
use crate::render::values::or_unknown;

/// Each row is that of the rank which has most steps of its kind.
pub fn table<'a>(ranks: impl Iterator<Item = &'a ServingMetrics>) -> Table {
    let mut busiest: BTreeMap<BatchKind, BatchMetrics> = BTreeMap::new();
    for (kind, batches) in ranks.flat_map(|rank| &rank.batches) {
        let known = busiest.entry(*kind).or_insert(*batches);
        if batches.steps > known.steps {
            *known = *batches;
        }
    }
    let label = Column::left("busiest rank, by batch").width(22);
    let numbers =
        ["steps", "median", "p99", "requests", "tokens"].map(|title| Column::right(title).width(10));
    let mut table = Table::new([label].into_iter().chain(numbers));
    for (kind, batches) in busiest {
        table.push([
            kind.to_string(),
            batches.steps.to_string(),
            time_text(batches.median_us),
            time_text(batches.p99_us),
            or_unknown(mean_text(batches.requests, &batches)),
            or_unknown(mean_text(batches.tokens, &batches)),
        ]);
    }
    table
}

/// The parts of a rank's line in a log, one for each kind of step.
pub fn log_parts(serving: &ServingMetrics) -> impl Iterator<Item = String> {
    serving.batches.iter().map(|(kind, batches)| {
        let median = time_text(batches.median_us);
        let mut text = format!(
            "{kind} {}, median {median}, p99 {}",
            batches.steps,
            time_text(batches.p99_us)
        );
        if let Some(requests) = mean_text(batches.requests, batches).filter(|_| *kind != BatchKind::Dummy) {
            text += &format!(", {requests} requests");
        }
        if let Some(in_graph) = batches
            .graph_steps
            .filter(|count| (1..batches.steps).contains(count))
        {
            text += &format!(", {} without a graph", batches.steps - in_graph);
        }
        text
    })
}

fn time_text(microseconds: f64) -> String {
    time((microseconds * MICROSECOND as f64) as Time)
}

/// The mean of a size over the steps.
fn mean_text(sum: Option<u64>, batches: &BatchMetrics) -> Option<String> {
    Some(format!("{:.1}", sum? as f64 / batches.steps as f64))
}
