//! Counts the layers of a pipeline's stages. A layer has one attention, so its kernels stand for the layers.

use super::stage_work::Stage;
use crate::analysis::replay::Replay;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::text::counted;

/// How many of the `heavy` stage's layers make up its computing beyond `mean`, such as `3 of its 7 layers`.
pub(super) fn layers_to_move(replay: &Replay, stages: &[Stage], heavy: &Stage, mean: Time) -> Option<String> {
    // The last stage runs a backward pass before its first send, so the layers are counted in the first.
    let first_lane = stages[0].lanes[0];
    let (marker, layers_in_pass) = replay.attention_in_first_pass(first_lane)?;
    let marker_count = |lane: usize| {
        replay.kernel_totals[lane]
            .get(&marker)
            .map_or(0.0, |total| total.count as f64)
    };
    let per_layer = marker_count(first_lane) / layers_in_pass as f64;
    let layers = |stage: &Stage| marker_count(stage.lanes[0]) / per_layer;

    // The first and the last stage have other work too.
    let layer_times = stages
        .iter()
        .map(|stage| stage.work.computing as f64 / layers(stage));
    let layer_time = layer_times.min_by(f64::total_cmp)?;
    let own_layers = layers(heavy).round() as usize;
    let moved = ((heavy.work.computing - mean) as f64 / layer_time).round() as usize;
    let unit = if replay.stages.is_interleaved {
        phrase(" in each model chunk")
    } else {
        ""
    };
    (1..=own_layers).contains(&moved).then(|| {
        tr!(
            "{moved} of the {layers}{unit}",
            moved,
            layers = counted(own_layers, "layer"),
            unit
        )
    })
}
