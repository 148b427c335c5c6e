//! Collects the anomalies of all ranks, in the order in which they were computed.

use std::collections::BTreeMap;

use crate::model::metrics::TensorRow;
use foldhash::{HashMap, HashSet};

use super::anomaly::{Anomaly, AnomalyRule, StepPhase};
use super::detector::{AlertRule, AnomalyDetector, RowOrigin};
use super::row_kind;

const MAX_KEPT_PER_RULE: usize = 64;
/// If lowering the loss scale this often in a row has not ended the overflows, the scale is not their cause.
const MAX_OVERFLOWS_IN_A_ROW: u32 = 20;

/// The anomalies that have been found so far.
#[derive(Default)]
pub struct Alerts {
    /// The earliest anomalies of each rule, with the earliest first.
    pub anomalies: Vec<Anomaly>,
    /// How many were found, including those that are not kept.
    pub count: u64,
    /// The earliest value that was explained by an overflow of the loss scale, and so is no anomaly.
    pub first_overflow: Option<Anomaly>,
    detector: AnomalyDetector,
    first_by_rule: BTreeMap<AnomalyRule, Anomaly>,
    /// By rank, for the ranks whose last step was an overflow.
    overflow_streaks: HashMap<u32, OverflowStreak>,
}

/// The steps of one rank that overflowed one after another.
struct OverflowStreak {
    steps: u32,
    /// What the first of them showed. It is reported if the streak gets too long.
    first_anomalies: Vec<Anomaly>,
}

impl Alerts {
    /// Checks the rows of one step of one rank. Only the first rule that a row breaks counts.
    pub fn check(&mut self, rules: &[AlertRule], origin: &RowOrigin, rows: &[TensorRow]) {
        let mut found = self.detector.find(rules, origin, rows);
        if origin.is_overflow && only_gradients_overflow(&found) {
            found = self.on_overflow(origin.rank, found);
        } else {
            self.overflow_streaks.remove(&origin.rank);
        }
        self.update_firsts(&found);
        self.keep_earliest(found);
    }

    /// The earliest anomaly of each rule, with the earliest first.
    pub fn firsts(&self) -> Vec<&Anomaly> {
        let mut firsts: Vec<&Anomaly> = self.first_by_rule.values().collect();
        firsts.sort_by_key(|anomaly| anomaly.sort_key());
        firsts
    }

    /// Returns the anomalies to report, which are none until the rank has overflowed too often in a row.
    fn on_overflow(&mut self, rank: u32, mut found: Vec<Anomaly>) -> Vec<Anomaly> {
        let candidates = found.first().into_iter().chain(&self.first_overflow);
        self.first_overflow = candidates.min_by_key(|anomaly| anomaly.sort_key()).cloned();

        let streak = self
            .overflow_streaks
            .entry(rank)
            .or_insert_with(|| OverflowStreak {
                steps: 0,
                first_anomalies: std::mem::take(&mut found),
            });
        streak.steps += 1;
        if streak.steps < MAX_OVERFLOWS_IN_A_ROW {
            return Vec::new();
        }
        let mut reported = std::mem::take(&mut streak.first_anomalies);
        reported.append(&mut found);
        reported
    }

    /// `found` are of one rank, so only the first of each rule can be the first of the job.
    fn update_firsts(&mut self, found: &[Anomaly]) {
        let mut seen_rules = HashSet::default();
        for anomaly in found {
            if !seen_rules.insert(anomaly.rule) {
                continue;
            }
            let first = self
                .first_by_rule
                .entry(anomaly.rule)
                .or_insert_with(|| anomaly.clone());
            if anomaly.is_not_finite() && anomaly.is_in_same_tensor_as(first) {
                first.other_ranks.insert(anomaly.rank);
            } else if anomaly.sort_key() < first.sort_key() {
                *first = anomaly.clone();
            }
        }
    }

    fn keep_earliest(&mut self, found: Vec<Anomaly>) {
        self.count += found.len() as u64;
        self.anomalies.extend(found);
        self.anomalies.sort_by_key(Anomaly::sort_key);
        let mut counts: HashMap<AnomalyRule, usize> = HashMap::default();
        self.anomalies.retain(|anomaly| {
            let count = counts.entry(anomaly.rule).or_default();
            *count += 1;
            *count <= MAX_KEPT_PER_RULE
        });
    }
}

