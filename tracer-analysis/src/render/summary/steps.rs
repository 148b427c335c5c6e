//! The table of a rank's steps.

use crate::analysis::{Breakdown, RankSummary};
use crate::model::Time;
use crate::model::quantity::{percent, time};

pub fn head(label: &str, duration: &str) -> String {
    format!(
        "{label:<11}{duration:>11}{:>18}{:>20}{:>18}",
        "computing", "exposed comm.", "idle"
    )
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
        unit.step
            .map_or_else(|| "no step".into(), |step| format!("{step}{mark}"))
    };
    let mut rows: Vec<String> = units.iter().map(|unit| row(&label(unit), unit)).collect();
    super::elide(&mut rows);
    rows.insert(0, head("step", "duration"));
    let label = match units.iter().filter_map(Breakdown::whole_step).count() {
        3.. => Some("mean"),
        0 if units.len() > 1 => Some("total"),
        _ => None,
    };
    rows.extend(
        label
            .zip(Breakdown::mean(units))
            .map(|(label, unit)| row(label, &unit)),
    );
    rows.extend(further_parts(&Vec::from_iter(Breakdown::mean(units))));
    rows
}

/// What else the device's time goes to in the mean of these steps, if that is a hundredth of it.
fn further_parts(steps: &[Breakdown]) -> Option<String> {
    let whole = steps
        .iter()
        .map(Breakdown::period)
        .fold(0, Time::saturating_add)
        .max(1) as f64;
    let part = |name: &str, figure: fn(&Breakdown) -> Option<Time>| {
        let sum = steps.iter().filter_map(figure).fold(0, Time::saturating_add);
        let share = Some(sum as f64 / whole).filter(|share| *share >= 0.01)?;
        Some(format!(
            "{name} {} ({})",
            time(sum / steps.len() as Time),
            percent(share)
        ))
    };
    let parts = [
        part("kernels that compute and communicate", |it| it.fused),
        part("copies", |it| it.copying),
    ];
    let told = parts
        .into_iter()
        .flatten()
        .reduce(|all, next| format!("{all}, {next}"))?;
    Some(format!("Also on the device: {told}."))
}

/// The same for the mean rank.
pub fn further_parts_of(ranks: &[RankSummary]) -> Option<String> {
    further_parts(&Vec::from_iter(ranks.iter().filter_map(|it| it.summary.mean())))
}

/// Shares are of the device's time, which the three figures and the further parts add up to. With records missing, there are none.
pub fn row(label: &str, unit: &Breakdown) -> String {
    let figures = [unit.computing, unit.exposed_communication, unit.idle];
    let whole = unit.on_device().filter(|whole| *whole > 0);
    let [computing, communication, idle] = figures.map(|figure| match (figure, whole) {
        (None, _) => "unknown".into(),
        (Some(figure), Some(whole)) => {
            format!("{} {:>3.0}%", time(figure), 100.0 * figure as f64 / whole as f64)
        }
        (Some(figure), None) if unit.missing_device_records > 0 => format!("about {}", time(figure)),
        (Some(figure), None) => format!("{}     ", time(figure)),
    });
    format!(
        "{label:<11}{:>11}{computing:>18}{communication:>20}{idle:>18}",
        time(unit.duration)
    )
}
