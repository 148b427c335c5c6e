//! The job's rank, device and versions.

use std::collections::BTreeMap;
use std::fs;

use super::cann::Install;
use super::{Environment, Maps, Process};
use crate::timeline::Rank;

/// In order of trust: a framework's launcher knows better than the scheduler that started the launcher.
const RANK_VARIABLES: [&str; 6] =
    ["RANK", "RANK_ID", "MS_NODE_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];
const DEVICE_VARIABLES: [&str; 3] = ["LOCAL_RANK", "ASCEND_DEVICE_ID", "DEVICE_ID"];

/// The Python package, and a library of its own.
const FRAMEWORKS: [(&str, &[&str]); 3] = [
    ("torch", &["libtorch_cpu.so"]),
    ("torch_npu", &["libtorch_npu.so"]),
    ("mindspore", &["libmindspore_core.so", "libmindspore_frontend.so"]),
];

/// The device here is the one that the job was told to use. MSPTI's records, where there are any, know better.
pub fn identify(
    process: &Process,
    maps: &Maps,
    environment: &Environment,
    install: Option<&Install>,
) -> Rank {
    let mut versions = BTreeMap::new();
    if let Some(install) = install {
        versions.insert("CANN".into(), install.version.clone().unwrap_or_else(|| "unknown".into()));
    }
    for (package, libraries) in FRAMEWORKS {
        if let Some(library) = libraries.iter().find_map(|name| maps.find(name)) {
            let version = package_version(process, maps, package, &library.path);
            versions.insert(package.into(), version.unwrap_or_else(|| "unknown".into()));
        }
    }
    Rank {
        rank: environment.number(&RANK_VARIABLES).unwrap_or(0),
        device: install.and_then(|_| device(environment).or_else(|| opened_device(process))),
        host: nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default(),
        pid: process.pid(),
        inner_pid: process.inner_pid(),
        versions,
    }
}

/// The driver's number for the device, after `ASCEND_RT_VISIBLE_DEVICES`.
fn device(environment: &Environment) -> Option<u32> {
    let index = environment.number(&DEVICE_VARIABLES);
    let Some(visible) = environment.get("ASCEND_RT_VISIBLE_DEVICES") else { return index };
    let index = index.or((!visible.contains(',')).then_some(0))?;
    visible.split(',').nth(index as usize)?.trim().parse().ok()
}

/// The number of the one `/dev/davinciN` that the process has open.
fn opened_device(process: &Process) -> Option<u32> {
    let targets =
        fs::read_dir(process.path("fd")).ok()?.flatten().filter_map(|entry| fs::read_link(entry.path()).ok());
    let mut numbers =
        targets.filter_map(|target| target.to_str()?.strip_prefix("/dev/davinci")?.parse().ok());
    let first = numbers.next()?;
    numbers.all(|other| other == first).then_some(first)
}

/// A wheel keeps its libraries in `PACKAGE/lib`. Conda keeps them elsewhere, but not the package's extension module.
fn package_version(
    process: &Process,
    maps: &Maps,
    package: &str,
    library: &std::path::Path,
) -> Option<String> {
    let paths = std::iter::once(library).chain(maps.files.iter().map(|file| &*file.path));
    let mut directories =
        paths.flat_map(|path| path.ancestors()).filter(|directory| directory.ends_with(package));
    let text = directories.find_map(|directory| process.read_text(&directory.join("version.py")))?;
    let (_, value) = text.lines().find(|line| line.starts_with("__version__"))?.split_once('=')?;
    Some(value.trim().trim_matches(['\'', '"']).chars().take(64).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device_with(variables: &[(&str, &str)]) -> Option<u32> {
        device(&variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect())
    }

    #[test]
    fn the_local_rank_is_an_index_into_the_visible_devices() {
        assert_eq!(device_with(&[("LOCAL_RANK", "1")]), Some(1));
        assert_eq!(device_with(&[("LOCAL_RANK", "1"), ("ASCEND_RT_VISIBLE_DEVICES", "4,6")]), Some(6));
        assert_eq!(device_with(&[("ASCEND_RT_VISIBLE_DEVICES", "5")]), Some(5));
        assert_eq!(device_with(&[("ASCEND_RT_VISIBLE_DEVICES", "4,6")]), None);
    }
}
