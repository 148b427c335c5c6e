//! The cells of a server's tables. Their number does not grow with the number of steps.

use crate::analysis::{Serving, StepGroup};
use crate::model::RangeSet;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{percent, time};
use crate::model::text::shorten;
use crate::render::values::or_unknown;

/// Of more replicas or ranks than this, a table has those with the highest and the lowest load.
const MAX_LOAD_ROWS: usize = 16;
const MAX_RANK_LIST_WIDTH: usize = 18;
const CAUSE: &str = "because of";

/// One table, in no particular format.
pub(super) struct Grid {
    /// The heading on the page. In a terminal, the title of the first column serves as one.
    pub title: &'static str,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
    pub note: Option<String>,
}

impl Grid {
    fn new(title: &'static str, columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self {
            title,
            columns: columns.iter().map(|&column| column.into()).collect(),
            rows: rows.into_iter().collect(),
            note: None,
        }
    }

    /// Whether a column after the first holds words, and not numbers.
    pub fn is_text(&self, column: usize) -> bool {
        self.columns[column] == phrase(CAUSE)
    }
}

/// The tables that have rows.
pub(super) fn all(serving: &Serving, top: usize) -> impl Iterator<Item = Grid> {
    let grids = [
        Some(kinds(serving)),
        decode_sizes(serving),
        phases(serving),
        Some(slowest(serving, top)),
        replicas(serving),
        experts(serving),
    ];
    grids.into_iter().flatten().filter(|grid| !grid.rows.is_empty())
}

fn decimal(number: Option<f64>) -> String {
    or_unknown(number.map(|number| format!("{number:.1}")))
}

fn graph_share(group: &StepGroup) -> String {
    or_unknown(
        group
            .graph_steps
            .map(|count| percent(count as f64 / group.steps as f64)),
    )
}

fn kinds(serving: &Serving) -> Grid {
    let row = |group: &StepGroup| {
        vec![
            group.kind.to_string(),
            group.steps.to_string(),
            time(group.median),
            time(group.p99),
            decimal(group.mean_requests),
            decimal(group.mean_tokens),
            graph_share(group),
        ]
    };
    let columns = [
        phrase("steps by kind"),
        phrase("count"),
        phrase("median"),
        "p99",
        phrase("requests"),
        phrase("tokens"),
        phrase("in graph"),
    ];
    Grid::new(phrase("Steps by kind"), &columns, serving.kinds.iter().map(row))
}

fn decode_sizes(serving: &Serving) -> Option<Grid> {
    let row = |group: &StepGroup| {
        let requests = match group.min_requests.zip(group.max_requests) {
            Some((min, max)) if min < max => format!("{min}-{max}"),
            _ => or_unknown(group.max_requests.map(|requests| requests.to_string())),
        };
        vec![
            requests,
            group.steps.to_string(),
            time(group.median),
            time(group.p99),
            graph_share(group),
        ]
    };
    let columns = [
        phrase("decode by requests"),
        phrase("count"),
        phrase("median"),
        "p99",
        phrase("in graph"),
    ];
    let groups = &serving.decode_sizes;
    (groups.len() > 1).then(|| {
        Grid::new(
            phrase("Decode steps by their number of requests"),
            &columns,
            groups.iter().map(row),
        )
    })
}

fn phases(serving: &Serving) -> Option<Grid> {
    let rows = serving.phases.iter().map(|row| {
        vec![
            phrase(&row.phase.name()).into(),
            time(row.on_host),
            or_unknown(row.device_idle.map(time)),
        ]
    });
    let columns = [
        &tr!("mean {phases_of} step", phases_of = serving.phases_of?),
        phrase("on host"),
        phrase("device idle"),
    ];
    Some(Grid {
        note: Some(tr!(
            "Between steps, the server waited for work for {time}, which is {percent} of the capture.",
            time = time(serving.waiting),
            percent = percent(serving.waiting_share())
        )),
        ..Grid::new(phrase("Where a step goes"), &columns, rows)
    })
}

fn slowest(serving: &Serving, top: usize) -> Grid {
    let rows = serving.slow_decode_steps.iter().take(top).map(|step| {
        let label = match serving.replicas.len() {
            1 => format!("step {}", step.step),
            _ => tr!("step {step}, rank {rank}", step = step.step, rank = step.rank),
        };
        let requests = or_unknown(step.requests.map(|requests| requests.to_string()));
        vec![
            label,
            time(step.duration),
            time(step.usual),
            requests,
            step.describe_cause(),
        ]
    });
    Grid::new(
        phrase("The slowest decode steps"),
        &[
            phrase("slowest decode"),
            phrase("took"),
            phrase("usual"),
            phrase("requests"),
            phrase(CAUSE),
        ],
        rows,
    )
}

/// All items, or if they are too many, those with the highest and the lowest load. They keep their order.
fn extremes<T>(items: &[T], load_of: impl Fn(&T) -> f64) -> (Vec<&T>, Option<String>) {
    let mut indices: Vec<usize> = (0..items.len()).collect();
    let is_cut = items.len() > MAX_LOAD_ROWS;
    if is_cut {
        indices.sort_by(|a, b| load_of(&items[*a]).total_cmp(&load_of(&items[*b])));
        indices.drain(MAX_LOAD_ROWS / 2..items.len() - MAX_LOAD_ROWS / 2);
        indices.sort_unstable();
    }
    let note = is_cut.then(|| {
        tr!(
            "These have the highest and the lowest load of {count}. --json has all.",
            count = items.len()
        )
    });
    (indices.into_iter().map(|index| &items[index]).collect(), note)
}

fn replicas(serving: &Serving) -> Option<Grid> {
    let (shown, note) = extremes(&serving.replicas, |load| load.mean_requests.unwrap_or(0.0));
    let rows = shown.into_iter().map(|load| {
        let ranks = RangeSet::of_ranks(load.ranks.iter().copied());
        vec![
            shorten(&ranks.labelled("rank"), MAX_RANK_LIST_WIDTH),
            load.steps.to_string(),
            load.dummy_steps.to_string(),
            decimal(load.mean_requests),
            or_unknown(load.tokens.map(|tokens| tokens.to_string())),
            percent(load.waiting_share),
        ]
    });
    let columns = [
        phrase("replicas"),
        phrase("steps"),
        "dummy",
        phrase("requests"),
        phrase("tokens"),
        phrase("waiting"),
    ];
    (serving.replicas.len() > 1 && !serving.is_idle).then(|| Grid {
        note,
        ..Grid::new(phrase("The load of the data-parallel ranks"), &columns, rows)
    })
}

fn experts(serving: &Serving) -> Option<Grid> {
    let (shown, note) = extremes(&serving.experts.as_ref()?.ranks, |rank| rank.time as f64);
    let rows = shown
        .into_iter()
        .map(|rank| vec![format!("rank {}", rank.rank), time(rank.time)]);
    Some(Grid {
        note,
        ..Grid::new(
            phrase("The load of the experts"),
            &[phrase("experts"), phrase("time in a step")],
            rows,
        )
    })
}
