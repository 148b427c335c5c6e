//! What was asked for and not looked at.

use tracer_analysis::model::text::counted;
use tracer_analysis::model::{Notice, NoticeKind};

use super::Cutoff;
use crate::commands::tensors::Session;

const MAX_NAMES: usize = 4;

/// A window with no end is not cut short by whatever ends it.
pub fn notices(session: &Session, cutoff: Cutoff) -> Vec<Notice> {
    let mut notices = session.notices.clone();
    for member in &session.members {
        let failure = member.failure.as_ref();
        notices.extend(
            failure
                .map(|it| Notice::warning(NoticeKind::RankFailed, it.clone()).for_ranks([member.who.rank])),
        );
    }
    if let Some((kind, cause)) = cutoff {
        let incomplete =
            session.settings.count.is_some_and(|count| count < 100_000_000) || kind == NoticeKind::TimedOut;
        let text = format!("{cause}, with {} sampled", counted(session.steps.len(), "step"));
        notices.push(Notice {
            incomplete,
            ..Notice::note(kind, text)
        });
    }
    for (cause, (names, ranks)) in &session.unseen {
        let some = names
            .iter()
            .take(MAX_NAMES)
            .map(|it| &**it)
            .collect::<Vec<_>>()
            .join(", ");
        let more = if names.len() > MAX_NAMES {
            " and others"
        } else {
            ""
        };
        let notice = Notice::warning(
            NoticeKind::NotSeen,
            format!("not looked at: {some}{more} ({cause})"),
        );
        notices.push(notice.for_ranks(ranks.iter().copied()));
    }
    let wanted = &session.settings.measures;
    let named = wanted
        .targets
        .iter()
        .chain(&wanted.attention)
        .chain(wanted.linear.iter().flatten());
    let unmatched: Vec<&str> = named
        .filter(|it| !session.matched.contains(*it))
        .map(|it| &**it)
        .collect();
    if !unmatched.is_empty() {
        let text = format!(
            "nothing that was asked for goes by the name {}",
            unmatched.join(", ")
        );
        notices.push(
            Notice::warning(NoticeKind::NoTensors, text).with_advice("Check the names with --print-struct."),
        );
    }
    for kind in wanted
        .kinds()
        .into_iter()
        .filter(|kind| !session.kinds.contains_key(*kind))
    {
        let advice = match kind {
            _ if !wanted.targets.is_empty() && !session.kinds.keys().any(|it| it.starts_with("grad_r")) => {
                "Check the targets' names with --print-struct."
            }
            "grad_unreduced" => "FSDP1 and a compiled backward pass do not show a rank's own gradients.",
            "grad_reduced" | "param_origin" => "A compiled optimizer shows only what it leaves behind.",
            "exp_avg" | "update" | "mg_direction" => {
                "Only optimizers like Adam have moments, if not compiled."
            }
            "attention_hook" | "linear_hook" => "Check the names, and their shapes, with --print-struct.",
            "cc_pre" | "cc_post" => "Only calls from Python are seen, and not those of DDP.",
            _ => "Only modules that are called outside torch.compile are read.",
        };
        let notice =
            Notice::warning(NoticeKind::NoTensors, format!("no {kind} was seen")).with_advice(advice);
        // The reduced gradients hold every NaN of the others.
        notices.push(Notice {
            incomplete: kind != "grad_unreduced" || wanted.micro_batches,
            ..notice
        });
    }
    notices
}
