//! The verdict on a job, and its ranks grouped by their stacks.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::analysis::hang::{HangDiagnosis, HangVerdict};
use crate::model::process_group::ProcessGroup;
use crate::model::snapshot::{JobSnapshot, RankSnapshot, ThreadSnapshot};
use crate::model::text::{self, counted, printable, shorten};
use crate::model::{CaptureOutcome, Frame, RangeSet, SECOND};

/// Without `--threads`.
const MAX_FRAMES: usize = 8;
const MAX_ALIKE: usize = 8;
const MAX_GROUPS: usize = 4;
const MAX_THREADS: usize = 6;

fn role(answer: &HangDiagnosis, sight: &RankSnapshot) -> Option<&'static str> {
    let rank = &sight.rank.rank;
    let is_victim = answer.verdict == HangVerdict::Hung && sight.lead().is_waiting();
    [
        (answer.culprits.contains(rank), "culprit"),
        (answer.suspects.contains(rank), "suspect"),
        (is_victim, "victim"),
    ]
    .into_iter()
    .find_map(|(is_it, role)| is_it.then_some(role))
}

/// Culprits first, then the smallest sets.
fn alike<'a>(look: &'a JobSnapshot, answer: &HangDiagnosis) -> Vec<Vec<&'a RankSnapshot>> {
    let mut sets: Vec<Vec<&RankSnapshot>> = Vec::new();
    for sight in &look.ranks {
        let is_like = |other: &RankSnapshot| {
            other.lead().is_where(sight.lead())
                && other.lead().blocked.is_some() == sight.lead().blocked.is_some()
                && role(answer, other) == role(answer, sight)
        };
        match sets.iter_mut().find(|set| is_like(set[0])) {
            Some(set) => set.push(sight),
            None => sets.push(vec![sight]),
        }
    }
    sets.sort_by_key(|set| {
        (
            !matches!(role(answer, set[0]), Some("culprit" | "suspect")),
            set.len(),
        )
    });
    sets
}

fn numbers(set: &[&RankSnapshot]) -> RangeSet {
    set.iter().map(|it| u64::from(it.rank.rank)).collect()
}

fn describe_group(group: &ProcessGroup) -> String {
    let size = group
        .size
        .map(|size| format!(", {}", counted(size as usize, "rank")))
        .unwrap_or_default();
    let last = group.last_operation.as_deref().unwrap_or("collective");
    let unfinished = group.pending.as_ref().map(|all| match all.first() {
        None => ", finished".into(),
        Some(it) => {
            let number = it.sequence.map(|it| format!(" #{it}")).unwrap_or_default();
            format!(
                "; unfinished from {}{number} on",
                it.operation.as_deref().unwrap_or("collective")
            )
        }
    });
    let name = group.name.as_deref().unwrap_or("with no name");
    let description = group
        .description
        .as_ref()
        .map(|it| format!("{it}, "))
        .unwrap_or_default();
    format!(
        "group {name} ({description}{}{size}): last issued {last} #{}{}",
        group.backend,
        group.issued,
        unfinished.unwrap_or_default()
    )
}

fn stack(thread: &ThreadSnapshot, most: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (frames, title) in [(&thread.native, "native"), (&thread.python, "python")] {
        let is_own = |frame: &Frame| Some(frame) == thread.location();
        // The job's own line is shown however deep it is.
        let shown = frames
            .iter()
            .enumerate()
            .filter(|(nth, frame)| *nth < most || is_own(frame));
        for (nth, frame) in shown.clone() {
            lines.push(format!("{:8}{frame}", if nth == 0 { title } else { "" }));
            lines.extend(
                thread
                    .source
                    .iter()
                    .filter(|_| is_own(frame))
                    .map(|text| format!("{:10}> {text}", "")),
            );
        }
        let hidden = frames.len() - shown.count();
        lines.extend((hidden > 0).then(|| format!("{:8}({hidden} more)", "")));
    }
    lines
}

fn other_threads(sight: &RankSnapshot) -> Vec<String> {
    let mut counts: BTreeMap<(bool, String), usize> = BTreeMap::new();
    for thread in &sight.threads[1..] {
        let at = thread
            .python
            .first()
            .and(thread.location())
            .map(|it| format!(", at {it}"))
            .unwrap_or_default();
        let call = thread.blocked.as_ref().map_or("running", |it| &it.call);
        *counts
            .entry((at.is_empty(), format!("{}: {call}{at}", thread.name)))
            .or_default() += 1;
    }
    let line = |(nth, ((_, text), count)): (usize, (&(bool, String), &usize))| {
        format!(
            "{:8}{}{text}",
            if nth == 0 { "threads" } else { "" },
            if *count > 1 {
                format!("{count} x ")
            } else {
                String::new()
            }
        )
    };
    let more = (counts.len() > MAX_THREADS).then(|| format!("{:8}({} more)", "", counts.len() - MAX_THREADS));
    counts
        .iter()
        .take(MAX_THREADS)
        .enumerate()
        .map(line)
        .chain(more)
        .collect()
}

