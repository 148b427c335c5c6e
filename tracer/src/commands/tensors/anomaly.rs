//! One value that broke a rule, and how it is told.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;
use tracer_analysis::model::text::shorten;
use tracer_analysis::model::{Name, RangeSet};

#[derive(Clone, Debug, Serialize)]
pub struct Anomaly {
    /// `NaN`, `infinity`, `limit` or `turbulence`.
    pub rule: &'static str,
    /// Where it was seen.
    pub rank: u32,
    /// It is the result of a reduction or a transfer, so any rank may have made it.
    pub from_any_rank: bool,
    pub step: u64,
    pub micro_step: Option<u32>,
    pub pp_stage: u32,
    pub vpp_stage: u32,
    /// The row's kind and name.
    pub kind: Name,
    pub name: Name,
    /// With the layer's number in the whole model, where its stage numbers it otherwise.
    pub name_in_model: Name,
    /// `forward`, `backward` or `optimizer`.
    pub phase: &'static str,
    pub statistic: Name,
    /// As text, since JSON has no NaN.
    pub value: String,
    pub history: Option<f64>,
    /// Its place among its rank's rows of the step.
    pub call_id: usize,
    #[serde(skip)]
    pub is_in_pipeline: bool,
    /// The ranks whose first is at this very place. Nothing tells which of them made it.
    #[serde(skip)]
    pub ranks: BTreeSet<u32>,
    #[serde(skip)]
    pub(super) order: Order,
}

/// Micro-batch, phase, stages, whether it only came in from elsewhere, and the place.
pub type Order = (u32, u8, [i64; 2], bool, usize);

/// The module's name, and whether the tensor is one of its inputs.
pub fn split(name: &str) -> (&str, Option<bool>) {
    match name.rsplit_once('.') {
        Some((module, side)) if side.starts_with("input") => (module, Some(true)),
        Some((module, side)) if side.starts_with("output") => (module, Some(false)),
        _ => (name, None),
    }
}

impl Anomaly {
    pub fn is_not_finite(&self) -> bool {
        ["NaN", "infinity"].contains(&self.rule)
    }

    pub fn is_at_the_place_of(&self, other: &Self) -> bool {
        (self.step, self.micro_step, self.pp_stage, &self.kind, &self.name)
            == (
                other.step,
                other.micro_step,
                other.pp_stage,
                &other.kind,
                &other.name,
            )
    }

    /// The earliest is the least.
    pub(super) fn precedence(&self) -> (u64, Order, Reverse<u64>, u32) {
        let strength = self
            .history
            .zip(self.value.parse::<f64>().ok())
            .map_or(0, |(history, value)| (1e3 * value.abs() / history) as u64);
        (self.step, self.order, Reverse(strength), self.rank)
    }

    /// Of a module, if the row is of one of its tensors.
    fn place<'a>(&self, name: &'a str) -> (&'a str, Option<bool>) {
        if self.kind.starts_with("actv") {
            split(name)
        } else {
            (name, None)
        }
    }

    fn what(&self) -> &str {
        match (&*self.kind, self.place(&self.name).1) {
            ("actv", Some(true)) => "its input",
            ("actv", _) => "its output",
            ("actv_grad", Some(true)) => "its input's gradient",
            ("actv_grad", _) => "its output's gradient",
            ("backward", _) => "a gradient that it made",
            ("loss", _) => "what backward starts from",
            ("grad_unreduced", _) => "gradient before reduction",
            ("grad_reduced", _) => "gradient after reduction",
            ("param_origin", _) => "weight before the update",
            ("param_updated", _) => "weight after the update",
            ("cc_pre", _) => "collective's input",
            ("cc_post", _) => "collective's output",
            (kind, _) => kind,
        }
    }
}

impl fmt::Display for Anomaly {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |number: f64| {
            if (1e-3..1e6).contains(&number.abs()) {
                format!("{number:.3}")
            } else {
                format!("{number:.3e}")
            }
        };
        let ranks: RangeSet = self
            .ranks
            .iter()
            .chain([&self.rank])
            .map(|it| u64::from(*it))
            .collect();
        let ranks = shorten(&ranks.labelled("rank"), 40);
        let (step, place, phase) = (self.step, self.place(&self.name_in_model).0, self.phase);
        let who = if self.from_any_rank {
            "rank unknown"
        } else {
            &ranks
        };
        write!(formatter, "{who}, step {step}, {place}, {phase} ({}", self.what())?;
        if let Some(batch) = self.micro_step.filter(|it| *it > 0) {
            write!(formatter, ", micro-batch {batch}")?;
        }
        if let Some(value) = self.value.parse().ok().filter(|it: &f64| it.is_finite()) {
            write!(formatter, ": {} {}", self.statistic, short(value))?;
        }
        if let Some(history) = self.history {
            write!(formatter, ", usually {}", short(history))?;
        }
        if self.from_any_rank {
            write!(formatter, "; seen on {ranks}")?;
        }
        if self.is_in_pipeline {
            write!(formatter, "; pipeline stage {}", self.pp_stage)?;
        }
        if self.name != self.name_in_model {
            write!(formatter, ", which calls it {}", self.place(&self.name).0)?;
        }
        write!(formatter, ")")
    }
}
