//! Gives each row of a rank's sheet its values.

use tracer_analysis::model::Name;
use tracer_analysis::model::metrics::TensorRow;

use super::Measures;
use crate::sources::bridge::{Head, Sheet};

const BINS: usize = 30;

pub fn double(digits: &[u8]) -> Option<f64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16)
        .ok()
        .map(|it| f64::from_bits(it.swap_bytes()))
}

/// Such a row is sent only if it is not finite, to tell where that began. It is in no table.
fn is_check(kind: &str) -> bool {
    ["backward", "loss"].contains(&kind)
}

/// `None` if it is damaged. The norm is among the columns even where it was not asked for.
pub fn read(sheet: &mut Sheet) -> Option<Vec<TensorRow>> {
    let (ops, rows) = (&sheet.ops, std::mem::take(&mut sheet.rows));
    let mut values = sheet.values.as_bytes().chunks_exact(16).map(double);
    let named = |names: &[&str]| names.iter().map(|it| Name::new(it)).collect::<Vec<Name>>();
    let bins: Vec<Name> = (0..BINS).map(|bin| format!("bin_{bin}").into()).collect();
    let row = |(kind, stage, name, micro_step, shape, data_type): Head| {
        let columns = match &*kind {
            "attention_hook" => named(&["entropy", "softmax_max"]),
            "linear_hook" => named(&["sr", "kernel_norm"]),
            "mg_direction" => named(&["mg_direction"]),
            "update" | "ratio" => bins.clone(),
            kind if is_check(kind) => named(&["norm"]),
            _ => ops.clone(),
        };
        let values = columns
            .iter()
            .map(|_| values.next().flatten())
            .collect::<Option<_>>()?;
        // It becomes a part of a file's name.
        kind.bytes()
            .all(|it| it.is_ascii_lowercase() || it == b'_')
            .then_some(())?;
        Some(TensorRow {
            kind,
            stage,
            name,
            micro_step,
            shape,
            data_type,
            columns,
            values,
        })
    };
    rows.into_iter().map(row).collect()
}

/// Leaves what was asked for, in the order in which it was.
pub fn trim(rows: &mut Vec<TensorRow>, wanted: &Measures) {
    rows.retain(|it| match &*it.kind {
        "actv" => wanted.forward,
        "actv_grad" => wanted.backward,
        kind => !is_check(kind),
    });
    if !wanted.micro_batches {
        // An earlier micro-batch is sent if it is not finite.
        let mut seen = foldhash::HashSet::default();
        rows.reverse();
        rows.retain(|it| &*it.kind != "grad_unreduced" || seen.insert((it.stage, it.name.clone())));
        rows.reverse();
        rows.iter_mut()
            .filter(|it| &*it.kind == "grad_unreduced")
            .for_each(|it| it.micro_step = None);
    }
    for row in rows
        .iter_mut()
        .filter(|it| it.columns.first().is_some_and(|it| &**it == "norm"))
    {
        let places = wanted
            .ops
            .iter()
            .filter_map(|op| row.columns.iter().position(|it| **it == **op));
        (row.columns, row.values) = places.map(|at| (row.columns[at].clone(), row.values[at])).unzip();
    }
}
