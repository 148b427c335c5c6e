//! Finds anomalies, and puts those of all ranks in the order in which they were computed.

use std::cmp::Reverse;
use std::fmt;

use foldhash::HashMap;
use serde::Serialize;

use super::Rule;
use crate::outlets::Row;
use crate::timeline::Name;

/// Of each rule.
const MOST_KEPT: usize = 64;

#[derive(Clone, Debug, Serialize)]
pub struct Anomaly {
    /// `NaN`, `infinity`, `limit` or `turbulence`.
    pub rule: &'static str,
    pub rank: u32,
    pub step: u64,
    pub micro_step: Option<u32>,
    pub pp_stage: u32,
    pub vpp_stage: u32,
    /// The row's kind and name.
    pub kind: Name,
    pub name: Name,
    /// `forward`, `backward` or `optimizer`.
    pub phase: &'static str,
    pub statistic: Name,
    /// As text, since JSON has no NaN.
    pub value: String,
    pub history: Option<f64>,
    /// Its place among its rank's rows of the step.
    pub call_id: usize,
    #[serde(skip)]
    order: Order,
}

/// Micro-batch, phase, stages, whether it only came in from elsewhere, and the place.
type Order = (u32, u8, [i64; 2], bool, usize);

/// Rank, kind, stage, name, micro-batch and statistic.
type Series = (u32, Name, u32, Name, Option<u32>, Name);

#[derive(Default)]
pub struct Alerts {
    histories: HashMap<Series, f64>,
    /// The earliest first.
    pub anomalies: Vec<Anomaly>,
    pub count: u64,
}

/// The module's name, and whether the tensor is one of its inputs.
fn split(name: &str) -> (&str, Option<bool>) {
    match name.rsplit_once('.') {
        Some((module, side)) if side.starts_with("input") => (module, Some(true)),
        Some((module, side)) if side.starts_with("output") => (module, Some(false)),
        _ => (name, None),
    }
}

/// 0 for forward, 1 for backward and 2 for the optimizer. A collective is in the phase of what came before it.
fn phase_of(row: &Row, before: u8) -> u8 {
    match &*row.kind {
        "actv" | "attention_hook" | "linear_hook" => 0,
        "actv_grad" | "grad_unreduced" => 1,
        "cc_pre" | "cc_post" => before,
        _ => 2,
    }
}

impl Alerts {
    /// The first rule that a row breaks is the one that counts. Returns whether any was broken.
    pub fn check(&mut self, rules: &[Rule], (rank, step, pp_stage): (u32, u64, u32), rows: &[Row]) -> bool {
        let (mut found, mut phase, mut batch) = (Vec::new(), 0, 0);
        for (call_id, row) in rows.iter().enumerate() {
            phase = phase_of(row, phase);
            batch = row.micro_step.filter(|_| !row.kind.starts_with("cc_")).unwrap_or(batch);
            let verdicts: Vec<_> =
                row.columns.iter().zip(&row.values).map(|it| self.judge(rules, rank, row, it)).collect();
            let Some((at, (rule, history))) =
                verdicts.into_iter().enumerate().find_map(|(at, it)| Some((at, it?)))
            else {
                continue;
            };
            let stages =
                [row.stage, pp_stage].map(|it| if phase == 0 { i64::from(it) } else { -i64::from(it) });
            let is_inherited = match &*row.kind {
                "actv" => split(&row.name).1 == Some(true),
                "actv_grad" => split(&row.name).1 == Some(false),
                kind => kind == "cc_post",
            };
            found.push(Anomaly {
                rule,
                rank,
                step,
                micro_step: row.micro_step,
                pp_stage,
                vpp_stage: row.stage,
                kind: row.kind.clone(),
                name: row.name.clone(),
                phase: ["forward", "backward", "optimizer"][usize::from(phase)],
                statistic: row.columns[at].clone(),
                value: row.values[at].to_string(),
                history,
                call_id,
                order: (if phase == 2 { u32::MAX } else { batch }, phase, stages, is_inherited, call_id),
            });
        }
        // Within a rank the order is known, so nothing goes before its first.
        let mut floor = Order::default();
        floor.2 = [i64::MIN; 2];
        for it in &mut found {
            floor = floor.max(it.order);
            it.order = (floor.0, floor.1, floor.2, floor.3, it.call_id);
        }
        let (count, mut kept) = (found.len(), HashMap::default());
        self.count += count as u64;
        self.anomalies.append(&mut found);
        self.anomalies.sort_by_key(|it| (it.step, it.order, Reverse(it.strength()), it.rank));
        self.anomalies
            .retain(|it| *kept.entry(it.rule).and_modify(|count| *count += 1).or_insert(1) <= MOST_KEPT);
        count > 0
    }

