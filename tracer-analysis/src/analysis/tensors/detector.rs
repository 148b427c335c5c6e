//! Finds the anomalies in the rows of one step of one rank.

use std::collections::BTreeSet;

use crate::model::Name;
use crate::model::metrics::{LayerName, TensorRow};
use foldhash::HashMap;

use super::anomaly::{Anomaly, AnomalyRule, ExecutionOrder, ModuleSide, StepPhase, split_side};
use super::row_kind;
use super::row_kind::{BIN_PREFIX, MEAN, NORM};

/// How far a history moves towards each new value, as in msprobe.
const HISTORY_RATE: f64 = 0.01;

/// A rule by which a finite value is an anomaly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AlertRule {
    /// msprobe's AnomalyNan: a statistic is larger than this.
    Limit(f64),
    /// msprobe's AnomalyTurbulence: a norm or a mean is above its history by this share.
    Turbulence(f64),
}

/// The rank and the step that some rows come from.
#[derive(Default)]
pub struct RowOrigin<'a> {
    /// The rank.
    pub rank: u32,
    /// The step, by the number that the user sees.
    pub step: u64,
    /// The rank's stage, if the job is known to have a pipeline.
    pub pipeline_stage: Option<u32>,
    /// The ranks of that pipeline, if they are known.
    pub pipeline_ranks: &'a [u32],
    /// The job has more than one rank.
    pub is_distributed: bool,
    /// The loss scaler skipped this step, which is normal from time to time.
    pub is_overflow: bool,
    /// The layers that the stage numbers differently from the whole model.
    pub layers: &'a [LayerName],
}

/// Checks values against the rules, and keeps the histories that the turbulence rule needs.
#[derive(Default)]
pub struct AnomalyDetector {
    histories: HashMap<SeriesKey, f64>,
}

/// One statistic of one tensor, which has a value in each sampled step.
#[derive(Eq, Hash, PartialEq)]
struct SeriesKey {
    rank: u32,
    kind: Name,
    virtual_stage: u32,
    name: Name,
    micro_step: Option<u32>,
    statistic: Name,
}

/// The rule that a row breaks, and the column in which it does.
struct Violation {
    rule: AnomalyRule,
    column: usize,
    history: Option<f64>,
}

impl AnomalyDetector {
    /// Returns at most one anomaly for each row, in the order of the rows.
    pub fn find(&mut self, rules: &[AlertRule], origin: &RowOrigin, rows: &[TensorRow]) -> Vec<Anomaly> {
        let mut anomalies: Vec<Anomaly> = Vec::new();
        let mut phase = StepPhase::Forward;
        let mut micro_batch = 0;
        for (row_index, row) in rows.iter().enumerate() {
            // A collective belongs to the phase and the micro-batch of the row before it.
            if !row_kind::is_collective(&row.kind) {
                phase = phase_of(&row.kind);
                micro_batch = row.micro_step.unwrap_or(micro_batch);
            }
            let Some(violation) = self.check_row(rules, origin.rank, row) else {
                continue;
            };
            let mut order = origin.execution_order(row, row_index, phase, micro_batch);
            // Within a rank the true order is known, so no anomaly goes before that of an earlier row.
            if let Some(previous) = anomalies.last() {
                order = ExecutionOrder {
                    row_index,
                    ..order.max(previous.order)
                };
            }
            anomalies.push(origin.anomaly(row, &violation, phase, order));
        }
        anomalies
    }

    /// Returns the first violation. The later columns are checked all the same, so that their histories move.
    fn check_row(&mut self, rules: &[AlertRule], rank: u32, row: &TensorRow) -> Option<Violation> {
        let mut first = None;
        for column in 0..row.columns.len() {
            let violation = self.check_value(rules, rank, row, column);
            first = first.or(violation);
        }
        first
    }

    fn check_value(
        &mut self,
        rules: &[AlertRule],
        rank: u32,
        row: &TensorRow,
        column: usize,
    ) -> Option<Violation> {
        let statistic = &*row.columns[column];
        let size = row.values[column].abs();
        let violation = |rule, history| Violation {
            rule,
            column,
            history,
        };
        // Unlike in msprobe, a value that is not finite stays out of the history, which it would spoil for ever.
        if size.is_nan() {
            return Some(violation(AnomalyRule::Nan, None));
        }
        if size.is_infinite() {
            return Some(violation(AnomalyRule::Infinity, None));
        }
        if statistic.starts_with(BIN_PREFIX) {
            return None;
        }
        let needs_history = matches!(statistic, NORM | MEAN)
            && rules.iter().any(|rule| matches!(rule, AlertRule::Turbulence(_)));
        let history = if needs_history {
            Some(self.update_history(rank, row, column))
        } else {
            None
        };
        rules.iter().find_map(|rule| match *rule {
            AlertRule::Limit(limit) => (size > limit).then(|| violation(AnomalyRule::Limit, None)),
            AlertRule::Turbulence(share) => {
                (size > history? * (1.0 + share)).then(|| violation(AnomalyRule::Turbulence, history))
            }
        })
    }

