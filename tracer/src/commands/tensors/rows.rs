//! Decodes the table that a rank sends into rows with named values.

use foldhash::HashSet;
use tracer_analysis::model::Name;
use tracer_analysis::model::metrics::TensorRow;

use super::settings::Measurements;
use crate::sources::bridge::StepTable;
use tracer_analysis::analysis::tensors::row_kind::{self, BIN_PREFIX, NORM};

/// As in tracer-agent/python/table.py.
const HISTOGRAM_BINS: usize = 30;
const HEX_DIGITS_PER_DOUBLE: usize = 16;

/// Decodes a double from its little-endian bytes in hexadecimal.
pub fn decode_double(digits: &[u8]) -> Option<f64> {
    let digits = str::from_utf8(digits).ok()?;
    let bits = u64::from_str_radix(digits, 16).ok()?;
    Some(f64::from_bits(bits.swap_bytes()))
}

/// Takes the rows out of the table, or returns `None` if it is damaged. They have a norm even if none was asked for.
pub fn take_rows(table: &mut StepTable) -> Option<Vec<TensorRow>> {
    let headers = std::mem::take(&mut table.rows);
    let mut encoded_values = table.values.as_bytes().chunks_exact(HEX_DIGITS_PER_DOUBLE);
    let bins: Vec<Name> = (0..HISTOGRAM_BINS)
        .map(|bin| format!("{BIN_PREFIX}{bin}").into())
        .collect();

    let mut rows = Vec::with_capacity(headers.len());
    for header in headers {
        if !is_safe_in_file_name(&header.kind) {
            return None;
        }
        let columns = columns_of(&header.kind, &table.ops, &bins);
        let values = columns.iter().map(|_| decode_double(encoded_values.next()?));
        let values = values.collect::<Option<_>>()?;
        rows.push(TensorRow {
            kind: header.kind,
            stage: header.virtual_stage,
            name: header.name,
            micro_step: header.micro_step,
            shape: header.shape,
            data_type: header.data_type,
            columns,
            values,
        });
    }
    Some(rows)
}

/// The kind comes from the job, and becomes a part of the name of a CSV file.
fn is_safe_in_file_name(kind: &str) -> bool {
    kind.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
}

fn columns_of(kind: &str, statistics: &[Name], bins: &[Name]) -> Vec<Name> {
    match kind {
        row_kind::ATTENTION => vec!["entropy".into(), "softmax_max".into()],
        row_kind::LINEAR => vec!["sr".into(), "kernel_norm".into()],
        row_kind::DIRECTION => vec!["mg_direction".into()],
        row_kind::UPDATE | row_kind::RATIO => bins.to_vec(),
        kind if row_kind::is_check(kind) => vec![NORM.into()],
        _ => statistics.to_vec(),
    }
}

/// Removes the rows and columns that were sent only for the alerts, and puts the columns in the wanted order.
pub fn keep_wanted(rows: &mut Vec<TensorRow>, wanted: &Measurements) {
    rows.retain(|row| match &*row.kind {
        row_kind::ACTIVATION => wanted.forward,
        row_kind::ACTIVATION_GRADIENT => wanted.backward,
        kind => !row_kind::is_check(kind),
    });
    if !wanted.micro_batches {
        keep_last_micro_batch(rows);
    }
    for row in rows {
        let has_chosen_statistics = row.columns.first().is_some_and(|column| &**column == NORM);
        if has_chosen_statistics {
            keep_columns(row, &wanted.ops);
        }
    }
}

/// The gradient after an earlier micro-batch is sent too, if it is not finite.
fn keep_last_micro_batch(rows: &mut Vec<TensorRow>) {
    let mut seen = HashSet::default();
    rows.reverse();
    rows.retain_mut(|row| {
        if &*row.kind != row_kind::UNREDUCED_GRADIENT {
            return true;
        }
        row.micro_step = None;
        seen.insert((row.stage, row.name.clone()))
    });
    rows.reverse();
}

fn keep_columns(row: &mut TensorRow, wanted: &[String]) {
    let mut columns = Vec::new();
    let mut values = Vec::new();
    for statistic in wanted {
        if let Some(index) = row.columns.iter().position(|column| **column == **statistic) {
            columns.push(row.columns[index].clone());
            values.push(row.values[index]);
        }
    }
    row.columns = columns;
    row.values = values;
}
