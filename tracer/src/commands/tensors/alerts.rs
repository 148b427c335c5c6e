//! Finds anomalies, and puts those of all ranks in the order in which they were computed.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tracer_analysis::model::Name;
use tracer_analysis::model::metrics::TensorRow;

use super::Rule;
use super::anomaly::{Anomaly, Order, split};

/// Of each rule.
const MAX_KEPT: usize = 64;

/// A loss scale that has been lowered so often in a row is not what is wrong.
const MAX_OVERFLOWS: u32 = 20;

/// Whose rows they are.
#[derive(Default)]
pub struct Source<'a> {
    pub rank: u32,
    pub step: u64,
    pub pipeline_stage: Option<u32>,
    pub is_distributed: bool,
    /// The loss scaler has skipped this step, as it is meant to now and then.
    pub is_overflow: bool,
    /// The model's place among the rank's, a layer's name there, and its name in the whole model.
    pub layers: &'a [(u32, Name, Name)],
}

/// Rank, kind, stage, name, micro-batch and statistic.
type Series = (u32, Name, u32, Name, Option<u32>, Name);

#[derive(Default)]
pub struct Alerts {
    histories: HashMap<Series, f64>,
    /// The earliest first.
    pub anomalies: Vec<Anomaly>,
    /// By rule.
    firsts: BTreeMap<&'static str, Anomaly>,
    pub count: u64,
    /// For each rank whose last steps were overflows: how many, and what the first of them showed.
    overflows: HashMap<u32, (u32, Vec<Anomaly>)>,
    /// The earliest value that was put down to the loss scale.
    pub first_overflow: Option<Anomaly>,
}

impl Source<'_> {
    fn name_in_model(&self, row: &TensorRow) -> Name {
        let renamed = self
            .layers
            .iter()
            .filter(|it| it.0 == row.stage)
            .find_map(|(_, own, whole)| {
                let rest = row
                    .name
                    .strip_prefix(&**own)
                    .filter(|it| it.is_empty() || it.starts_with('.'))?;
                Some(format!("{whole}{rest}").into())
            });
        renamed.unwrap_or_else(|| row.name.clone())
    }

    /// Whether the row may hold what another rank has made.
    fn is_shared(&self, row: &TensorRow, phase: u8) -> bool {
        let is_downstream = &*row.kind == "loss" && self.pipeline_stage.is_some();
        self.is_distributed && (phase == 2 || &*row.kind == "cc_post" || is_downstream)
    }
}

/// 0 for forward, 1 for backward and 2 for the optimizer. A collective is in the phase of what came before it.
fn phase_of(row: &TensorRow, before: u8) -> u8 {
    match &*row.kind {
        "actv" | "attention_hook" | "linear_hook" | "loss" => 0,
        "actv_grad" | "backward" | "grad_unreduced" => 1,
        "cc_pre" | "cc_post" => before,
        _ => 2,
    }
}

impl Alerts {
    /// The first rule that a row breaks is the one that counts. Returns whether any was broken.
    pub fn check(&mut self, rules: &[Rule], source: &Source, rows: &[TensorRow]) -> bool {
        let mut found = self.find(rules, source, rows);
        let is_gradients = |it: &Anomaly| it.phase != "forward" && !it.kind.starts_with("param_");
        if source.is_overflow && found.iter().filter(|it| it.is_not_finite()).all(is_gradients) {
            let earliest = found
                .first()
                .into_iter()
                .chain(&self.first_overflow)
                .min_by_key(|it| it.precedence());
            self.first_overflow = earliest.cloned();
            let (count, first) = self
                .overflows
                .entry(source.rank)
                .or_insert((0, std::mem::take(&mut found)));
            *count += 1;
            if *count < MAX_OVERFLOWS {
                return false;
            }
            found.splice(..0, std::mem::take(first));
        } else {
            self.overflows.remove(&source.rank);
        }
        let is_any = !found.is_empty();
        self.keep(found);
        is_any
    }

    fn keep(&mut self, mut found: Vec<Anomaly>) {
        let (mut rules, mut kept) = (foldhash::HashSet::default(), HashMap::default());
        for own in found.iter().filter(|it| rules.insert(it.rule)) {
            let first = self.firsts.entry(own.rule).or_insert_with(|| own.clone());
            if own.is_not_finite() && own.is_at_the_place_of(first) {
                first.ranks.insert(own.rank);
            } else if own.precedence() < first.precedence() {
                *first = own.clone();
            }
        }
        self.count += found.len() as u64;
        self.anomalies.append(&mut found);
        self.anomalies.sort_by_key(Anomaly::precedence);
        self.anomalies
            .retain(|it| *kept.entry(it.rule).and_modify(|count| *count += 1).or_insert(1) <= MAX_KEPT);
    }

