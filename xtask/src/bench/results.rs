//! Prints each figure as it comes, beside its target.

use std::time::Duration;

use super::statistics::Estimate;

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The figure only explains others.
    None,
}

/// What follows a number, and how many decimals it has.
#[derive(Clone, Copy)]
pub struct Unit(pub &'static str, pub usize);

pub const COUNT: Unit = Unit("", 0);
pub const RATIO: Unit = Unit("x", 3);
pub const FINE_RATIO: Unit = Unit("x", 4);
pub const SECONDS: Unit = Unit(" s", 2);
pub const MILLISECONDS: Unit = Unit(" ms", 2);
pub const MICROSECONDS: Unit = Unit(" us", 2);
pub const MEGABYTES: Unit = Unit(" MB", 1);
pub const PER_SECOND: Unit = Unit("/s", 0);

#[derive(Default)]
pub struct Report {
    met: usize,
    missed: usize,
    in_doubt: usize,
}

impl Target {
    fn admits(self, figure: f64) -> Option<bool> {
        match self {
            Self::AtMost(limit) => Some(figure <= limit),
            Self::AtLeast(limit) => Some(figure >= limit),
            Self::None => None,
        }
    }
}

impl Report {
    pub fn section(&self, title: &str) {
        println!("{title}");
    }

    /// `figures` holds one for each round. The verdict goes by their median.
    pub fn add(&mut self, what: &str, figures: impl IntoIterator<Item = f64>, unit: Unit, target: Target) {
        let (
            Estimate {
                median,
                low,
                high,
                rounds,
            },
            Unit(suffix, decimals),
        ) = (Estimate::of(figures), unit);
        let figure = format!("{median:.decimals$}{suffix}");
        let spread = match rounds {
            1 => String::new(),
            _ => format!("{low:.decimals$} to {high:.decimals$}, n={rounds}"),
        };
        let limit = match target {
            Target::AtMost(limit) => format!("<= {limit}{suffix}"),
            Target::AtLeast(limit) => format!(">= {limit}{suffix}"),
            Target::None => String::new(),
        };
        let verdict = target.admits(median).map_or("", |is_met| {
            self.count(is_met, target.admits(low) != target.admits(high))
        });
        println!(
            "{}",
            format!("  {what:<52}{figure:>11}  {spread:<28}{limit:<14}{verdict}").trim_end()
        );
    }

    fn count(&mut self, is_met: bool, is_in_doubt: bool) -> &'static str {
        *if is_met { &mut self.met } else { &mut self.missed } += 1;
        self.in_doubt += usize::from(is_in_doubt);
        match (is_met, is_in_doubt) {
            (true, false) => "met",
            (true, true) => "met, within the noise",
            (false, true) => "MISSED, within the noise",
            (false, false) => "MISSED",
        }
    }

    pub fn conclude(&self, elapsed: Duration) {
        let Self {
            met,
            missed,
            in_doubt,
        } = self;
        println!(
            "\n{met} met and {missed} missed, {in_doubt} of all these within the noise, in {} s.\n\
             A figure is the median of n rounds, with its 95% confidence interval (below n=6, its range).\n\
             Nothing ran on an NPU: MSPTI's own cost on a real device is not in these figures.",
            elapsed.as_secs()
        );
    }
}
