//! The columns of the kernel table that give a cube kernel's FLOPs, and the chip's cores and clock.

use super::chip::CoreUse;
use super::csv_table::CsvTable;
use super::kernel_flops::{CubeKernel, TensorList};
use crate::model::{Category, Chip, Slice, kernels, key};

/// Where a table has each of these columns. It may lack any of them.
pub struct CubeColumns {
    inputs: TensorColumns,
    outputs: TensorColumns,
    blocks: Option<usize>,
    cycles: Option<usize>,
    core_time: Option<usize>,
}

struct TensorColumns {
    shapes: Option<usize>,
    formats: Option<usize>,
}

impl CubeColumns {
    pub fn find(table: &CsvTable) -> Self {
        let tensors = |shapes, formats| TensorColumns {
            shapes: table.column(&[shapes]),
            formats: table.column(&[formats]),
        };
        Self {
            inputs: tensors("inputshapes", "inputformats"),
            outputs: tensors("outputshapes", "outputformats"),
            blocks: table.column(&["blockdim", "blocknum"]),
            cycles: table.column(&["aictotalcycles", "totalcycles"]),
            core_time: table.column(&["aicoretimeus"]),
        }
    }

    /// Adds what the table's current row says to its slice and to the chip.
    pub fn read_row(&self, table: &CsvTable, slice: &mut Slice, chip: &mut Chip) {
        let op_type = kernels::op_type(slice);
        let Some(kind) = CubeKernel::of(op_type).filter(|_| slice.category == Category::Kernel) else {
            return;
        };
        let core_use = CoreUse {
            blocks: table.integer(self.blocks),
            cycles: table.number(self.cycles),
            microseconds: table.number(self.core_time),
        };
        core_use.store_in(op_type, chip);
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|columns| TensorList {
            shapes: table.text(columns.shapes),
            formats: table.text(columns.formats),
        });
        if let Some(flops) = kind.count(inputs, outputs) {
            slice.set(key::FLOPS, flops);
        }
    }
}
