//! The parameters with which the Perfetto UI opens at a finding.
//!
//! The UI pins a track by its name, and shows it without its process. All ranks have tracks of the same names, so a
//! rank's pinned rows are made by queries instead, and have the rank in their titles.
//!
//! No slice is selected. The UI would then choose the span itself, and ignore `visStart` and `visEnd`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tracer_analysis::formats::perfetto::{CRITICAL_PATH_TRACK, FindingPlace, REPORT_GROUP, StoredFinding};
use tracer_analysis::merge::TraceOverview;
use tracer_analysis::model::Time;
use tracer_analysis::model::text::{printable, shorten};

const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// On each side of the finding, the view also has this fraction of its length.
const MARGIN_DIVISOR: Time = 20;
/// Browsers limit the length of an address.
const MAX_TEXT_WIDTH: usize = 300;

const RANKS_SLICES: &str = "select s.id, s.ts, s.dur, s.name from slice s \
                            join process_track t on t.id = s.track_id join process p using (upid)";
/// The rows that are pinned for a rank: the end of the title, and the condition on the slices.
///
/// The host's row has the outermost slices. In an imported capture, those are inside one range for the whole step.
const ROWS: [(&str, &str); 3] = [
    (
        "host",
        "(s.category in ('framework', 'marker', 'api') and t.name glob 'Host *' \
         and s.name not glob 'ProfilerStep#*' \
         and (s.depth = 0 or s.parent_id in (select id from slice where name glob 'ProfilerStep#*')) \
         or s.category = 'python' and s.name = 'GC')",
    ),
    ("kernels", "s.category = 'kernel'"),
    ("collectives", "s.category = 'collective'"),
];

/// What the UI shows first. With no parameters, that is the whole trace.
#[derive(Default)]
pub(super) struct View {
    parameters: Vec<(&'static str, String)>,
}

impl View {
    pub fn of(trace: &TraceOverview, finding: Option<&StoredFinding>) -> Self {
        let Some((finding, place)) = finding.and_then(|finding| Some((finding, finding.place?))) else {
            return Self::default();
        };
        let length = place.end.saturating_sub(place.start);
        let mut parameters = Vec::new();
        // The UI ignores a span that is not inside the trace.
        if let Some((first, last)) = trace.span {
            let margin = length / MARGIN_DIVISOR;
            parameters.push((
                "visStart",
                place.start.saturating_sub(margin).max(first).to_string(),
            ));
            parameters.push(("visEnd", place.end.saturating_add(margin).min(last).to_string()));
        }
        let commands = startup_commands(trace, finding, &place);
        parameters.push(("startupCommands", Value::from(commands).to_string()));
        Self { parameters }
    }

    /// What follows the address of the UI's page. A browser sends none of it to the UI's site.
    pub fn fragment(&self, trace_url: &str) -> String {
        let mut fragment = format!("#!/?url={}", utf8_percent_encode(trace_url, ENCODED));
        for (name, value) in &self.parameters {
            fragment += &format!("&{name}={}", utf8_percent_encode(value, ENCODED));
        }
        fragment
    }
}

fn startup_commands(trace: &TraceOverview, finding: &StoredFinding, place: &FindingPlace) -> Vec<Value> {
    let pin = |query: String, title: String| json!({ "id": "dev.perfetto.AddDebugSliceTrack", "args": [query, title] });
    let by_name = |action: &str, pattern: String| json!({ "id": format!("dev.perfetto.{action}TracksByRegex"), "args": [pattern, "name"] });
    let pid_of = |rank: u32| Some(trace.ranks.iter().find(|drawn| drawn.rank == rank)?.pid);

    let mut commands = vec![pin(
        finding_query(finding, place),
        format!("Finding {}", finding.number),
    )];
    commands.push(by_name("Pin", format!("^Other: {CRITICAL_PATH_TRACK}$")));
    let peer = place.peer.map(|peer| (peer, " (peer)"));
    for (rank, role) in [(place.rank, "")].into_iter().chain(peer) {
        let Some(pid) = pid_of(rank) else { continue };
        for (row, condition) in ROWS {
            let query = format!("{RANKS_SLICES} where p.pid = {pid} and {condition}");
            commands.push(pin(query, format!("rank {rank}{role}: {row}")));
        }
    }
    commands.push(by_name(
        "Expand",
        format!("^Other: {REPORT_GROUP}$|^rank +{}\\b", place.rank),
    ));
    commands
}

/// The track of the findings has all of them, and a trace may lack it. So this row is made from the finding itself.
///
/// Its text has names from the job. In hexadecimal, nothing in it can be taken for SQL.
fn finding_query(finding: &StoredFinding, place: &FindingPlace) -> String {
    let text = shorten(&printable(&finding.text), MAX_TEXT_WIDTH);
    let digits: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!(
        "select {} as ts, {} as dur, cast(x'{digits}' as text) as name",
        place.start,
        place.end.saturating_sub(place.start)
    )
}
