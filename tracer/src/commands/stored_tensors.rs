//! `report` on a `monitor_output` folder: orders the recorded anomalies, and runs the alert rules over the statistics.

use std::path::PathBuf;

use anyhow::Result;
use tracer_analysis::analysis::tensors::{AlertRule, TensorHealth};
use tracer_analysis::formats::monitor_output::{MonitorOutput, TensorSelection};
use tracer_analysis::merge::Inputs;
use tracer_analysis::model::CaptureOutcome;

/// Returns the statistics at these paths. Captures that lie beside them go first, unless tensors `are_asked_for`.
pub fn find(paths: &[PathBuf], are_asked_for: bool) -> Option<MonitorOutput> {
    MonitorOutput::find(paths).filter(|_| are_asked_for || Inputs::find(paths, None).is_err())
}

/// NaN and infinity are looked for without any rule.
pub fn check(
    stored: &MonitorOutput,
    selection: &TensorSelection,
    rules: Vec<AlertRule>,
) -> Result<(TensorHealth, CaptureOutcome)> {
    let mut outcome = CaptureOutcome::default();
    let recorded = stored.recorded_anomalies(selection, &mut outcome.notices);
    let mut health = TensorHealth::new(rules, recorded, stored.rank_count());
    let notices = stored.read_steps(selection, |step| {
        health.add(step);
        Ok(())
    })?;
    health.drop_false_alarms();
    outcome.notices.extend(notices);
    Ok((health, outcome))
}
