//! What the controllers of an engine do, as text.

use super::stacks::{self, INDENT};
use crate::model::language::tr;
use crate::model::snapshot::{JobSnapshot, RankSnapshot};
use crate::model::text::{printable, shorten, wrap};

/// How many controllers are shown without `--threads`.
const MAX_CONTROLLERS: usize = 6;

/// An entry for each controller, with those that do something first. Those get their stacks if `with_stacks` is set.
pub(super) fn lines(job: &JobSnapshot, with_stacks: bool, in_full: bool, width: usize) -> Vec<String> {
    let is_passive =
        |controller: &RankSnapshot| controller.is_idle() || controller.main_thread().is_waiting();
    let mut controllers: Vec<&RankSnapshot> = job.controllers.iter().collect();
    controllers.sort_by_key(|controller| {
        let is_stopped = controller.main_thread().is_stopped();
        (!is_stopped, controller.is_idle(), is_passive(controller))
    });
    let max_controllers = if in_full { usize::MAX } else { MAX_CONTROLLERS };
    let max_width = if in_full { usize::MAX } else { width };

    let mut lines = Vec::new();
    for controller in controllers.iter().take(max_controllers) {
        let description = wrap(
            &printable(&controller.description()),
            INDENT.len(),
            2 * INDENT.len(),
            width,
        );
        lines.extend([String::new(), title(controller), format!("{INDENT}{description}")]);
        if in_full || (with_stacks && !is_passive(controller)) {
            for line in stacks::lines(controller, in_full) {
                lines.push(shorten(&format!("{INDENT}{}", printable(&line)), max_width));
            }
        }
    }
    if controllers.len() > max_controllers {
        lines.push(tr!(
            "({number} more; add --threads)",
            number = controllers.len() - max_controllers
        ));
    }
    lines
}

/// Such as `engine_core · node · pid 7 · VLLM::EngineCore`.
fn title(controller: &RankSnapshot) -> String {
    let rank = &controller.rank;
    let role = rank.role.clone().unwrap_or_default();
    printable(&format!(
        "{} · {} · pid {} · {}",
        role.name, rank.host, rank.pid, role.title
    ))
}
