//! Judges how well a kernel uses the units of its core, which the vendor calls pipes.
//!
//! A kernel is as fast as it can be if one unit reaches its target. The targets are those of the vendor's advisor.

use crate::model::{Args, Name, key, name};

/// The units of an AI Core, for each of which a capture may have the share of time for which it worked.
#[derive(Clone, Copy, PartialEq)]
pub enum Pipe {
    Mac,
    CubeMte2,
    Fixpipe,
    Vector,
    VectorMte2,
    Mte3,
    /// A unit that has no target.
    Other,
}

/// The share of a kernel's time for which each unit worked.
#[derive(Default)]
pub struct PipeUse {
    ratios: [f64; Pipe::Other as usize + 1],
}

impl Pipe {
    /// The unit that a column such as `aicmacratio` is about. The name is in lower case, and has no `_`.
    pub fn of_column(key: &str) -> Option<Self> {
        let unit = key.trim_start_matches("aic").trim_start_matches("aiv");
        Some(match unit.strip_suffix("ratio")? {
            "mac" => Self::Mac,
            "mte2" if key.starts_with("aiv") => Self::VectorMte2,
            "mte2" => Self::CubeMte2,
            "fixpipe" => Self::Fixpipe,
            "vec" => Self::Vector,
            "mte3" => Self::Mte3,
            "scalar" | "mte1" => Self::Other,
            _ => return None,
        })
    }
}

impl PipeUse {
    pub fn add(&mut self, pipe: Pipe, ratio: f64) {
        let highest = &mut self.ratios[pipe as usize];
        *highest = highest.max(ratio);
    }

    /// Adds the busiest unit's share, and the unit that comes nearest to its target. It adds nothing if none worked.
    pub fn describe(&self, op_type: &str, args: &mut Args) {
        let busiest = self.ratios.into_iter().fold(0.0, f64::max);
        let attained = |(ratio, target, _): &(f64, f64, Name)| ratio / target;
        let nearest = self
            .targets(op_type)
            .into_iter()
            .max_by(|first, second| attained(first).total_cmp(&attained(second)));
        if let Some(nearest) = nearest.filter(|_| busiest > 0.0) {
            let permille = |share: f64| (1e3 * share).round() as i64;
            args.push((key::PIPE_PERMILLE, permille(busiest).into()));
            args.push((key::PIPE_TARGET_PERMILLE, permille(attained(&nearest)).into()));
            args.push((key::PIPE, nearest.2.into()));
        }
    }

    /// The use, the target and the name of each unit that may bound this kind of kernel.
    fn targets(&self, op_type: &str) -> [(f64, f64, Name); 4] {
        let [mac, cube_mte2, fixpipe, vector, vector_mte2, mte3, _] = self.ratios;
        // The first generation has one kind of core, and so one column for this unit.
        let mte2 = cube_mte2.max(vector_mte2);
        if mac == 0.0 {
            return [
                (vector, 0.7, name!("vec")),
                (mte2, 0.7, name!("mte2")),
                (mte3, 0.7, name!("mte3")),
                (vector + mte2 + mte3, 0.9, name!("vec+mte2+mte3")),
            ];
        }
        let mte2_target = if op_type.contains("Attention") { 0.8 } else { 0.95 };
        [
            (mac, 0.8, name!("mac")),
            (mte2, mte2_target, name!("mte2")),
            (fixpipe, 0.75, name!("fixpipe")),
            (vector, 0.75, name!("vec")),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Value;

    fn nearest(op_type: &str, ratios: &[(&str, f64)]) -> [Value; 2] {
        let mut pipes = PipeUse::default();
        for (column, ratio) in ratios {
            pipes.add(Pipe::of_column(column).unwrap(), *ratio);
        }
        let mut args = Args::new();
        pipes.describe(op_type, &mut args);
        [args[2].1.clone(), args[1].1.clone()]
    }

    #[test]
    fn each_kind_of_kernel_has_its_own_targets() {
        let expected = |pipe: &str, permille: i64| [Name::new(pipe).into(), permille.into()];
        let loading = [("aicmacratio", 0.4), ("aicmte2ratio", 0.8)];
        assert_eq!(nearest("MatMulV3", &loading), expected("mte2", 842));
        assert_eq!(nearest("FlashAttentionScore", &loading), expected("mte2", 1000));
        assert_eq!(nearest("Add", &[("aivmte2ratio", 0.7)]), expected("mte2", 1000));
        assert_eq!(
            nearest("Add", &[("aivscalarratio", 0.9), ("aivvecratio", 0.35)]),
            expected("vec", 500)
        );
    }
}
