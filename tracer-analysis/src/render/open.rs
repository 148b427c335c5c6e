//! What `open` prints: the findings, the one that is shown, and how to reach it.

use serde_json::json;

use crate::formats::perfetto::StoredFinding;
use crate::merge::TraceOverview;
use crate::model::text::{printable, wrap};

/// A trace that is being served.
pub struct ServedTrace<'a> {
    /// The trace.
    pub trace: &'a TraceOverview,
    /// The finding at which it opens.
    pub finding: Option<&'a StoredFinding>,
    /// The address for the browser.
    pub url: &'a str,
    /// The port on this host.
    pub port: u16,
    /// The command that forwards the port, if the browser is on another computer.
    pub ssh: Option<&'a str>,
}

/// The findings with their numbers, and then the address. Sentences are wrapped to `width` columns.
pub fn text(served: &ServedTrace, width: usize) -> String {
    let findings = &served.trace.findings;
    let mut lines = Vec::new();
    for finding in findings {
        let mark = if served.finding == Some(finding) { '>' } else { ' ' };
        let label = format!("{mark} {:>2}. ", finding.number);
        let text = wrap(&printable(&finding.text), label.len(), label.len(), width);
        lines.push(label + &text);
    }
    if !findings.is_empty() {
        lines.push(String::new());
    }
    lines.push(wrap(&describe_view(served), 0, 0, width));
    if let Some(ssh) = served.ssh {
        lines.push("On your own computer, forward the port:".into());
        lines.push(format!("  {ssh}"));
    }
    lines.push("Open this address in your browser:".into());
    lines.push(format!("  {}", served.url));
    lines.join("\n") + "\n"
}

fn describe_view(served: &ServedTrace) -> String {
    let Some((number, place)) = served
        .finding
        .and_then(|finding| Some((finding.number, finding.place?)))
    else {
        return if served.trace.findings.is_empty() {
            "The trace has no finding, so the UI shows all of it.".into()
        } else {
            "The trace lacks the ranks or the steps of these findings, so the UI shows all of it.".into()
        };
    };
    let step = place
        .step
        .map(|step| format!(" in step {step}"))
        .unwrap_or_default();
    let peer = place
        .peer
        .map(|peer| format!(" and rank {peer}"))
        .unwrap_or_default();
    format!(
        "The UI opens at finding {number}{step}, with rank {}{peer} pinned.",
        place.rank
    )
}

/// The same as one JSON object.
pub fn json(served: &ServedTrace) -> String {
    let describe = |finding: &StoredFinding| {
        json!({
            "number": finding.number,
            "kind": finding.kind,
            "text": finding.text,
            "ranks": finding.ranks,
            "rank": finding.place.map(|place| place.rank),
            "peer": finding.place.and_then(|place| place.peer),
            "step": finding.place.and_then(|place| place.step),
        })
    };
    let result = json!({
        "file": served.trace.path.to_string_lossy(),
        "url": served.url,
        "port": served.port,
        "ssh": served.ssh,
        "finding": served.finding.map(|finding| finding.number),
        "findings": served.trace.findings.iter().map(describe).collect::<Vec<_>>(),
        "complete": served.trace.outcome.is_complete(),
        "notices": served.trace.outcome.notices,
    });
    format!("{result:#}\n")
}
