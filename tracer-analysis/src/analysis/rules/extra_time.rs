//! Says where a step that is slower than the typical one spends its extra time.

use super::rank_view::RankView;
use crate::analysis::breakdown::Breakdown;
use crate::analysis::host_activity::HostActivity;
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;

/// A sentence that names the first part of a slow step that holds more than half of its `extra` time.
pub(super) fn explain_extra_time(view: &RankView, step_index: usize, extra: Time) -> Option<String> {
    let step = &view.summary.steps[step_index];
    let idleness = &view.summary.idleness.by_step[step_index];
    let idle_in = |activity| Some(idleness.activity(activity).idle);
    let excess = |time_of: fn(&Breakdown) -> Option<Time>| Some(time_of(step)? - time_of(&view.step)?);
    let with_device_idle = match idleness
        .worst_stretch
        .as_ref()
        .and_then(|stretch| stretch.during.as_ref())
    {
        Some(range) => tr!("with the device idle, during {range}", range),
        None => phrase("with the device idle").into(),
    };
    let in_set_up = match &view.summary.idleness.one_offs.longest_set_up {
        Some(call) => tr!("in set-up such as {name}", name = call.name),
        None => phrase("in set-up").into(),
    };
    let parts = [
        (
            idle_in(HostActivity::GarbageCollection),
            phrase("in garbage collections"),
        ),
        (
            excess(|step| step.phases.data_loading),
            phrase("in the data loader"),
        ),
        (
            idle_in(HostActivity::Compilation),
            phrase("while operators compile"),
        ),
        (Some(idleness.one_off), in_set_up.as_str()),
        (excess(|step| step.computing), phrase("computing")),
        (
            excess(|step| step.exposed_communication),
            phrase("in collectives"),
        ),
        (
            excess(|step| step.fused),
            phrase("in kernels that compute and communicate"),
        ),
        (excess(|step| step.copying), phrase("copying")),
        (excess(|step| step.idle), with_device_idle.as_str()),
    ];
    parts.into_iter().find_map(|(part, words)| {
        let part = part.filter(|&part| part > extra / 2)?;
        Some(tr!(
            "Of the extra time, {time} is spent {words}.",
            time = time(part.min(extra)),
            words
        ))
    })
}
