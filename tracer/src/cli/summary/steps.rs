//! The table of a rank's steps.

use crate::analysis::Breakdown;
use crate::timeline::Time;
use crate::timeline::quantity::time;

pub fn head(label: &str, duration: &str) -> String {
    format!("{label:<11}{duration:>11}{:>18}{:>20}{:>18}", "computing", "exposed comm.", "idle")
}

pub fn table(units: &[Breakdown]) -> Vec<String> {
    let label = |unit: &Breakdown| {
        let marks = [
            (unit.partial, " (part)"),
            (unit.skipped, " (skip)"),
            (unit.phases.evaluation.is_some(), " (eval)"),
            (unit.phases.checkpoint.is_some(), " (save)"),
        ];
        let mark = marks.into_iter().find(|it| it.0).map_or("", |it| it.1);
        unit.step.map_or_else(|| "no step".into(), |step| format!("{step}{mark}"))
    };
    let mut rows: Vec<String> = units.iter().map(|unit| row(&label(unit), unit)).collect();
    super::elide(&mut rows);
    rows.insert(0, head("step", "duration"));
    let label = match units.iter().filter_map(Breakdown::whole_step).count() {
        3.. => Some("mean"),
        0 if units.len() > 1 => Some("total"),
        _ => None,
    };
    rows.extend(label.zip(Breakdown::mean(units)).map(|(label, unit)| row(label, &unit)));
    rows
}

/// Shares are of the device's time, which the three figures add up to. With records missing, there are none.
pub fn row(label: &str, unit: &Breakdown) -> String {
    let figures = [unit.computing, unit.exposed_communication, unit.idle];
    let whole = figures.into_iter().sum::<Option<Time>>().filter(|whole| *whole > 0);
    let [computing, communication, idle] = figures.map(|figure| match (figure, whole) {
        (None, _) => "unknown".into(),
        (Some(figure), Some(whole)) => {
            format!("{} {:>3.0}%", time(figure), 100.0 * figure as f64 / whole as f64)
        }
        (Some(figure), None) if unit.missing_device_records > 0 => format!("about {}", time(figure)),
        (Some(figure), None) => format!("{}     ", time(figure)),
    });
    format!("{label:<11}{:>11}{computing:>18}{communication:>20}{idle:>18}", time(unit.duration))
}
