//! What the stored statistics of a job's tensors show.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;

use super::alerts::Alerts;
use super::detector::{AlertRule, RowOrigin};
use super::norms::NormGrid;
use super::recorded::RecordedAnomaly;
use super::row_kind::NORM;
use super::stored_order;
use crate::model::Name;
use crate::model::metrics::TensorRow;

/// The rows of one step of one rank, as they were read from files.
#[derive(Default)]
pub struct StoredStep {
    /// The rank.
    pub rank: u32,
    /// The step.
    pub step: u64,
    /// The rows of all kinds. Those of one kind are in the order of their file.
    pub rows: Vec<TensorRow>,
    /// The kind and the name of each gradient that does not exist. msprobe writes NaN for those.
    pub absent: Vec<(Name, Name)>,
    /// The loss scaler is known to have skipped this step.
    pub is_overflow: bool,
}

/// The anomalies and the norms of all steps that were read.
#[derive(Default)]
pub struct TensorHealth {
    /// The ranks that have rows.
    pub ranks: BTreeSet<u32>,
    /// The steps that have rows.
    pub steps: BTreeSet<u64>,
    /// How many rows each kind has.
    pub row_counts: BTreeMap<Name, u64>,
    /// What the rules find in the rows.
    pub alerts: Alerts,
    /// The norms of each kind that has them.
    pub norms: BTreeMap<Name, NormGrid>,
    /// What was found while the job ran, with the earliest first.
    pub recorded: Vec<RecordedAnomaly>,
    /// How many more were recorded, for gradients that do not exist.
    pub false_alarms: usize,
    /// Some tensors are in float16, so the job probably scales its loss.
    pub has_float16: bool,
    rules: Vec<AlertRule>,
    is_distributed: bool,
    pipeline_stages: BTreeMap<u32, u32>,
    /// The rank, the step, the kind and the name of each recorded anomaly.
    suspects: HashSet<(u32, u64, Name, Name)>,
    /// Those of them whose tensor does not exist.
    absent: HashSet<(u32, u64, Name, Name)>,
}

impl TensorHealth {
    /// Begins with the anomalies that the job recorded. They are all that shows the ranks' pipeline stages.
    pub fn new(rules: Vec<AlertRule>, mut recorded: Vec<RecordedAnomaly>, rank_count: usize) -> Self {
        recorded.sort_by_key(RecordedAnomaly::sort_key);
        let has_pipeline = recorded.iter().any(|anomaly| anomaly.pp_stage > 0);
        let stages = recorded.iter().filter(|_| has_pipeline);
        Self {
            rules,
            is_distributed: rank_count > 1,
            pipeline_stages: stages.map(|anomaly| (anomaly.rank, anomaly.pp_stage)).collect(),
            suspects: recorded.iter().map(tensor_of).collect(),
            recorded,
            ..Self::default()
        }
    }

    /// Checks one step. A rank's steps must come in their order.
    pub fn add(&mut self, mut stored: StoredStep) {
        let (rank, step) = (stored.rank, stored.step);
        self.ranks.insert(rank);
        self.steps.insert(step);
        let absent = stored
            .absent
            .into_iter()
            .map(|(kind, name)| (rank, step, kind, name));
        self.absent
            .extend(absent.filter(|tensor| self.suspects.contains(tensor)));

        stored_order::restore(&mut stored.rows);
        for row in &stored.rows {
            self.add_norm(step, row);
        }
        stored.rows.retain(|row| &*row.kind != TensorRow::TRAINING_KIND);
        for row in &stored.rows {
            *self.row_counts.entry(row.kind.clone()).or_default() += 1;
            self.has_float16 |= matches!(&*row.data_type, "torch.float16" | "Float16");
        }
        let origin = RowOrigin {
            rank,
            step,
            pipeline_stage: self.pipeline_stages.get(&rank).copied(),
            is_distributed: self.is_distributed,
            is_overflow: stored.is_overflow,
            ..RowOrigin::default()
        };
        self.alerts.check(&self.rules, &origin, &stored.rows);
    }

    fn add_norm(&mut self, step: u64, row: &TensorRow) {
        let is_metric = &*row.kind == TensorRow::TRAINING_KIND;
        if let Some(column) = row
            .columns
            .iter()
            .position(|column| is_metric || &**column == NORM)
        {
            let grid = self.norms.entry(row.kind.clone()).or_default();
            grid.add(step, row, row.values[column].abs());
        }
    }

    /// Call this after the last step.
    pub fn drop_false_alarms(&mut self) {
        let count_before = self.recorded.len();
        self.recorded
            .retain(|anomaly| !self.absent.contains(&tensor_of(anomaly)));
        self.false_alarms = count_before - self.recorded.len();
    }

    /// How many tensors were checked.
    pub fn tensor_count(&self) -> u64 {
        self.row_counts.values().sum()
    }

    /// Whether the rules found an anomaly, now or while the job ran.
    pub fn has_anomaly(&self) -> bool {
        self.alerts.count > 0 || !self.recorded.is_empty()
    }

    /// The first `count` anomalies. They are those that the job recorded, unless it has none or rules were given.
    pub fn earliest(&self, count: usize) -> Vec<RecordedAnomaly> {
        if self.recorded.is_empty() || !self.rules.is_empty() {
            return self.alerts.anomalies.iter().take(count).map(Into::into).collect();
        }
        self.recorded.iter().take(count).cloned().collect()
    }
}

fn tensor_of(anomaly: &RecordedAnomaly) -> (u32, u64, Name, Name) {
    (
        anomaly.rank,
        anomaly.step,
        anomaly.kind().into(),
        anomaly.name().into(),
    )
}
