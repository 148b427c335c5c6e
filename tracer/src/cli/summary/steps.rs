//! The table of a rank's steps.

use crate::analysis::Breakdown;
use crate::cli::quantities::time;
use crate::timeline::Time;

pub fn head(label: &str, duration: &str) -> String {
    format!("{label:<11}{duration:>11}{:>18}{:>20}{:>18}", "computing", "exposed comm.", "idle")
}

pub fn table(units: &[Breakdown]) -> Vec<String> {
    let label = |unit: &Breakdown| {
        let mark = if unit.partial { " (part)" } else { "" };
        unit.step.map_or_else(|| "no step".into(), |step| format!("{step}{mark}"))
    };
    let mut rows: Vec<String> = units.iter().map(|unit| row(&label(unit), unit)).collect();
    super::elide(&mut rows);
    rows.insert(0, head("step", "duration"));
    let label = match whole_steps(units).len() {
        3.. => Some("mean"),
        0 if units.len() > 1 => Some("total"),
        _ => None,
    };
    rows.extend(label.zip(typical(units)).map(|(label, unit)| row(label, &unit)));
    rows
}

fn whole_steps(units: &[Breakdown]) -> Vec<&Breakdown> {
    units.iter().filter(|unit| unit.step.is_some() && !unit.partial).collect()
}

/// The mean of the whole steps, or with none, the total.
pub fn typical(units: &[Breakdown]) -> Option<Breakdown> {
    match whole_steps(units) {
        steps if !steps.is_empty() => Some(combine(&steps, steps.len())),
        _ => (!units.is_empty()).then(|| combine(&units.iter().collect::<Vec<_>>(), 1)),
    }
}

/// The sum of each figure over `divisor`, unknown if any part is.
fn combine(units: &[&Breakdown], divisor: usize) -> Breakdown {
    let over = |figure: fn(&Breakdown) -> Option<Time>| {
        units.iter().map(|unit| figure(unit)).sum::<Option<Time>>().map(|sum| sum / divisor as Time)
    };
    Breakdown {
        duration: over(|unit| Some(unit.duration)).unwrap_or(0),
        computing: over(|unit| unit.computing),
        exposed_communication: over(|unit| unit.exposed_communication),
        idle: over(|unit| unit.idle),
        missing_device_records: units.iter().map(|unit| unit.missing_device_records).sum(),
        ..Breakdown::default()
    }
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