    fn find(&mut self, rules: &[Rule], source: &Source, rows: &[TensorRow]) -> Vec<Anomaly> {
        let (rank, step, pp_stage) = (source.rank, source.step, source.pipeline_stage.unwrap_or(0));
        let (mut found, mut phase, mut batch) = (Vec::new(), 0, 0);
        for (call_id, row) in rows.iter().enumerate() {
            phase = phase_of(row, phase);
            batch = row
                .micro_step
                .filter(|_| !row.kind.starts_with("cc_"))
                .unwrap_or(batch);
            let verdicts: Vec<_> = row
                .columns
                .iter()
                .zip(&row.values)
                .map(|it| self.judge(rules, rank, row, it))
                .collect();
            let Some((at, (rule, history))) = verdicts
                .into_iter()
                .enumerate()
                .find_map(|(at, it)| Some((at, it?)))
            else {
                continue;
            };
            let stages =
                [row.stage, pp_stage].map(|it| if phase == 0 { i64::from(it) } else { -i64::from(it) });
            let is_inherited = match &*row.kind {
                "actv" => split(&row.name).1 == Some(true),
                "actv_grad" => split(&row.name).1 == Some(false),
                kind => ["cc_post", "loss"].contains(&kind),
            };
            found.push(Anomaly {
                rule,
                rank,
                from_any_rank: source.is_shared(row, phase),
                step,
                micro_step: row.micro_step,
                pp_stage,
                vpp_stage: row.stage,
                kind: row.kind.clone(),
                name: row.name.clone(),
                name_in_model: source.name_in_model(row),
                phase: ["forward", "backward", "optimizer"][usize::from(phase)],
                statistic: row.columns[at].clone(),
                value: row.values[at].to_string(),
                history,
                call_id,
                is_in_pipeline: source.pipeline_stage.is_some(),
                ranks: Default::default(),
                order: (
                    if phase == 2 { u32::MAX } else { batch },
                    phase,
                    stages,
                    is_inherited,
                    call_id,
                ),
            });
        }
        // Within a rank the order is known, so nothing goes before its first.
        let mut floor = Order::default();
        floor.2 = [i64::MIN; 2];
        for it in &mut found {
            floor = floor.max(it.order);
            it.order = (floor.0, floor.1, floor.2, floor.3, it.call_id);
        }
        found
    }

    fn judge(
        &mut self,
        rules: &[Rule],
        rank: u32,
        row: &TensorRow,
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
            let key = (
                rank,
                row.kind.clone(),
                row.stage,
                row.name.clone(),
                row.micro_step,
                column.clone(),
            );
            let history = self.histories.entry(key).or_insert(value.abs());
            std::mem::replace(history, 0.99 * *history + 0.01 * value.abs())
        });
        rules.iter().find_map(|rule| match *rule {
            Rule::Limit(limit) => (value.abs() > limit).then_some(("limit", None)),
            Rule::Turbulence(share) => history
                .filter(|it| value.abs() > it * (1.0 + share))
                .map(|_| ("turbulence", history)),
        })
    }

    /// The earliest of each rule.
    pub fn firsts(&self) -> Vec<&Anomaly> {
        let mut firsts: Vec<&Anomaly> = self.firsts.values().collect();
        firsts.sort_by_key(|it| it.precedence());
        firsts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Such as `actv:a.output=NaN`.
    fn rows(text: &str) -> Vec<TensorRow> {
        let row = |word: &str| {
            let [kind, name, value] = word.split([':', '=']).collect::<Vec<_>>()[..] else {
                panic!("{word}")
            };
            let (columns, values) = (vec!["norm".into()], vec![value.parse().unwrap()]);
            TensorRow {
                kind: kind.into(),
                name: name.into(),
                columns,
                values,
                ..TensorRow::default()
            }
        };
        text.split(' ').map(row).collect()
    }

    fn at(rank: u32, step: u64) -> Source<'static> {
        Source {
            rank,
            step,
            is_distributed: true,
            ..Source::default()
        }
    }

    #[test]
    fn no_rank_is_blamed_for_what_a_reduction_gave_or_for_what_all_have_alike() {
        let first = |text| {
            let mut alerts = Alerts::default();
            [1, 0, 2]
                .into_iter()
                .for_each(|rank| _ = alerts.check(&[], &at(rank, 8), &rows(text)));
            alerts.firsts()[0].to_string()
        };
        let reduced = "rank unknown, step 8, w, optimizer (gradient after reduction; seen on ranks 0-2)";
        assert_eq!(first("grad_reduced:w=NaN"), reduced);
        assert_eq!(
            first("actv:a.output=NaN"),
            "ranks 0-2, step 8, a, forward (its output)"
        );
    }

    #[test]
    fn an_overflow_is_an_anomaly_only_if_lowering_the_scale_does_not_end_it() {
        let mut alerts = Alerts::default();
        let mut overflow = |step, is_overflow| {
            let text = if is_overflow {
                "grad_unreduced:w=inf"
            } else {
                "grad_unreduced:w=1"
            };
            alerts.check(
                &[],
                &Source {
                    is_overflow,
                    ..at(0, step)
                },
                &rows(text),
            )
        };
        assert_eq!((0..40).find(|step| overflow(*step, *step != 10)), Some(30));
        assert_eq!(
            (
                alerts.firsts()[0].step,
                alerts.first_overflow.as_ref().unwrap().step
            ),
            (11, 0)
        );
    }

    #[test]
    fn the_rank_that_made_a_nan_goes_before_those_that_were_given_it() {
        let mut alerts = Alerts::default();
        alerts.check(&[], &at(0, 8), &rows("actv:a.output=1 grad_reduced:a.weight=NaN"));
        alerts.check(&[], &at(1, 8), &rows("actv:c.input=NaN actv:c.output=NaN"));
        alerts.check(
            &[],
            &at(2, 8),
            &rows("actv:a.input=1 actv:a.output=1 actv:b.output=NaN actv:c.input=NaN"),
        );
        assert_eq!(
            alerts.firsts()[0].to_string(),
            "rank 2, step 8, b, forward (its output)"
        );
        assert_eq!((alerts.count, alerts.anomalies[4].rank), (5, 0));
    }

    #[test]
    fn turbulence_is_upward_only_and_outlasts_a_nan() {
        let mut alerts = Alerts::default();
        let check = |(value, step)| {
            alerts.check(
                &[Rule::Turbulence(0.5)],
                &at(0, step),
                &rows(&format!("grad_reduced:w={value}")),
            )
        };
        let found: Vec<bool> = ["2", "0.1", "2.9", "NaN", "3.1"]
            .into_iter()
            .zip(0..)
            .map(check)
            .collect();
        assert_eq!(found, [false, false, false, true, true]);
    }
}
