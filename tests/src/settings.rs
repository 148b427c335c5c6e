//! Where things are and how long to wait for them, as the environment says.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("the tests are a folder of the repository")
}

fn path_from(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(|value| repository().join(value))
}

/// The npu-trace binary under test.
pub fn tracer() -> PathBuf {
    path_from("NPU_TRACE_BIN").unwrap_or_else(|| repository().join("target/release/npu-trace"))
}

/// The folder in which the stand-in is built.
pub fn stand_in() -> PathBuf {
    path_from("NPU_TRACE_STAND_IN").unwrap_or_else(|| repository().join("target/stand-in"))
}

/// The archive of a container image that `cargo xtask images` has built.
pub fn image(name: &str) -> PathBuf {
    repository().join(format!("target/images/{name}.tar"))
}

/// A libmspti that takes the place of the stand-in's.
pub fn libmspti() -> Option<PathBuf> {
    path_from("NPU_TRACE_TEST_LIBMSPTI")
}

/// The folder of captures from real Ascend machines, if there is one.
pub fn real_data() -> Option<PathBuf> {
    path_from("NPU_TRACE_REAL_DATA")
}

/// A path in the tools folder, which `cargo xtask setup` fills with links to what it has installed.
pub fn tool(name: &str) -> PathBuf {
    path_from("NPU_TRACE_TOOLS")
        .unwrap_or_else(|| repository().join("target/tools"))
        .join(name)
}

/// The interpreter that has real torch and torch_npu.
pub fn python() -> PathBuf {
    tool("torch/bin/python")
}

/// How many times slower than a usual machine this one is, as under emulation.
pub fn time_scale() -> u32 {
    env::var("NPU_TRACE_TEST_TIME_SCALE").map_or(1, |scale| {
        scale
            .parse()
            .expect("NPU_TRACE_TEST_TIME_SCALE is a whole number")
    })
}

/// How long to wait for something that should come within a few seconds.
pub fn wait_timeout() -> Duration {
    Duration::from_secs(90) * time_scale()
}
