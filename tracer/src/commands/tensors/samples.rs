//! What the sampled steps have shown so far.

use std::collections::{BTreeMap, BTreeSet};

use tracer_analysis::model::metrics::{MonitorMessage, RankLabel, TensorRow};
use tracer_analysis::model::{Name, Notice, NoticeKind};

use super::alignment::end_time;
use super::rows;
use super::settings::TensorSettings;
use super::training::TrainingMetrics;
use crate::sources::bridge::{CollectiveSite, ModuleDescription, TensorStep};
use tracer_analysis::analysis::tensors::{Alerts, RowOrigin};

const MAX_MODULES_PER_RANK: usize = 1 << 16;

/// The totals of all sampled steps. The rows themselves go to the exporters, and only the newest are kept.
#[derive(Default)]
pub struct TensorSamples {
    pub ranks: Vec<RankSamples>,
    /// The steps that at least one rank has reported.
    pub steps: BTreeSet<u64>,
    /// How many rows of each kind were exported.
    pub row_counts: BTreeMap<Name, u64>,
    /// How many tensors were checked, including those that are in no table.
    pub tensor_count: u64,
    pub alerts: Alerts,
    pub training: TrainingMetrics,
    /// The names in the settings that matched a module or a parameter.
    pub(super) matched_names: BTreeSet<String>,
    /// What could not be read, by cause.
    pub(super) unseen: BTreeMap<Name, UnseenTensors>,
    pub(super) notices: Vec<Notice>,
}

/// What is kept of one rank's reports.
pub struct RankSamples {
    pub label: RankLabel,
    /// Its modules, in the order in which their first calls returned.
    pub modules: Vec<ModuleDescription>,
    /// The places from which it has started collectives, if those were asked for.
    pub collective_sites: Vec<CollectiveSite>,
    /// The rows of its newest step.
    pub last_rows: Vec<TensorRow>,
}

/// The tensors that could not be read for one cause, and the ranks on which that happened.
#[derive(Default)]
pub(super) struct UnseenTensors {
    pub names: BTreeSet<Name>,
    pub ranks: BTreeSet<u32>,
}

impl TensorSamples {
    pub(super) fn add_rank(&mut self, label: RankLabel) {
        self.ranks.push(RankSamples {
            label,
            modules: Vec::new(),
            collective_sites: Vec::new(),
            last_rows: Vec::new(),
        });
    }

    pub(super) fn add_module(&mut self, rank_index: usize, module: ModuleDescription) {
        let modules = &mut self.ranks[rank_index].modules;
        if modules.len() < MAX_MODULES_PER_RANK {
            modules.push(module);
        }
    }

    /// Checks and counts a rank's report of `step`. Returns its rows for the exporters, if it has statistics.
    pub(super) fn add_report(
        &mut self,
        rank_index: usize,
        step: u64,
        report: TensorStep,
        settings: &TensorSettings,
    ) -> Option<MonitorMessage> {
        let label = self.ranks[rank_index].label.clone();
        let time = end_time(&report);
        let mut table = report.table?;
        let Some(mut rows) = rows::take_rows(&mut table) else {
            let notice = Notice::warning(NoticeKind::RankFailed, "a step's statistics are damaged");
            self.notices.push(notice.for_ranks([label.rank]));
            return None;
        };

        let origin = RowOrigin {
            rank: label.rank,
            step,
            pipeline_stage: report.stage,
            pipeline_ranks: &report.pipeline_ranks,
            is_distributed: report.world_size > 1,
            is_overflow: table.is_overflow,
            layers: &table.layers,
        };
        self.alerts.check(&settings.rules, &origin, &rows);
        self.tensor_count += rows.len() as u64;

        rows::keep_wanted(&mut rows, &settings.measurements);
        for row in &rows {
            *self.row_counts.entry(row.kind.clone()).or_default() += 1;
        }
        self.steps.insert(step);
        self.ranks[rank_index].last_rows.clone_from(&rows);
        if report.has_ended {
            rows.extend(self.training.add(step, report.world_size, &table));
        }

        self.matched_names.extend(table.matched);
        for (cause, names) in table.unseen {
            let unseen = self.unseen.entry(cause).or_default();
            unseen.names.extend(names);
            unseen.ranks.insert(label.rank);
        }
        Some(MonitorMessage::Tensors {
            label,
            step,
            time,
            rows,
        })
    }
}