fn describe_set(set: &[&RankSnapshot], in_full: bool) -> Vec<String> {
    let (first, most) = (set[0], if in_full { usize::MAX } else { MAX_FRAMES });
    let mut groups: BTreeMap<(bool, String), Vec<&RankSnapshot>> = BTreeMap::new();
    for (sight, group) in set
        .iter()
        .flat_map(|it| it.groups.iter().map(move |group| (*it, group)))
        .filter(|it| it.1.issued > 0)
    {
        let is_finished = group.pending.as_ref().is_none_or(Vec::is_empty);
        groups
            .entry((is_finished, describe_group(group)))
            .or_default()
            .push(sight);
    }
    let group = |((_, text), ranks): (&(bool, String), &Vec<&RankSnapshot>)| {
        if ranks.len() == set.len() {
            text.clone()
        } else {
            format!("{text} ({})", numbers(ranks).labelled("rank"))
        }
    };
    let mut lines: Vec<String> = groups
        .iter()
        .take(if in_full { usize::MAX } else { MAX_GROUPS })
        .map(group)
        .collect();
    lines.extend(
        first
            .groups
            .is_empty()
            .then(|| "no process group can be read".into()),
    );
    lines.extend(stack(first.lead(), most));
    let others = first
        .workers
        .iter()
        .take(if in_full { usize::MAX } else { 1 })
        .map(|it| ("worker", it));
    for (kind, thread) in others.chain(
        first.threads[1..]
            .iter()
            .filter(|_| in_full)
            .map(|it| ("thread", it)),
    ) {
        lines.push(format!(
            "{kind} {} {} {}",
            thread.tid,
            thread.name,
            thread.doing()
        ));
        lines.extend(stack(thread, most).into_iter().map(|line| format!("  {line}")));
    }
    lines.extend(other_threads(first).into_iter().filter(|_| !in_full));
    lines
}

pub fn text(look: &JobSnapshot, answer: &HangDiagnosis, in_full: bool, width: usize) -> String {
    let wrap = |text: &str, indent| {
        format!(
            "{:indent$}{}",
            "",
            text::wrap(&printable(text), indent, indent + 2, width)
        )
    };
    let culprits: RangeSet = answer.culprits.iter().map(|it| u64::from(*it)).collect();
    let head = match answer.verdict {
        HangVerdict::Hung if culprits.is_empty() => "HUNG, with no rank to blame.".into(),
        HangVerdict::Hung => format!("HUNG. Culprit: {}.", culprits.labelled("rank")),
        HangVerdict::Progressing => "PROGRESSING.".into(),
        HangVerdict::Undecided => {
            format!(
                "UNDECIDED after {} s. To look for longer, use --wait 2m.",
                look.length / SECOND
            )
        }
    };
    let mut lines = vec![head, text::wrap(&printable(&answer.text), 0, 0, width)];
    if answer.verdict == HangVerdict::Progressing && !in_full {
        return lines.join("\n") + "\nIf it is slow, `npu-trace attach` says why.\n";
    }
    let sets = alike(look, answer);
    for set in sets.iter().take(if in_full { usize::MAX } else { MAX_ALIKE }) {
        let who = if let [only] = set[..] {
            only.rank.title()
        } else {
            shorten(&numbers(set).labelled("rank"), 60)
        };
        let role = role(answer, set[0])
            .map(|it| format!(" ({it})"))
            .unwrap_or_default();
        lines.extend([String::new(), printable(&(who + &role)), wrap(&set[0].doing(), 2)]);
        let fit = |line: String| {
            if in_full {
                line
            } else if line.starts_with("group") {
                wrap(&line, 2).trim_start().into()
            } else {
                shorten(&line, width - 2)
            }
        };
        lines.extend(
            describe_set(set, in_full)
                .iter()
                .map(|line| format!("  {}", fit(printable(line)))),
        );
    }
    let hidden = sets.len().saturating_sub(MAX_ALIKE);
    let more = if hidden > 0 {
        format!("{hidden} more sets of ranks, and every")
    } else {
        "every".into()
    };
    lines.extend(
        (!in_full).then(|| format!("\nThe innermost frames come first. For {more} thread, add --threads.")),
    );
    lines.join("\n") + "\n"
}

fn thread_json(it: &ThreadSnapshot) -> Value {
    json!({
        "pid": it.pid,
        "tid": it.tid,
        "name": it.name,
        "state": it.state,
        "doing": it.doing(),
        "blocked": it.blocked,
        "python_stack": it.python,
        "native_stack": it.native,
    })
}

pub fn json(look: &JobSnapshot, answer: &HangDiagnosis, ending: &CaptureOutcome) -> Value {
    let rank = |it: &RankSnapshot| {
        let lead = it.lead();
        let latest = it
            .groups
            .iter()
            .max_by_key(|it| (it.pending.as_ref().is_some_and(|it| !it.is_empty()), it.issued));
        json!({
            "rank": it.rank.rank,
            "host": it.rank.host,
            "pid": it.rank.pid,
            "role": role(answer, it),
            "doing": it.doing(),
            "advanced": it.has_advanced,
            "location": lead.location(),
            "source": lead.source,
            "python_stack": lead.python,
            "native_stack": lead.native,
            "last_collective": latest.map(|it| json!({ "group": it.name, "operation": it.last_operation, "sequence": it.issued })),
            "process_groups": it.groups,
            "threads": it.threads.iter().map(thread_json).collect::<Vec<_>>(),
            "workers": it.workers.iter().map(thread_json).collect::<Vec<_>>(),
        })
    };
    let dead = look.dead.iter().map(|(rank, host)| {
        let role = answer.culprits.contains(rank).then_some("culprit");
        json!({ "rank": rank, "host": host, "pid": null, "role": role, "doing": "is dead" })
    });
    let mut ranks: Vec<Value> = look.ranks.iter().map(rank).chain(dead).collect();
    ranks.sort_by_key(|it| it["rank"].as_u64());
    let mut result = json!(answer);
    result["ranks"] = ranks.into();
    result["alike"] = alike(look, answer)
        .iter()
        .map(|set| Value::from_iter(set.iter().map(|it| it.rank.rank)))
        .collect();
    (result["looked_s"], result["complete"]) = (json!(look.length as f64 / 1e9), json!(ending.is_complete()));
    result["notices"] = json!(ending.notices);
    result
}
