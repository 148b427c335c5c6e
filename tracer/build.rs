//! Builds the agent and the gate as shared libraries for the binary to embed, and computes the protocol's version.
//!
//! The libraries must load into jobs with glibc 2.17, whatever glibc this machine has. So they are linked against
//! empty linker scripts in place of the C libraries: their imports then carry no symbol version.

#[path = "build/checksum.rs"]
mod checksum;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use object::{Object, ObjectSymbol};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LIBRARY_SOURCES: [&str; 6] = [
    "tracer-agent/src",
    "tracer-agent/python/boot.py",
    "tracer-agent/Cargo.toml",
    "tracer-common",
    "tracer-gate",
    "Cargo.toml",
];
const C_LIBRARIES: [&str; 6] = ["c", "m", "rt", "pthread", "dl", "util"];
/// The panic handlers of both libraries call this function, which nothing defines.
const PANIC_SYMBOL: &str = "npu_trace_agent_can_panic";
/// `cargo xtask` names one folder here, so that lint, tests and release builds share the build of the libraries.
const TARGET_DIR_VARIABLE: &str = "NPU_TRACE_AGENT_TARGET_DIR";

fn main() -> Result<()> {
    // On other systems the binary only reads files.
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        println!("cargo::rerun-if-changed=build.rs");
        return Ok(());
    }

    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..");
    for source in LIBRARY_SOURCES.into_iter().chain(checksum::PROTOCOL_SOURCES) {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    let checksum = checksum::of_sources(&workspace)?;
    println!("cargo::rustc-env=NPU_TRACE_SOURCE_CHECKSUM={checksum:08x}");

    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = env::var_os(TARGET_DIR_VARIABLE).map_or(out_dir.join("agent-target"), PathBuf::from);
    for name in ["agent", "gate"] {
        let library = fs::read(build_library(name, &workspace, &target_dir)?)?;
        if can_panic(&library)? {
            return Err(
                format!("the {name} has a path that can panic, which would end the job: remove it").into(),
            );
        }
        fs::write(out_dir.join(format!("{name}.so")), library)?;
    }
    Ok(())
}

fn can_panic(library: &[u8]) -> Result<bool> {
    let file = object::File::parse(library)?;
    Ok(file
        .dynamic_symbols()
        .any(|symbol| symbol.name() == Ok(PANIC_SYMBOL)))
}

/// Runs a second Cargo, and returns the path of the shared library.
fn build_library(name: &str, workspace: &Path, target_dir: &Path) -> Result<PathBuf> {
    let target = env::var("TARGET")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .current_dir(workspace)
        .args(["rustc", "--package", &format!("tracer-{name}")])
        .args(["--crate-type", "cdylib", "--profile", "agent"])
        .args(["--target", &target, "--target-dir"])
        .arg(target_dir)
        .args(["--", "-Clink-arg=-nostartfiles", "-Clink-arg=-Wl,-z,nodelete"])
        .arg("-L")
        .arg(write_empty_libraries(target_dir)?)
        // The outer build's wrapper (clippy) and flags (coverage, a CPU model) are not for the job's process.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_ENCODED_RUSTFLAGS", "");
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        cargo.arg(format!("-Clinker={linker}"));
    }
    if !cargo.status()?.success() {
        return Err(format!("the {name} did not build").into());
    }
    Ok(target_dir.join(target).join(format!("agent/libtracer_{name}.so")))
}

/// Returns the folder that holds the linker scripts.
fn write_empty_libraries(target_dir: &Path) -> Result<PathBuf> {
    let folder = target_dir.join("empty-libraries");
    fs::create_dir_all(&folder)?;
    for name in C_LIBRARIES {
        fs::write(
            folder.join(format!("lib{name}.so")),
            "/* resolved in the job */\n",
        )?;
    }
    Ok(folder)
}
