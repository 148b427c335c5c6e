//! Names the processes that use the core for which a launching thread waits.

use crate::model::counter;
use crate::model::language::{phrase, tr};
use crate::model::text::counted;

/// Processes of one name are named if they run for this share of the time that the thread waits.
const MIN_SHARE_OF_WAIT: f64 = 0.1;
/// They must also run for this share of the time of those that run most.
const MIN_SHARE_OF_BUSIEST: f64 = 0.25;
/// npu-trace runs in short bursts while it samples, so it is named only if it explains this share of the wait.
const MIN_OWN_SHARE_OF_WAIT: f64 = 0.5;
const MAX_NAMES: usize = 3;
const MAX_PIDS: usize = 3;

/// How much one process ran on the contended core.
pub(super) struct CoreUse<'a> {
    pub pid: &'a str,
    pub name: &'a str,
    /// Its time on the core, as a share of the time that the thread waited.
    pub share_of_wait: f64,
}

/// A sentence that names the processes that ran most. Those of one name, such as a loader's workers, count together.
pub(super) fn describe(mut uses: Vec<CoreUse>) -> Option<String> {
    let share_of = |group: &[CoreUse]| group.iter().map(|process| process.share_of_wait).sum::<f64>();
    uses.sort_by(|one, other| {
        let by_share = other.share_of_wait.total_cmp(&one.share_of_wait);
        one.name.cmp(other.name).then(by_share)
    });
    let mut groups: Vec<&[CoreUse]> = uses.chunk_by(|one, other| one.name == other.name).collect();
    groups.retain(|group| group[0].name != counter::OWN_PROCESS || share_of(group) >= MIN_OWN_SHARE_OF_WAIT);
    groups.sort_by(|one, other| share_of(other).total_cmp(&share_of(one)));
    let min_share = MIN_SHARE_OF_WAIT.max(MIN_SHARE_OF_BUSIEST * share_of(groups.first()?));
    let named: Vec<String> = groups
        .into_iter()
        .filter(|group| share_of(group) >= min_share)
        .take(MAX_NAMES)
        .map(name_with_pids)
        .collect();
    (!named.is_empty()).then(|| {
        tr!(
            "That core is used by {named}.",
            named = named.join(phrase(", and by "))
        )
    })
}

fn name_with_pids(group: &[CoreUse]) -> String {
    let pids: Vec<&str> = group.iter().take(MAX_PIDS).map(|process| process.pid).collect();
    let noun = if group.len() == 1 { "pid" } else { "pids" };
    let others = match group.len() - pids.len() {
        0 => String::new(),
        count => tr!(" and {others}", others = counted(count, "other")),
    };
    format!("{} ({noun} {}{others})", group[0].name, pids.join(", "))
}
