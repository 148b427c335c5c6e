//! The findings for a spreadsheet.

use anyhow::Result;

use super::analysed::AnalysedCapture;
use crate::model::text::{escape_formula, printable};

/// `formats::authorship` recognises our tables by this line.
const HEADER: &str = "kind,ranks,cost_us,share,text,evidence,advice";
/// Without it, Excel does not read the file as UTF-8.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// The findings as CSV, in the report's order.
pub fn csv(capture: &AnalysedCapture) -> Result<Vec<u8>> {
    let mut table = csv::Writer::from_writer(Vec::from(BYTE_ORDER_MARK));
    table.write_record(HEADER.split(','))?;
    for finding in &capture.report.findings {
        let number = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
        let mut cells = vec![
            finding.kind.to_string(),
            // A spreadsheet would take `1-3` for a date.
            format!("[{}]", finding.rank_set()),
            number(finding.cost.map(|cost| cost as f64 / 1e3)),
            number(finding.share),
        ];
        let texts = [&finding.text, &finding.evidence, &finding.advice];
        cells.extend(texts.map(|text| escape_formula(&printable(text)).into_owned()));
        table.write_record(cells)?;
    }
    Ok(table.into_inner()?)
}
