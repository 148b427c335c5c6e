//! Patterns of hosts, such as `node[01-08,12]`. Host files, `--hosts` and Slurm all use them.

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::{Diagnose, Diagnostic};

const MAX_HOSTS: usize = 1 << 16;
/// A number in a pattern is padded with zeros to at most this width.
const MAX_NUMBER_WIDTH: usize = 32;
/// What a host's name may have besides letters and digits.
const NAME_PUNCTUATION: &str = "._-@:%+";

/// Like [`expand`], but refuses a number such as `8`, which ssh would take for an address.
pub fn expand_for_ssh(list: &str) -> Result<Vec<String>> {
    let hosts = expand(list)?;
    if let Some(number) = hosts.iter().find(|host| is_number(host)) {
        bail!(
            Diagnostic::new(format!("{number} is a number, and no host"))
                .with_advice("Write a range as node[1,8], and a count of slots as node1:8.")
        );
    }
    Ok(hosts)
}

pub fn is_number(word: &str) -> bool {
    word.parse::<f64>().is_ok() && word.contains(|c: char| c.is_ascii_digit())
}

/// The hosts in a list of names and patterns, which commas or white space separate.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut is_in_brackets = false;
    let patterns = list.split(|c: char| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        !is_in_brackets && (c == ',' || c.is_whitespace())
    });
    let mut hosts = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        let expanded = expand_pattern(without_slots(pattern));
        hosts.extend(expanded.diagnose(|| {
            Diagnostic::new(format!("{pattern:?} is no host or pattern"))
                .with_advice("Write one as node7, user@node7 or node[01-08,12].")
        })?);
        ensure!(hosts.len() <= MAX_HOSTS, "that is more than {MAX_HOSTS} hosts");
    }
    Ok(hosts)
}

/// MPI writes `node:8`. An IPv6 address has more colons.
fn without_slots(pattern: &str) -> &str {
    pattern
        .split_once(':')
        .filter(|(_, slots)| slots.parse::<u32>().is_ok())
        .map_or(pattern, |(host, _)| host)
}

fn expand_pattern(pattern: &str) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('[') {
        let Some((ranges, after)) = after.split_once(']') else {
            bail!("a bracket is not closed")
        };
        let numbers = expand_ranges(ranges, MAX_HOSTS / names.len())?;
        names = names
            .iter()
            .flat_map(|name| {
                numbers
                    .iter()
                    .map(move |number| format!("{name}{before}{number}"))
            })
            .collect();
        rest = after;
    }
    let names: Vec<String> = names.into_iter().map(|name| name + rest).collect();
    let is_allowed = |c: &char| c.is_ascii_alphanumeric() || NAME_PUNCTUATION.contains(*c);
    if let Some(character) = names[0].chars().find(|c| !is_allowed(c)) {
        bail!("it has a {character:?} in it");
    }
    ensure!(
        !pattern.is_empty() && !pattern.starts_with('-'),
        "it does not begin with a letter or a digit"
    );
    Ok(names)
}

/// The numbers of a text such as `01-08,12`. Each is as wide as the first of its range.
fn expand_ranges(ranges: &str, max_count: usize) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [Ok(from), Ok(to)] = [first, last].map(|end| end.trim().parse::<usize>()) else {
            bail!("{range:?} is no number or range")
        };
        ensure!(from <= to, "{range} runs backwards");
        ensure!(
            (to - from).saturating_add(numbers.len()) < max_count,
            "it is more than {MAX_HOSTS} hosts"
        );
        let width = first.trim().len().min(MAX_NUMBER_WIDTH);
        numbers.extend((from..=to).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_keep_their_zeros_and_multiply() {
        assert_eq!(
            expand("a[08-10,3],me@b[1-2]x[0-1]").unwrap().join(" "),
            "a08 a09 a10 a3 me@b1x0 me@b1x1 me@b2x0 me@b2x1"
        );
        for wrong in [
            "a[1",
            "a[2-1]",
            "a[x]",
            "a[]",
            "-oProxyCommand=x",
            "a;b",
            "a[0-99999999999]",
            "a]",
            ":8",
        ] {
            assert!(expand(wrong).is_err(), "{wrong}");
        }
    }
}
