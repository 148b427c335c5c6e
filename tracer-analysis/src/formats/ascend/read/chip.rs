//! What a capture says about its chip.
//!
//! `info.json` states the cores and the clock, but the profiler often deletes that file. A large matrix product shows
//! the same: it has a block for each cube core, and counts the cycles of all of them.

use serde_json::Value;

use super::rank_facts::json_integer;
use crate::model::Chip;

/// The numbers of cube cores of the chips that train. Any other number of blocks says nothing about the chip.
const CORE_COUNTS: [u32; 6] = [20, 24, 28, 30, 32, 36];
/// A shorter time has too few digits to give the clock rate.
const MIN_MICROSECONDS: f64 = 10.0;

/// What the profiler records about the cores that ran one kernel.
#[derive(Default)]
pub struct CoreUse {
    pub blocks: Option<u32>,
    /// The sum over all cores.
    pub cycles: Option<f64>,
    /// The time of one core.
    pub microseconds: Option<f64>,
}

/// Takes in `info.json.N`, which is preferred to what the kernels show.
pub fn store_device_info(info: &Value, chip: &mut Chip) {
    let device = &info["DeviceInfo"][0];
    let positive = |name: &str| json_integer(&device[name]).filter(|number| *number > 0);
    chip.cores = positive("ai_core_num").or(chip.cores);
    chip.megahertz = positive("aic_frequency").or(chip.megahertz);
}

impl CoreUse {
    /// Takes in a kernel, if it is a plain matrix product with at least as many blocks as any before it.
    pub fn store_in(&self, op_type: &str, chip: &mut Chip) {
        let Some(blocks) = self.blocks else { return };
        if !op_type.starts_with("MatMul") || !CORE_COUNTS.contains(&blocks) || Some(blocks) < chip.cores {
            return;
        }
        if chip.cores.replace(blocks) != Some(blocks) {
            chip.megahertz = None;
        }
        if let Some(cycles) = self.cycles
            && let Some(microseconds) = self.microseconds.filter(|time| *time >= MIN_MICROSECONDS)
        {
            let megahertz = (cycles / microseconds / f64::from(blocks)).round() as u32;
            chip.megahertz = chip.megahertz.max(Some(megahertz));
        }
    }
}
