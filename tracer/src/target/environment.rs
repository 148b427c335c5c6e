//! Reads the job's environment variables as they are now. `rank_variables` lists those that give a rank.
//!
//! `/proc/PID/environ` shows only those that it started with, and nothing once it has set its title. Launchers
//! that fork their ranks set `RANK` later, so the C library's own list is read where it can be found.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use super::maps::Maps;
use super::process::Process;

const MAX_VARIABLES: u64 = 4096;
const MAX_ENTRY_BYTES: usize = 4096;
const MAX_INITIAL_BYTES: u64 = 4 << 20;

/// The environment variables of another process.
#[derive(Clone, Debug, Default)]
pub struct Environment(HashMap<String, String>);

impl Environment {
    pub fn read(process: &Process, maps: &Maps) -> Self {
        let entries = read_live(process, maps).unwrap_or_else(|| read_initial(process));
        Self::parse(&entries)
    }

    /// The first of two equal names is the one that `getenv` finds.
    pub(super) fn parse(entries: &[Vec<u8>]) -> Self {
        let texts = entries.iter().rev().map(|entry| String::from_utf8_lossy(entry));
        texts
            .filter_map(|text| {
                text.split_once('=')
                    .map(|(name, value)| (name.into(), value.into()))
            })
            .collect()
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    pub(super) fn without(&self, names: &[&str]) -> Self {
        let mut rest = self.clone();
        rest.0.retain(|name, _| !names.contains(&name.as_str()));
        rest
    }

    /// The value of the first of these variables that holds a number.
    pub fn number(&self, names: &[&str]) -> Option<u32> {
        names.iter().find_map(|name| self.get(name)?.trim().parse().ok())
    }
}

impl FromIterator<(String, String)> for Environment {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(variables: I) -> Self {
        Self(variables.into_iter().collect())
    }
}

/// The `NAME=VALUE` entries that the process started with.
fn read_initial(process: &Process) -> Vec<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Ok(file) = File::open(process.path("environ")) {
        let _ = file.take(MAX_INITIAL_BYTES).read_to_end(&mut bytes);
    }
    bytes.split(|byte| *byte == 0).map(<[u8]>::to_vec).collect()
}

/// The `NAME=VALUE` entries in the C library's list, `__environ`.
fn read_live(process: &Process, maps: &Maps) -> Option<Vec<Vec<u8>>> {
    // A program that refers to `__environ` has its own copy of it, and the C library then uses that copy.
    let holders = [maps.program(process), maps.find("libc.so"), maps.find("libc-2*")];
    let variable = holders
        .into_iter()
        .flatten()
        .find_map(|file| file.export_address(&file.elf().ok()?, "__environ"))?;

    let memory = process.memory().ok()?;
    let word = |address| {
        let mut bytes = [0; 8];
        memory
            .read_exact_at(&mut bytes, address)
            .ok()
            .map(|()| u64::from_ne_bytes(bytes))
    };
    let list = word(variable)?;
    let mut entries = Vec::new();
    for index in 0..MAX_VARIABLES {
        let entry = word(list.checked_add(8 * index)?)?;
        if entry == 0 {
            break;
        }
        let mut bytes = vec![0; MAX_ENTRY_BYTES];
        let length = memory.read_at(&mut bytes, entry).ok()?;
        bytes.truncate(memchr::memchr(0, &bytes[..length]).unwrap_or(length));
        entries.push(bytes);
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn any_bytes_after_a_variable_leave_it_as_it_is(junk in vec(vec(any::<u8>(), 0..12), 0..9), rank in any::<u32>()) {
            let entries = [vec![format!("RANK={rank}").into_bytes()], junk, vec![b"RANK=x".to_vec()]].concat();
            prop_assert_eq!(Environment::parse(&entries).number(&["ABSENT", "RANK"]), Some(rank));
        }
    }
}
