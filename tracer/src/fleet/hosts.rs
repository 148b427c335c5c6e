//! Lists of hosts: patterns such as `node[01-64]`, and the host files of MPI and DeepSpeed.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

const MOST_HOSTS: usize = 1 << 16;
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Each argument is a host file, if there is such a file or it looks like a path, and otherwise a list of patterns.
pub fn resolve(arguments: &[String]) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for argument in arguments {
        let path = Path::new(argument);
        if path.is_file() || argument.contains('/') {
            hosts.extend(read_file(path).with_context(|| format!("cannot use the host file {argument}"))?);
        } else {
            hosts.extend(expand(argument)?);
        }
    }
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.clone()));
    ensure!(!hosts.is_empty(), "--hosts names no host\nGive names, such as node[01-04], or a host file.");
    Ok(hosts)
}

fn read_file(path: &Path) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is too large to be a list of hosts");
    ensure!(!bytes.contains(&0), "it is not UTF-8 text\nSave it as UTF-8, with a host on each line.");
    let hosts = parse_file(&String::from_utf8_lossy(&bytes))?;
    ensure!(!hosts.is_empty(), "it lists no host\nPut a host on each line.");
    Ok(hosts)
}

/// Settings such as `slots=8` say nothing to us.
fn parse_file(text: &str) -> Result<Vec<String>> {
    let (text, mut hosts) = (text.replace("\r\n", "\n"), Vec::new());
    for (line, number) in text.trim_start_matches('\u{feff}').split(['\n', '\r']).zip(1..) {
        let words: Vec<&str> = line.split('#').next().unwrap_or_default().split_whitespace().collect();
        let is_setting = |at: &usize| {
            words[*at].contains('=') || words.get(at + 1).is_some_and(|next| next.starts_with('='))
        };
        let names = &words[..(1..words.len()).find(is_setting).unwrap_or(words.len())];
        // A bare number after a host is its slots too.
        let names = names.iter().enumerate().filter(|(at, word)| *at == 0 || word.parse::<u32>().is_err());
        for (_, word) in names {
            hosts.extend(expand(word).with_context(|| format!("line {number}"))?);
        }
    }
    Ok(hosts)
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
        hosts.extend(expanded.with_context(|| {
            format!("{pattern:?} is no host or pattern\nWrite one as node7, user@node7 or node[01-08,12].")
        })?);
        ensure!(hosts.len() <= MOST_HOSTS, "that is more than {MOST_HOSTS} hosts");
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
        let Some((ranges, after)) = after.split_once(']') else { bail!("a bracket is not closed") };
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [Ok(from), Ok(to)] = [first, last].map(|end| end.trim().parse::<usize>()) else {
                bail!("{range:?} is no number or range")
            };
            ensure!(from <= to, "{range} runs backwards");
            ensure!(
                (to - from).saturating_add(numbers.len()) < MOST_HOSTS / names.len(),
                "it is more than {MOST_HOSTS} hosts"
            );
            numbers.extend(
                (from..=to).map(|number| format!("{number:0width$}", width = first.trim().len().min(32))),
            );
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{before}{number}")))
            .collect();
        rest = after;
    }
    let names: Vec<String> = names.into_iter().map(|name| name + rest).collect();
    let strange = names[0].chars().find(|c| !c.is_ascii_alphanumeric() && !"._-@:%+".contains(*c));
    ensure!(strange.is_none(), "it has a {:?} in it", strange.unwrap_or_default());
    ensure!(!pattern.is_empty() && !pattern.starts_with('-'), "it does not begin with a letter or a digit");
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
        for wrong in
            ["a[1", "a[2-1]", "a[x]", "a[]", "-oProxyCommand=x", "a;b", "a[0-99999999999]", "a]", ":8"]
        {
            assert!(expand(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn host_files_are_read_as_people_write_them() {
        let text = "\u{feff}# GPUs\r\na slots=8 max_slots=8\r\n\r\n  b:8 # spare\nc\tslots = 4\nd 8\nfe80::1\ne[1-2] f";
        assert_eq!(parse_file(text).unwrap().join(" "), "a b c d fe80::1 e1 e2 f");
        assert!(format!("{:#}", parse_file("a\nslots=8").unwrap_err()).starts_with("line 2"));
    }
}
