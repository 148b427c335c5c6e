//! The anomalies that were found while a job ran, as `anomaly.json` holds them.

use serde::{Deserialize, Serialize};

use super::anomaly::{Anomaly, ExecutionOrder};
use super::detector::{is_inherited, phase_of};
use super::row_kind;

/// msprobe's tags for two kinds of row, which its CSV files call otherwise.
const KINDS_BY_TAG: [(&str, &str); 3] = [
    ("pre_grad", row_kind::UNREDUCED_GRADIENT),
    ("acc_grad", row_kind::UNREDUCED_GRADIENT),
    ("post_grad", row_kind::REDUCED_GRADIENT),
];
/// The kinds that are computed before the optimizer runs. No kind is a prefix of one after it.
const PASS_KINDS: [&str; 7] = [
    row_kind::ACTIVATION_GRADIENT,
    row_kind::ACTIVATION,
    row_kind::UNREDUCED_GRADIENT,
    row_kind::ATTENTION,
    row_kind::LINEAR,
    row_kind::BACKWARD_CHECK,
    row_kind::LOSS_CHECK,
];

/// One entry of the file. msprobe's own reader accepts no other keys.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RecordedAnomaly {
    /// The rank on which it was seen.
    pub rank: u32,
    /// Its step.
    pub step: u64,
    /// Its micro-batch.
    #[serde(default)]
    pub micro_step: u32,
    /// The rank's pipeline stage.
    #[serde(default)]
    pub pp_stage: u32,
    /// The index of the tensor's model among the rank's models.
    #[serde(default)]
    pub vpp_stage: u32,
    /// When the rank computed it. It is -1 if msprobe did not know that.
    #[serde(default)]
    pub call_id: i64,
    /// Such as `0:layers.1.mlp.output:0/rank3/actv`. Ours have the statistic after the kind.
    pub tag_name: String,
    /// What was found, in words.
    #[serde(default)]
    pub message: String,
    /// The ranks of the rank's pipeline.
    #[serde(default)]
    pub group_mates: Option<Vec<u32>>,
}

impl From<&Anomaly> for RecordedAnomaly {
    fn from(anomaly: &Anomaly) -> Self {
        let Anomaly {
            vpp_stage,
            name,
            rank,
            kind,
            statistic,
            ..
        } = anomaly;
        let known_mates = Some(anomaly.pipeline_ranks.clone()).filter(|ranks| !ranks.is_empty());
        Self {
            rank: *rank,
            step: anomaly.step,
            micro_step: anomaly.micro_step.unwrap_or(0),
            pp_stage: anomaly.pp_stage,
            vpp_stage: *vpp_stage,
            call_id: anomaly.call_id as i64,
            tag_name: format!("{vpp_stage}:{name}/rank{rank}/{kind}_{statistic}"),
            message: format!("{}: {anomaly}", anomaly.rule),
            group_mates: known_mates.or_else(|| Some(vec![*rank])),
        }
    }
}

impl RecordedAnomaly {
    /// Its key in the file.
    pub fn key(&self) -> String {
        format!("{}_step_{}_call_{}", self.tag_name, self.step, self.call_id)
    }

    /// The name of its row, without the stage and the micro-batch.
    pub fn name(&self) -> &str {
        let staged_name = self.tag_name.split('/').next().unwrap_or_default();
        staged_name.split(':').nth(1).unwrap_or(staged_name)
    }

    /// The kind of its row, if that is one of the passes or a gradient. Otherwise it is the end of the tag.
    pub fn kind(&self) -> &str {
        let tag = self.tag_name.rsplit('/').next().unwrap_or_default();
        let renamed = KINDS_BY_TAG.iter().find(|(name, _)| *name == tag);
        let known = || PASS_KINDS.into_iter().find(|kind| tag.starts_with(kind));
        renamed.map(|(_, kind)| *kind).or_else(known).unwrap_or(tag)
    }

    /// The earliest anomaly has the least key.
    pub(super) fn sort_key(&self) -> impl Ord + use<> {
        let order = ExecutionOrder::new(
            self.micro_step,
            phase_of(self.kind()),
            (self.vpp_stage, self.pp_stage),
            // Within a rank, the calls' order is known. It decides first, as in msprobe.
            false,
            self.call_id.try_into().unwrap_or(0),
        );
        (
            self.step,
            order,
            is_inherited(self.kind(), self.name()),
            self.rank,
        )
    }
}