/// A loss scale cannot explain an activation or a weight that is not finite.
fn only_gradients_overflow(found: &[Anomaly]) -> bool {
    found
        .iter()
        .filter(|anomaly| anomaly.is_not_finite())
        .all(|anomaly| anomaly.phase != StepPhase::Forward && !row_kind::is_weight(&anomaly.kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses rows such as `actv:a.output=NaN`.
    fn rows(text: &str) -> Vec<TensorRow> {
        let parse_row = |row: &str| {
            let [kind, name, value] = row.split([':', '=']).collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            TensorRow {
                kind: kind.into(),
                name: name.into(),
                columns: vec!["norm".into()],
                values: vec![value.parse().unwrap()],
                ..TensorRow::default()
            }
        };
        text.split(' ').map(parse_row).collect()
    }

    fn origin(rank: u32, step: u64) -> RowOrigin<'static> {
        RowOrigin {
            rank,
            step,
            is_distributed: true,
            ..RowOrigin::default()
        }
    }

    #[test]
    fn no_rank_is_blamed_for_the_result_of_a_reduction_or_for_what_all_ranks_show() {
        let first_when_all_ranks_show = |text| {
            let mut alerts = Alerts::default();
            for rank in [1, 0, 2] {
                alerts.check(&[], &origin(rank, 8), &rows(text));
            }
            alerts.firsts()[0].to_string()
        };
        assert_eq!(
            first_when_all_ranks_show("grad_reduced:w=NaN"),
            "rank unknown, step 8, w, optimizer (gradient after reduction; seen on ranks 0-2)"
        );
        assert_eq!(
            first_when_all_ranks_show("actv:a.output=NaN"),
            "ranks 0-2, step 8, a, forward (its output)"
        );
    }

    #[test]
    fn an_overflow_is_an_anomaly_only_if_lowering_the_scale_does_not_end_it() {
        let mut alerts = Alerts::default();
        for step in 0..=30 {
            assert_eq!(alerts.count, 0);
            let is_overflow = step != 10;
            let value = if is_overflow { "inf" } else { "1" };
            let origin = RowOrigin {
                is_overflow,
                ..origin(0, step)
            };
            alerts.check(&[], &origin, &rows(&format!("grad_unreduced:w={value}")));
        }
        assert_eq!(alerts.firsts()[0].step, 11);
        assert_eq!(alerts.first_overflow.unwrap().step, 0);
    }

    #[test]
    fn the_rank_that_made_a_nan_goes_before_those_that_were_given_it() {
        let rows_by_rank = [
            "actv:a.output=1 grad_reduced:a.weight=NaN",
            "actv:c.input=NaN actv:c.output=NaN",
            "actv:a.input=1 actv:a.output=1 actv:b.output=NaN actv:c.input=NaN",
        ];
        let mut alerts = Alerts::default();
        for (rank, text) in (0..).zip(rows_by_rank) {
            alerts.check(&[], &origin(rank, 8), &rows(text));
        }
        assert_eq!(
            alerts.firsts()[0].to_string(),
            "rank 2, step 8, b, forward (its output)"
        );
        assert_eq!(alerts.count, 5);
        assert_eq!(alerts.anomalies[4].rank, 0);
    }

    #[test]
    fn turbulence_is_only_a_rise_and_is_still_found_after_a_nan() {
        let mut alerts = Alerts::default();
        for (step, value) in (0..).zip(["2", "0.1", "2.9", "NaN", "3.1"]) {
            let rows = rows(&format!("grad_reduced:w={value}"));
            alerts.check(&[AlertRule::Turbulence(0.5)], &origin(0, step), &rows);
        }
        let steps: Vec<u64> = alerts.anomalies.iter().map(|anomaly| anomaly.step).collect();
        assert_eq!(steps, [3, 4]);
    }

    #[test]
    fn json_has_the_rule_the_phase_and_the_value_as_text() {
        let mut alerts = Alerts::default();
        alerts.check(&[], &origin(0, 1), &rows("actv_grad:a.input=-inf"));

        let json = serde_json::json!(alerts.anomalies[0]);
        assert_eq!(json["rule"], "infinity");
        assert_eq!(json["phase"], "backward");
        assert_eq!(json["value"], "-inf");
    }
}
