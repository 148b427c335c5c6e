//! A comparison for a spreadsheet.

use anyhow::Result;

use super::compared::ComparedCaptures;
use crate::analysis::Section;
use crate::model::text::{escape_formula, printable};

/// `formats::authorship` recognises our tables by this line.
const HEADER: &str = "section,name,unit,a,b,change,a_count,b_count";

/// Every change of every section, as CSV.
pub fn csv(compared: &ComparedCaptures) -> Result<Vec<u8>> {
    let comparison = &compared.comparison;
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(HEADER.split(','))?;
    let sections = comparison.sections.iter();
    let changes = sections.flat_map(|(section, changes)| changes.iter().map(|change| (*section, change)));
    for (section, change) in [(Section::Breakdown, &comparison.step)]
        .into_iter()
        .chain(changes)
    {
        let (unit, divisor) = if section == Section::Memory {
            ("bytes", 1.0)
        } else {
            ("us", 1e3)
        };
        let cell = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
        let mut cells = vec![
            section.to_string(),
            escape_formula(&printable(&change.name)).into(),
            unit.into(),
        ];
        let [a, b] = change.values;
        cells.extend(
            [a, b, change.difference()].map(|value| cell(value.map(|value| value.round() / divisor))),
        );
        cells.extend([0, 1].map(|side| cell(change.counts.map(|counts| counts[side]))));
        table.write_record(cells)?;
    }
    Ok(table.into_inner()?)
}
