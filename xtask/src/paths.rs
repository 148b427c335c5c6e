//! Where things are built and kept. The variables are those that the tests read.

use std::env;
use std::path::{Path, PathBuf};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is a folder of the repository")
}

fn path_from(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(|value| repository().join(value))
}

/// Where the results go, wherever Cargo is told to keep its own files.
pub fn target() -> PathBuf {
    repository().join("target")
}

/// Where tracer/build.rs builds the agent and the gate. This is among Cargo's own files, wherever those are.
pub fn agent_target() -> PathBuf {
    path_from("CARGO_TARGET_DIR")
        .unwrap_or_else(target)
        .join("agent-libraries")
}

/// A binary that is used as it is, instead of one built from this tree.
pub fn given_tracer() -> Option<PathBuf> {
    path_from("NPU_TRACE_BIN")
}

pub fn tracer() -> PathBuf {
    given_tracer().unwrap_or_else(|| target().join("release/npu-trace"))
}

pub fn stand_in() -> PathBuf {
    path_from("NPU_TRACE_STAND_IN").unwrap_or_else(|| target().join("stand-in"))
}

/// The folder with links, under names without versions, to what is installed in the [`cache`].
pub fn tools() -> PathBuf {
    path_from("NPU_TRACE_TOOLS").unwrap_or_else(|| target().join("tools"))
}

/// The folder of what has been downloaded, which all clones share.
pub fn cache() -> PathBuf {
    let in_home = || env::home_dir().unwrap_or_else(target).join(".cache");
    path_from("XDG_CACHE_HOME")
        .unwrap_or_else(in_home)
        .join("npu-trace")
}
