//! The chip that a rank runs on, and its peak rate of arithmetic.

use serde::{Deserialize, Serialize};

/// The FLOPs of one cube core in one cycle, with 16-bit floats: a product of two 16 by 16 matrices.
const FLOPS_PER_CYCLE: f64 = 8192.0;

/// How the names of some chips begin after `Ascend`, with their cube cores and their clock in MHz.
///
/// A bare `910B` is left out. It is a chip of the first generation, but the profiler's database also uses it for the
/// whole family from 910B1 to 910B4.
const MODELS: [(&[&str], u32, u32); 9] = [
    (&["910B1", "910_9391", "910_9392"], 24, 1850),
    (&["910B2", "910_9381", "910_9382"], 24, 1800),
    (&["910B3", "910_9372"], 20, 1800),
    (&["910B4", "910_9362", "910_9363"], 20, 1500),
    (&["910A"], 32, 1000),
    (&["310P3"], 8, 1060),
    (&["950DT_957", "950PR_957"], 28, 1650),
    (&["950DT_958", "950PR_958"], 32, 1650),
    (&["950DT_959", "950PR_959"], 36, 1800),
];

/// What a capture says about a rank's chip.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Chip {
    /// The name of the SoC, such as `Ascend910B3`.
    pub name: Option<String>,
    /// The number of its cube cores.
    pub cores: Option<u32>,
    /// Their full clock rate.
    pub megahertz: Option<u32>,
}

/// The cube cores of one device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CubeCores {
    /// Their number.
    pub cores: u32,
    /// Their full clock rate.
    pub megahertz: u32,
}

impl Chip {
    /// Whether nothing is known.
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// Fills in what is not known from another description of the same chip.
    pub fn merged(self, other: Self) -> Self {
        Self {
            name: self.name.or(other.name),
            cores: self.cores.or(other.cores),
            megahertz: self.megahertz.or(other.megahertz),
        }
    }

    /// The cores and the clock. What was recorded is preferred to the name, because one model has several clock rates.
    pub fn cube_cores(&self) -> Option<CubeCores> {
        let name = self.name.as_deref().unwrap_or_default();
        let name = name.trim_start_matches("Ascend");
        let model = MODELS
            .iter()
            .find(|(starts, ..)| starts.iter().any(|start| name.starts_with(start)));
        let recorded = |number: Option<u32>| number.filter(|number| *number > 0);
        Some(CubeCores {
            cores: recorded(self.cores).or(model.map(|(_, cores, _)| *cores))?,
            megahertz: recorded(self.megahertz).or(model.map(|(.., megahertz)| *megahertz))?,
        })
    }
}

impl CubeCores {
    /// The peak in FLOP/s, with 16-bit floats.
    pub fn peak(self) -> f64 {
        f64::from(self.cores) * f64::from(self.megahertz) * 1e6 * FLOPS_PER_CYCLE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn teraflops(name: &str, cores: Option<u32>, megahertz: Option<u32>) -> Option<f64> {
        let chip = Chip {
            name: Some(name.into()),
            cores,
            megahertz,
        };
        Some((chip.cube_cores()?.peak() / 1e11).round() / 10.0)
    }

    #[test]
    fn the_peak_comes_from_what_was_recorded_or_else_from_the_name() {
        assert_eq!(teraflops("Ascend910B2C", None, None), Some(353.9));
        assert_eq!(teraflops("910B3", Some(0), None), Some(294.9));
        assert_eq!(teraflops("Ascend910B4", None, Some(1650)), Some(270.3));
        assert_eq!(teraflops("", Some(32), Some(1000)), Some(262.1));
        assert_eq!(teraflops("Ascend910B", None, Some(1800)), None);
    }
}
