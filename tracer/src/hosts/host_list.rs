//! What `--hosts` takes: names, patterns such as `node[01-64]`, and host files.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::{Diagnose, Diagnostic};

use super::host_file;

const MAX_HOSTS: usize = 1 << 16;
const FILE_ENDINGS: [&str; 17] = [
    ".txt", ".csv", ".tsv", ".lst", ".list", ".dat", ".cfg", ".conf", ".ini", ".json", ".yaml", ".yml",
    ".xls", ".xlsx", "hosts", "nodelist", "hostlist",
];
const FILE_WORDS: [&str; 4] = ["hostfile", "host_file", "machinefile", "nodefile"];

/// Each argument is a host file, if there is such a file or it is named like one, and otherwise a list of patterns.
pub fn resolve(arguments: &[String]) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for argument in arguments {
        let path = Path::new(argument);
        if path.is_file() || is_named_like_a_file(argument) {
            hosts.extend(
                host_file::read(path).with_context(|| format!("cannot use the host file {argument}"))?,
            );
        } else {
            hosts.extend(expand_for_ssh(argument)?);
        }
    }
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.clone()));
    ensure!(
        !hosts.is_empty(),
        Diagnostic::new("--hosts names no host")
            .with_advice("Give names, such as node[01-04], or a host file.")
    );
    Ok(hosts)
}

fn is_named_like_a_file(argument: &str) -> bool {
    let name = argument.to_lowercase();
    let has_files_name = FILE_ENDINGS.iter().any(|ending| name.ends_with(ending))
        || FILE_WORDS.iter().any(|word| name.contains(word));
    name.contains('/') || (has_files_name && !name.contains([',', '@']))
}

/// ssh would take a number such as `8` for an address.
pub(super) fn expand_for_ssh(list: &str) -> Result<Vec<String>> {
    let hosts = expand(list)?;
    if let Some(number) = hosts.iter().find(|host| is_number(host)) {
        bail!(
            Diagnostic::new(format!("{number} is a number, and no host"))
                .with_advice("Write a range as node[1,8], and a count of slots as node1:8.")
        );
    }
    Ok(hosts)
}

pub(super) fn is_number(word: &str) -> bool {
    word.parse::<f64>().is_ok() && word.contains(|c: char| c.is_ascii_digit())
}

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
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((before, after)) = rest.split_once('[') {
        let Some((ranges, after)) = after.split_once(']') else {
            bail!("a bracket is not closed")
        };
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [Ok(from), Ok(to)] = [first, last].map(|end| end.trim().parse::<usize>()) else {
                bail!("{range:?} is no number or range")
            };
            ensure!(from <= to, "{range} runs backwards");
            ensure!(
                (to - from).saturating_add(numbers.len()) < MAX_HOSTS / names.len(),
                "it is more than {MAX_HOSTS} hosts"
            );
            numbers.extend(
                (from..=to).map(|number| format!("{number:0width$}", width = first.trim().len().min(32))),
            );
        }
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
    let strange = names[0]
        .chars()
        .find(|c| !c.is_ascii_alphanumeric() && !"._-@:%+".contains(*c));
    ensure!(
        strange.is_none(),
        "it has a {:?} in it",
        strange.unwrap_or_default()
    );
    ensure!(
        !pattern.is_empty() && !pattern.starts_with('-'),
        "it does not begin with a letter or a digit"
    );
    Ok(names)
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

    #[test]
    fn the_name_of_a_file_that_is_not_there_is_not_taken_for_a_host() {
        let resolve = |argument: &str| resolve(&[argument.into()]).map_err(|error| format!("{error:#}"));
        for name in [
            "hosts.txt",
            "Nodes.CSV",
            "hostfile",
            "hostfile.16",
            "my_hosts",
            "conf/all",
        ] {
            assert!(
                resolve(name).unwrap_err().contains("there is no such file"),
                "{name}"
            );
        }
        for name in ["node7.example.com", "10.0.0.7", "me@hosts"] {
            assert_eq!(resolve(name).unwrap(), [name]);
        }
        assert!(resolve("node1,8").unwrap_err().contains("8 is a number"));
    }
}
