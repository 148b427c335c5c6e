//! Host files that have no header, such as those of MPI and DeepSpeed.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::Diagnostic;

use super::words::{DELIMITERS, Line, LineWords, is_total, words};
use crate::hosts::host_patterns::{expand_for_ssh, is_number};

const USE_A_HEADER: &str =
    "Put one host on each line, or add a header that calls the hosts' column \"host\".";

/// The hosts in all the lines.
pub fn hosts(lines: &[Line]) -> Result<Vec<String>> {
    refuse_unknown_header(lines)?;
    let is_table = is_table(lines);
    let mut hosts = Vec::new();
    for line in lines {
        let in_line = hosts_in_line(line.text, is_table).with_context(|| format!("line {}", line.number))?;
        hosts.extend(in_line);
    }
    Ok(hosts)
}

/// In a table, only one word of a row is a host. So a row with several names is refused.
pub fn hosts_in_line(line: &str, is_table: bool) -> Result<Vec<String>> {
    let LineWords { counts, names } = LineWords::of(line);
    match names[..] {
        [] => expand_for_ssh(&counts.join(",")),
        [name] if !counts.is_empty() && is_total(name) => Ok(Vec::new()),
        [first, second, ..] if is_table || !counts.is_empty() => {
            bail!(
                Diagnostic::new(format!(
                    "it is a row of a table, in which {first:?} or {second:?} could be the host"
                ))
                .with_advice(USE_A_HEADER)
            )
        }
        _ => expand_for_ssh(&names.join(",")),
    }
}

/// A file is a table if it has a column of counts, or a word that is repeated beside different hosts.
fn is_table(lines: &[Line]) -> bool {
    let mut later_words = HashSet::new();
    lines.iter().any(|line| {
        let LineWords { counts, names } = LineWords::of(line.text);
        let has_columns = line.text.bytes().any(|byte| DELIMITERS.contains(&byte));
        (has_columns && !counts.is_empty()) || names.into_iter().skip(1).any(|word| !later_words.insert(word))
    })
}

/// A first line of words with no digit, above lines that all have a count, is a header whose titles we do not know.
fn refuse_unknown_header(lines: &[Line]) -> Result<()> {
    let [first, rest @ ..] = lines else { return Ok(()) };
    let has_count = |line: &Line| line.text.contains('=') || words(line.text).into_iter().any(is_number);
    let has_titles = words(first.text).len() > 1 && !first.text.contains(|c: char| c.is_ascii_digit());
    ensure!(
        !(has_titles && !rest.is_empty() && rest.iter().all(has_count)),
        Diagnostic::new(format!(
            "line {} looks like a title or a header, and names no column of hosts",
            first.number
        ))
        .with_advice(USE_A_HEADER)
    );
    Ok(())
}
