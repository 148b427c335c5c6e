//! Prints each metric as it is measured, beside its target.

use std::time::Duration;

use super::statistics::Estimate;

/// The limit that a metric should keep.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The metric only explains others.
    None,
}

/// How a metric is printed.
#[derive(Clone, Copy)]
pub struct Unit {
    suffix: &'static str,
    decimals: usize,
}

pub const COUNT: Unit = Unit::new("", 0);
pub const RATIO: Unit = Unit::new("x", 3);
pub const FINE_RATIO: Unit = Unit::new("x", 4);
pub const SECONDS: Unit = Unit::new(" s", 2);
pub const MILLISECONDS: Unit = Unit::new(" ms", 2);
pub const MICROSECONDS: Unit = Unit::new(" us", 2);
pub const MEGABYTES: Unit = Unit::new(" MB", 1);
pub const MEGABYTES_PER_SECOND: Unit = Unit::new(" MB/s", 0);
pub const PER_SECOND: Unit = Unit::new("/s", 0);

/// The printer of the results, which counts the targets that were met and missed.
#[derive(Default)]
pub struct Results {
    met: usize,
    missed: usize,
    /// The targets, met or missed, that lie inside their metric's confidence interval.
    within_noise: usize,
}

impl Unit {
    pub const fn new(suffix: &'static str, decimals: usize) -> Self {
        Self { suffix, decimals }
    }
}

impl Target {
    fn is_met_by(self, value: f64) -> Option<bool> {
        match self {
            Self::AtMost(limit) => Some(value <= limit),
            Self::AtLeast(limit) => Some(value >= limit),
            Self::None => None,
        }
    }
}

impl Results {
    pub fn section(&self, title: &str) {
        println!("{title}");
    }

    /// Prints one metric. `values` holds one value for each round, and their median is compared with the target.
    pub fn add(&mut self, label: &str, values: impl IntoIterator<Item = f64>, unit: Unit, target: Target) {
        let estimate = Estimate::of(values);
        let Estimate {
            median,
            low,
            high,
            rounds,
        } = estimate;
        let Unit { suffix, decimals } = unit;
        let value = format!("{median:.decimals$}{suffix}");
        let spread = match rounds {
            1 => String::new(),
            _ => format!("{low:.decimals$} to {high:.decimals$}, n={rounds}"),
        };
        let limit = match target {
            Target::AtMost(limit) => format!("<= {limit}{suffix}"),
            Target::AtLeast(limit) => format!(">= {limit}{suffix}"),
            Target::None => String::new(),
        };
        let verdict = self.judge(estimate, target);
        let line = format!("  {label:<52}{value:>11}  {spread:<28}{limit:<14}{verdict}");
        println!("{}", line.trim_end());
    }

    /// Counts the target as met or missed, and returns the words for that.
    fn judge(&mut self, estimate: Estimate, target: Target) -> &'static str {
        let Some(is_met) = target.is_met_by(estimate.median) else {
            return "";
        };
        let is_within_noise = target.is_met_by(estimate.low) != target.is_met_by(estimate.high);
        if is_met {
            self.met += 1;
        } else {
            self.missed += 1;
        }
        self.within_noise += usize::from(is_within_noise);
        match (is_met, is_within_noise) {
            (true, false) => "met",
            (true, true) => "met, within the noise",
            (false, true) => "MISSED, within the noise",
            (false, false) => "MISSED",
        }
    }

    pub fn print_totals(&self, elapsed: Duration) {
        let Self {
            met,
            missed,
            within_noise,
        } = self;
        println!(
            "\n{met} met and {missed} missed, {within_noise} of all these within the noise, in {} s.\n\
             A figure is the median of n rounds, with its 95% confidence interval (below n=6, its range).\n\
             Nothing ran on an NPU: MSPTI's own cost on a real device is not in these figures.",
            elapsed.as_secs()
        );
    }
}
