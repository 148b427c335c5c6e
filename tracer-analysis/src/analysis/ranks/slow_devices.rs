//! Finds the stages of a pipeline whose devices are all slow. None of these devices stands out among its peers.
//!
//! Stages differ in how many kernels they run, but a kernel of one type takes the same time in all of them.

use super::limits::MAX_PEERS;
use super::slower_kernels::{common_rate, growth_by_type, median_rate};
use crate::analysis::replay::Replay;

/// A stage's kernels must take this much longer than those of the fastest stage.
const MIN_RATE: f64 = 0.06;

/// The normal lanes of one peer group, if their kernels are slow.
pub(super) struct SlowGroup<'a> {
    pub lanes: Vec<usize>,
    /// How much longer their kernels take, as a share of the usual time.
    pub rate: f64,
    /// The lanes that they are compared with.
    pub reference: &'a [usize],
}

/// `normal_peers` are the lanes of each peer group that are not slow among their peers.
///
/// A stage may also hold a wider part of the model. So its devices are blamed only if `has_other_slow_devices`, or if
/// they are a set that one fault can explain: those of one host, and not just those of one stage.
pub(super) fn slow_groups<'a>(
    replay: &Replay,
    normal_peers: &'a [Vec<usize>],
    has_other_slow_devices: bool,
) -> Vec<SlowGroup<'a>> {
    if replay.stages.captured().len() < 2 {
        return Vec::new();
    }
    let sample = |lanes: &'a Vec<usize>| &lanes[..lanes.len().min(MAX_PEERS)];
    let growth =
        |lanes: &'a Vec<usize>, reference: &[usize]| growth_by_type(replay, sample(lanes), reference);
    let speed = |lanes: &'a Vec<usize>| median_rate(&growth(lanes, sample(&normal_peers[0]))).unwrap_or(0.0);
    let Some(fastest) = normal_peers
        .iter()
        .min_by(|one, other| speed(one).total_cmp(&speed(other)))
    else {
        return Vec::new();
    };
    let reference = sample(fastest);
    let slow_group = |lanes: &'a Vec<usize>| {
        let rate = common_rate(&growth(lanes, reference)).filter(|&rate| rate > MIN_RATE)?;
        let is_slow =
            |&lane: &usize| median_rate(&growth_by_type(replay, &[lane], reference)) > Some(rate / 2.0);
        let lanes = lanes.iter().copied().filter(is_slow).collect();
        Some(SlowGroup {
            lanes,
            rate,
            reference,
        })
    };
    let groups: Vec<SlowGroup> = normal_peers.iter().filter_map(slow_group).collect();

    let lanes: Vec<usize> = groups
        .iter()
        .flat_map(|group| group.lanes.iter().copied())
        .collect();
    let host = |lane: usize| &replay.ranks[lane].rank.host;
    let are_on_one_host = lanes.iter().all(|&lane| host(lane) == host(lanes[0]));
    let is_just_a_stage = groups.len() == 1 && lanes.len() > 1 && replay.whole_hosts(&lanes).is_none();
    if has_other_slow_devices || (are_on_one_host && !is_just_a_stage) {
        groups
    } else {
        Vec::new()
    }
}
