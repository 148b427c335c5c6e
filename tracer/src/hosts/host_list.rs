//! What `--hosts` takes: names, patterns such as `node[01-64]`, and host files.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracer_analysis::model::Diagnostic;

use super::host_file;
use super::host_patterns::expand_for_ssh;

/// An argument that ends in one of these is taken for the name of a file.
const FILE_ENDINGS: [&str; 17] = [
    ".txt", ".csv", ".tsv", ".lst", ".list", ".dat", ".cfg", ".conf", ".ini", ".json", ".yaml", ".yml",
    ".xls", ".xlsx", "hosts", "nodelist", "hostlist",
];
/// So is an argument that contains one of these.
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

#[cfg(test)]
mod tests {
    use super::*;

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
