//! Asks Google's trace processor what it makes of a trace.
//!
//! Most mistakes in a trace leave its error counters clean, so every slice and arrow is compared as well.

use std::path::Path;
use std::process::Command;

use super::model::Trace;
use super::slice::Slice;
use crate::settings;

/// Gives one line for each error, slice, counter value and arrow. Names are in hexadecimal, which CSV leaves alone.
const QUERY: &str = "
    select printf('error %s %d', name, value) from stats where value > 0 and severity != 'info'
    union all
    select printf('slice %d %d %s %s', ts, dur, category, hex(name)) from slice
    union all
    select printf('counter %d %s %d', ts, hex(name), round(value * 1000))
    from counter join counter_track on counter_track.id = track_id
    union all
    select printf('arrow %d %d %s to %d %d %s', a.ts, a.dur, a.category, b.ts, b.dur, b.category)
    from flow join slice a on a.id = slice_out join slice b on b.id = slice_in";

/// Asserts that the trace processor reports no error, and finds the same slices, arrows and counter values as
/// `trace`.
#[track_caller]
pub fn assert_agrees(path: &Path, trace: &Trace) {
    let mut command = Command::new(settings::tool("trace_processor_shell"));
    let output = command
        .arg("query")
        .arg(path)
        .arg(QUERY)
        .output()
        .expect("the trace processor runs");
    assert!(
        output.status.success(),
        "the trace does not load: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let text = String::from_utf8_lossy(&output.stdout);
    let rows = text.lines().map(|line| line.trim_matches('"'));
    let mut reference: Vec<&str> = rows
        .filter(|row| {
            ["error ", "slice ", "counter ", "arrow "]
                .iter()
                .any(|kind| row.starts_with(kind))
        })
        .collect();
    let errors: Vec<_> = reference.iter().filter(|row| row.starts_with("error ")).collect();
    assert!(errors.is_empty(), "the trace processor reports {errors:?}");

    let describe = |slice: &Slice| format!("{} {} {}", slice.start, slice.duration(), slice.category);
    let hex = |name: &str| name.bytes().map(|byte| format!("{byte:02X}")).collect::<String>();
    let slices = trace
        .slices
        .iter()
        .map(|slice| format!("slice {} {}", describe(slice), hex(&slice.name)));
    let arrows = trace
        .arrows()
        .map(|(from, to)| format!("arrow {} to {}", describe(from), describe(to)));
    let values = trace
        .counters
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |sample| (name, sample)));
    let values =
        values.map(|(name, (time, value))| format!("counter {time} {} {}", hex(name), (value * 1e3).round()));
    let mut ours: Vec<String> = slices.chain(arrows).chain(values).collect();
    ours.sort();
    reference.sort();
    for (our_row, reference_row) in ours.iter().zip(&reference) {
        assert_eq!(
            our_row, reference_row,
            "the trace processor reads the trace differently"
        );
    }
    assert_eq!(
        ours.len(),
        reference.len(),
        "the trace processor finds another number of slices and arrows"
    );
}
