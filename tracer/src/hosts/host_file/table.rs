//! Host files that are tables with a header, as a spreadsheet saves them.

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::Diagnostic;

use super::list;
use super::words::{DELIMITERS, Line, is_total, normalised, words};
use crate::hosts::host_patterns::{expand_for_ssh, is_number};

/// The titles of the column of hosts, the best first, in lower case and with only their letters.
const TITLES: [&str; 19] = [
    "host",
    "hosts",
    "hostname",
    "hostnames",
    "nodename",
    "nodes",
    "nodelist",
    "主机",
    "主机名",
    "节点",
    "节点名",
    "ip",
    "ipaddress",
    "hostip",
    "ip地址",
    "address",
    "node",
    "server",
    "machine",
];
/// These words are titles only beside other titles, because a host could have such a name.
const LIKELY_NAMES: [&str; 3] = ["node", "server", "machine"];

/// The header line of a table.
pub struct Header {
    /// `None` for white space.
    delimiter: Option<u8>,
    /// The index of the column of hosts.
    column: usize,
    column_count: usize,
}

/// The hosts in a table whose header is `lines[header_index]`.
pub fn hosts(lines: &[Line], header_index: usize, header: &Header) -> Result<Vec<String>> {
    let header_line = &lines[header_index];
    if let Some(line) = lines[..header_index]
        .iter()
        .find(|line| !header.is_caption(line.text))
    {
        let text = format!(
            "line {} comes before the header in line {}",
            line.number, header_line.number
        );
        bail!(Diagnostic::new(text).with_advice("Remove it, or begin it with #."));
    }
    let mut hosts = Vec::new();
    for line in &lines[header_index + 1..] {
        // Tables that were joined repeat their header.
        if line.text != header_line.text {
            let in_row = header
                .hosts_in(line.text)
                .with_context(|| format!("line {}", line.number))?;
            hosts.extend(in_row);
        }
    }
    Ok(hosts)
}

fn cells(line: &str, delimiter: Option<u8>) -> Vec<String> {
    let Some(delimiter) = delimiter else {
        return words(line).into_iter().map(String::from).collect();
    };
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter)
        .from_reader(line.as_bytes());
    let record = reader.records().next().and_then(Result::ok).unwrap_or_default();
    record.iter().map(|cell| cell.trim().into()).collect()
}

impl Header {
    /// Returns `None` unless the line has a title that we know for the column of hosts.
    pub fn of(line: &str) -> Option<Self> {
        let delimiter = DELIMITERS
            .into_iter()
            .find(|delimiter| line.as_bytes().contains(delimiter));
        let cells = cells(line, delimiter);
        if line.contains('=') || cells.iter().any(|cell| is_number(cell)) {
            return None;
        }
        let titles: Vec<String> = cells.iter().map(|cell| normalised(cell)).collect();
        let may_be_hosts = titles.iter().filter(|title| !title.is_empty()).count() == 1
            || line.contains(|c: char| c.is_ascii_digit());
        let column = TITLES
            .iter()
            .filter(|known| !(may_be_hosts && LIKELY_NAMES.contains(known)))
            .find_map(|known| titles.iter().position(|title| title == known))?;
        Some(Self {
            delimiter,
            column,
            column_count: cells.len(),
        })
    }

    /// Whether a line above the header is a caption: a single cell, in a table of several columns.
    fn is_caption(&self, line: &str) -> bool {
        let filled_cells = cells(line, self.delimiter)
            .iter()
            .filter(|cell| !cell.is_empty())
            .count();
        self.column_count > 1 && filled_cells == 1
    }

    fn hosts_in(&self, line: &str) -> Result<Vec<String>> {
        let cells = cells(line, self.delimiter);
        let first_cell = cells.iter().find(|cell| !cell.is_empty());
        if first_cell.is_some_and(|cell| is_total(cell)) {
            return Ok(Vec::new());
        }
        if self.column_count == 1 {
            return list::hosts_in_line(line, false);
        }
        // A title or a cell of several words would shift the columns after it.
        ensure!(
            self.delimiter.is_some() || self.column == 0 || cells.len() == self.column_count,
            Diagnostic::new("it has not as many words as the header")
                .with_advice("Separate the columns with commas.")
        );
        match words(cells.get(self.column).map_or("", String::as_str))[..] {
            [host] => expand_for_ssh(host),
            _ => bail!(
                Diagnostic::new(format!(
                    "column {} does not hold one host or pattern",
                    self.column + 1
                ))
                .with_advice("Correct that line, or begin it with #.")
            ),
        }
    }
}