    /// Moves the history towards the column's value, and returns what it was before.
    fn update_history(&mut self, rank: u32, row: &TensorRow, column: usize) -> f64 {
        let key = SeriesKey {
            rank,
            kind: row.kind.clone(),
            virtual_stage: row.stage,
            name: row.name.clone(),
            micro_step: row.micro_step,
            statistic: row.columns[column].clone(),
        };
        let size = row.values[column].abs();
        let history = self.histories.entry(key).or_insert(size);
        let before = *history;
        *history = (1.0 - HISTORY_RATE) * before + HISTORY_RATE * size;
        before
    }
}

impl RowOrigin<'_> {
    fn execution_order(
        &self,
        row: &TensorRow,
        row_index: usize,
        phase: StepPhase,
        micro_batch: u32,
    ) -> ExecutionOrder {
        let stages = (row.stage, self.pipeline_stage.unwrap_or(0));
        ExecutionOrder::new(
            micro_batch,
            phase,
            stages,
            is_inherited(&row.kind, &row.name),
            row_index,
        )
    }

    fn anomaly(
        &self,
        row: &TensorRow,
        violation: &Violation,
        phase: StepPhase,
        order: ExecutionOrder,
    ) -> Anomaly {
        Anomaly {
            rule: violation.rule,
            rank: self.rank,
            from_any_rank: self.may_be_from_another_rank(row, phase),
            step: self.step,
            micro_step: row.micro_step,
            pp_stage: self.pipeline_stage.unwrap_or(0),
            vpp_stage: row.stage,
            kind: row.kind.clone(),
            name: row.name.clone(),
            name_in_model: self.name_in_model(row),
            phase,
            statistic: row.columns[violation.column].clone(),
            value: row.values[violation.column],
            history: violation.history,
            call_id: order.row_index,
            is_in_pipeline: self.pipeline_stage.is_some(),
            pipeline_ranks: self.pipeline_ranks.to_vec(),
            other_ranks: BTreeSet::new(),
            order,
        }
    }

    fn name_in_model(&self, row: &TensorRow) -> Name {
        for layer in self
            .layers
            .iter()
            .filter(|layer| layer.virtual_stage == row.stage)
        {
            if let Some(rest) = row.name.strip_prefix(&*layer.in_stage)
                && (rest.is_empty() || rest.starts_with('.'))
            {
                return format!("{}{rest}", layer.in_model).into();
            }
        }
        row.name.clone()
    }

    fn may_be_from_another_rank(&self, row: &TensorRow, phase: StepPhase) -> bool {
        let is_after_reduction = phase == StepPhase::Optimizer;
        let is_received = &*row.kind == row_kind::COLLECTIVE_OUTPUT;
        let is_end_of_pipeline = &*row.kind == row_kind::LOSS_CHECK && self.pipeline_stage.is_some();
        self.is_distributed && (is_after_reduction || is_received || is_end_of_pipeline)
    }
}

pub(super) fn phase_of(kind: &str) -> StepPhase {
    match kind {
        row_kind::ACTIVATION | row_kind::ATTENTION | row_kind::LINEAR | row_kind::LOSS_CHECK => {
            StepPhase::Forward
        }
        row_kind::ACTIVATION_GRADIENT | row_kind::BACKWARD_CHECK | row_kind::UNREDUCED_GRADIENT => {
            StepPhase::Backward
        }
        _ => StepPhase::Optimizer,
    }
}

/// Whether the tensor was given to its module or rank, and not made there.
pub(super) fn is_inherited(kind: &str, name: &str) -> bool {
    let (_, side) = split_side(name);
    match kind {
        row_kind::ACTIVATION => side == Some(ModuleSide::Input),
        row_kind::ACTIVATION_GRADIENT => side == Some(ModuleSide::Output),
        row_kind::COLLECTIVE_OUTPUT | row_kind::LOSS_CHECK => true,
        _ => false,
    }
}