    fn judge(
        &mut self,
        rules: &[Rule],
        rank: u32,
        row: &Row,
        (column, value): (&Name, &f64),
    ) -> Option<(&'static str, Option<f64>)> {
        if !value.is_finite() {
            return Some((if value.is_nan() { "NaN" } else { "infinity" }, None));
        } else if column.starts_with("bin_") {
            return None;
        }
        // As in msprobe, but that a NaN does not spoil the history for good.
        let has_history =
            ["norm", "mean"].contains(&&**column) && rules.iter().any(|it| matches!(it, Rule::Turbulence(_)));
        let history = has_history.then(|| {
            let key = (rank, row.kind.clone(), row.stage, row.name.clone(), row.micro_step, column.clone());
            let history = self.histories.entry(key).or_insert(value.abs());
            std::mem::replace(history, 0.99 * *history + 0.01 * value.abs())
        });
        rules.iter().find_map(|rule| match *rule {
            Rule::Limit(limit) => (value.abs() > limit).then_some(("limit", None)),
            Rule::Turbulence(share) => {
                history.filter(|it| value.abs() > it * (1.0 + share)).map(|_| ("turbulence", history))
            }
        })
    }

    /// The earliest of each rule.
    pub fn firsts(&self) -> Vec<&Anomaly> {
        let mut seen = foldhash::HashSet::default();
        self.anomalies.iter().filter(|it| seen.insert(it.rule)).collect()
    }
}

impl Anomaly {
    fn strength(&self) -> u64 {
        self.history
            .zip(self.value.parse::<f64>().ok())
            .map_or(0, |(history, value)| (1e3 * value.abs() / history) as u64)
    }
}

impl fmt::Display for Anomaly {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (place, is_input) =
            if self.kind.starts_with("actv") { split(&self.name) } else { (&*self.name, None) };
        let what = match (&*self.kind, is_input) {
            ("actv", Some(true)) => "its input",
            ("actv", _) => "its output",
            ("actv_grad", Some(true)) => "its input's gradient",
            ("actv_grad", _) => "its output's gradient",
            ("grad_unreduced", _) => "gradient before reduction",
            ("grad_reduced", _) => "gradient after reduction",
            ("param_origin", _) => "weight before the update",
            ("param_updated", _) => "weight after the update",
            ("cc_pre", _) => "collective's input",
            ("cc_post", _) => "collective's output",
            (kind, _) => kind,
        };
        let short = |number: f64| {
            if (1e-3..1e6).contains(&number.abs()) { format!("{number:.3}") } else { format!("{number:.3e}") }
        };
        let batch =
            self.micro_step.filter(|it| *it > 0).map(|it| format!(", micro-batch {it}")).unwrap_or_default();
        let value = self
            .value
            .parse()
            .ok()
            .filter(|it: &f64| it.is_finite())
            .map(|it| format!(": {} {}", self.statistic, short(it)));
        let history = self.history.map(|it| format!(", usually {}", short(it))).unwrap_or_default();
        write!(
            formatter,
            "rank {}, step {}, {place}, {} ({what}{batch}{}{history})",
            self.rank,
            self.step,
            self.phase,
            value.unwrap_or_default()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Such as `actv:a.output=NaN`.
    fn rows(text: &str) -> Vec<Row> {
        let row = |word: &str| {
            let [kind, name, value] = word.split([':', '=']).collect::<Vec<_>>()[..] else {
                panic!("{word}")
            };
            let (columns, values) = (vec!["norm".into()], vec![value.parse().unwrap()]);
            Row { kind: kind.into(), name: name.into(), columns, values, ..Row::default() }
        };
        text.split(' ').map(row).collect()
    }

    #[test]
    fn the_rank_that_made_a_nan_goes_before_those_that_were_given_it() {
        let mut alerts = Alerts::default();
        alerts.check(&[], (0, 8, 0), &rows("actv:a.output=1 grad_reduced:a.weight=NaN"));
        alerts.check(&[], (1, 8, 0), &rows("actv:c.input=NaN actv:c.output=NaN"));
        alerts.check(
            &[],
            (2, 8, 0),
            &rows("actv:a.input=1 actv:a.output=1 actv:b.output=NaN actv:c.input=NaN"),
        );
        assert_eq!(alerts.firsts()[0].to_string(), "rank 2, step 8, b, forward (its output)");
        assert_eq!((alerts.count, alerts.anomalies[4].rank), (5, 0));
    }

    #[test]
    fn turbulence_is_upward_only_and_outlasts_a_nan() {
        let mut alerts = Alerts::default();
        let check = |(value, step)| {
            alerts.check(&[Rule::Turbulence(0.5)], (0, step, 0), &rows(&format!("grad_reduced:w={value}")))
        };
        let found: Vec<bool> = ["2", "0.1", "2.9", "NaN", "3.1"].into_iter().zip(0..).map(check).collect();
        assert_eq!(found, [false, false, false, true, true]);
    }
}
