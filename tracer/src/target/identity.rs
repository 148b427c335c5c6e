//! The job's rank, device and versions.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tracer_analysis::model::{Chip, Rank};

use super::cann::Install;
use super::environment::Environment;
use super::maps::Maps;
use super::process::Process;
use super::rank_table;
use super::rank_variables::{DEVICE_VARIABLES, named_rank, world_size};

const MAX_VERSION_CHARS: usize = 64;

/// Each framework's Python package, with the libraries that show that it is loaded.
const FRAMEWORKS: [(&str, &[&str]); 3] = [
    ("torch", &["libtorch_cpu.so"]),
    ("torch_npu", &["libtorch_npu.so"]),
    ("mindspore", &["libmindspore_core.so", "libmindspore_frontend.so"]),
];

/// Reads a process's rank, device and versions.
///
/// The device is the one that the job was told to use. MSPTI's records, where there are any, are more reliable.
pub fn identify(
    process: &Process,
    maps: &Maps,
    environment: &Environment,
    install: Option<&Install>,
) -> Rank {
    let mut versions = BTreeMap::new();
    if let Some(install) = install {
        versions.insert(
            "CANN".into(),
            install.version.clone().unwrap_or_else(|| "unknown".into()),
        );
    }
    for (package, libraries) in FRAMEWORKS {
        if let Some(library) = libraries.iter().find_map(|name| maps.find(name)) {
            let version = package_version(process, maps, package, &library.path);
            versions.insert(package.into(), version.unwrap_or_else(|| "unknown".into()));
        }
    }
    let device = install.and_then(|_| device(environment).or_else(|| opened_device(process)));
    let rank = named_rank(environment).or_else(|| rank_table::rank_of(process, environment, device).ok()?);
    Rank {
        rank: rank.unwrap_or(0),
        device,
        host: host_name(),
        pid: process.pid(),
        inner_pid: process.inner_pid(),
        versions,
        boot_id: boot_id(),
        is_rank_inferred: rank.is_none(),
        has_own_steps: false,
        has_rl_steps: false,
        world_size: world_size(environment),
        chip: Chip::default(),
        settings: Rank::SETTINGS
            .map(|name| (name.into(), environment.get(name).unwrap_or_default().into()))
            .into(),
        role: None,
        serving_engine: None,
        imported: None,
    }
}

/// The kernel's id of this boot. It tells two hosts with one name apart.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into()
}

/// A pod has a name of its own, so our DaemonSet gives its node's name in a variable.
pub fn host_name() -> String {
    let given = std::env::var("NPU_TRACE_HOST_NAME").unwrap_or_default();
    if !given.is_empty() {
        return given;
    }
    nix::unistd::gethostname()
        .map(|name| name.to_string_lossy().into_owned())
        .unwrap_or_default()
}

/// The driver's number for the device, after `ASCEND_RT_VISIBLE_DEVICES`.
fn device(environment: &Environment) -> Option<u32> {
    let index = environment.number(&DEVICE_VARIABLES);
    let Some(visible) = environment.get("ASCEND_RT_VISIBLE_DEVICES") else {
        return index;
    };
    let index = index.or((!visible.contains(',')).then_some(0))?;
    visible.split(',').nth(index as usize)?.trim().parse().ok()
}

/// The number of each `/dev/davinciN` that the process has open.
pub(super) fn opened_devices(process: &Process) -> impl Iterator<Item = u32> {
    let targets = process.open_files();
    targets.filter_map(|target| target.to_str()?.strip_prefix("/dev/davinci")?.parse().ok())
}

/// The device that the process has open, if there is exactly one.
fn opened_device(process: &Process) -> Option<u32> {
    let mut numbers = opened_devices(process);
    let first = numbers.next()?;
    numbers.all(|other| other == first).then_some(first)
}

/// A wheel keeps its libraries in `PACKAGE/lib`. Conda keeps them elsewhere, but not the package's extension module.
fn package_version(process: &Process, maps: &Maps, package: &str, library: &Path) -> Option<String> {
    let paths = std::iter::once(library).chain(maps.files.iter().map(|file| &*file.path));
    let mut directories = paths
        .flat_map(|path| path.ancestors())
        .filter(|directory| directory.ends_with(package));
    let text = directories.find_map(|directory| process.read_text(&directory.join("version.py")))?;
    let (_, value) = text
        .lines()
        .find(|line| line.starts_with("__version__"))?
        .split_once('=')?;
    Some(
        value
            .trim()
            .trim_matches(['\'', '"'])
            .chars()
            .take(MAX_VERSION_CHARS)
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(variables: &[(&str, &str)]) -> Environment {
        variables
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect()
    }

    fn device_with(variables: &[(&str, &str)]) -> Option<u32> {
        device(&environment(variables))
    }

    #[test]
    fn a_schedulers_task_number_is_no_rank_if_the_task_has_several_ranks() {
        let task = [("SLURM_PROCID", "1"), ("SLURM_NTASKS", "2")];
        let rank_with = |more: &[(&str, &str)]| named_rank(&environment(&[&task, more].concat()));
        assert_eq!(rank_with(&[("WORLD_SIZE", "2")]), Some(1));
        assert_eq!(rank_with(&[("WORLD_SIZE", "16")]), None);
        assert_eq!(rank_with(&[("WORLD_SIZE", "16"), ("RANK", "9")]), Some(9));
    }

    #[test]
    fn the_local_rank_is_an_index_into_the_visible_devices() {
        assert_eq!(device_with(&[("LOCAL_RANK", "1")]), Some(1));
        assert_eq!(
            device_with(&[("LOCAL_RANK", "1"), ("ASCEND_RT_VISIBLE_DEVICES", "4,6")]),
            Some(6)
        );
        assert_eq!(device_with(&[("ASCEND_RT_VISIBLE_DEVICES", "5")]), Some(5));
        assert_eq!(device_with(&[("ASCEND_RT_VISIBLE_DEVICES", "4,6")]), None);
    }
}
