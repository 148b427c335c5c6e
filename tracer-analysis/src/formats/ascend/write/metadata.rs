//! The content of `profiler_metadata.json`.

use serde_json::{Value, json};

use crate::formats::ascend::schema::NOTICES_KEY;
use crate::model::{CaptureOutcome, Layout, Notice, Rank};

/// The rank's settings, its communicators and its job's degrees of parallelism, as far as they are known.
pub fn rank_metadata(rank: &Rank) -> Value {
    let mut metadata = json!({});
    if !rank.settings.is_empty() {
        metadata["ENV_VARIABLES"] = json!(rank.settings);
    }
    let Some(imported) = &rank.imported else {
        return metadata;
    };
    for (communicator, members) in &imported.members {
        metadata["parallel_group_info"][communicator] = json!({
            "group_name": imported.roles.get(communicator).map_or("", String::as_str),
            "group_rank": members.iter().position(|member| *member == rank.rank),
            "global_ranks": members,
        });
    }
    if !imported.layout.is_unknown() {
        metadata["distributed_args"] = distributed_arguments(&imported.layout, rank);
    }
    metadata
}

/// The same, with the notices that concern the rank.
pub fn metadata_with_notices(rank: &Rank, outcome: &CaptureOutcome) -> Value {
    let notices: Vec<Notice> = outcome
        .notices
        .iter()
        .filter(|notice| notice.ranks.is_empty() || notice.ranks.contains(&rank.rank))
        .map(|notice| Notice {
            span: None,
            ..notice.clone().for_ranks([])
        })
        .collect();
    let mut metadata = rank_metadata(rank);
    metadata[NOTICES_KEY] = json!(notices);
    metadata
}

fn distributed_arguments(layout: &Layout, rank: &Rank) -> Value {
    let arguments = [
        ("tensor_model_parallel_size", layout.tensor),
        ("pipeline_model_parallel_size", layout.pipeline),
        ("data_parallel_size", layout.data),
        ("expert_model_parallel_size", layout.expert),
        ("context_parallel_size", layout.context),
        ("world_size", rank.world_size),
        ("rank", Some(rank.rank)),
    ];
    let known = arguments
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    known.collect()
}
