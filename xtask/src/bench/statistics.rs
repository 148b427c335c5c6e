//! Turns one value from each round into a median and its spread, assuming nothing about their distribution.

/// The median of some values, and how far it can be trusted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub median: f64,
    /// `low` and `high` enclose the true median with 95% confidence.
    /// With fewer than six rounds they are just the extremes.
    pub low: f64,
    pub high: f64,
    pub rounds: usize,
}

impl Estimate {
    /// # Panics
    /// If there is no value.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let rounds = sorted.len();
        let outside = values_outside(rounds);
        let median = sorted[(rounds - 1) / 2].midpoint(sorted[rounds / 2]);
        Self {
            median,
            low: sorted[outside],
            high: sorted[rounds - 1 - outside],
            rounds,
        }
    }
}

/// How many values may be left out at each end. The number that fall below the median is binomial.
fn values_outside(rounds: usize) -> usize {
    let mut chance = 0.5_f64.powi(rounds as i32);
    let mut tail = chance;
    for outside in 0..rounds / 2 {
        chance *= (rounds - outside) as f64 / (outside + 1) as f64;
        tail += chance;
        if tail > 0.025 {
            return outside;
        }
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_those_of_the_sign_test() {
        let ranks = |rounds| {
            let Estimate {
                low, median, high, ..
            } = Estimate::of((1..=rounds).rev().map(f64::from));
            (low, median, high)
        };
        assert_eq!(ranks(1), (1.0, 1.0, 1.0));
        assert_eq!(ranks(8), (1.0, 4.5, 8.0));
        assert_eq!(ranks(9), (2.0, 5.0, 8.0));
        assert_eq!(ranks(20), (6.0, 10.5, 15.0));
    }
}
