//! Builds the agent and the gate as shared libraries, for the binary to embed.
//!
//! They must load into jobs with glibc 2.17, whatever glibc this machine has. So they are linked against
//! empty linker scripts in place of the C libraries: their imports then carry no symbol version.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use object::{Object, ObjectSymbol};
use walkdir::WalkDir;

const PROTOCOL_SOURCES: [&str; 3] = ["tracer/src", "tracer-analysis/src", "tracer-agent/python"];
const C_LIBRARIES: [&str; 6] = ["c", "m", "rt", "pthread", "dl", "util"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..");
    for source in [
        "tracer-agent/src",
        "tracer-agent/python/boot.py",
        "tracer-agent/Cargo.toml",
        "tracer-common",
        "tracer-gate",
        "Cargo.toml",
    ] {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }

    println!(
        "cargo::rustc-env=NPU_TRACE_SOURCE_CHECKSUM={:08x}",
        source_checksum(&workspace)?
    );

    for name in ["agent", "gate"] {
        let library = fs::read(build_library(name, &workspace, &out)?)?;
        if object::File::parse(&*library)?
            .dynamic_symbols()
            .any(|it| it.name() == Ok("npu_trace_agent_can_panic"))
        {
            return Err(
                format!("the {name} has a path that can panic, which would end the job: remove it").into(),
            );
        }
        fs::write(out.join(format!("{name}.so")), library)?;
    }
    Ok(())
}

/// The version of the protocol between hosts. Any change to what crosses it changes one of these files.
fn source_checksum(workspace: &Path) -> Result<u32, Box<dyn Error>> {
    let mut checksum = 0;
    for folder in PROTOCOL_SOURCES.map(|folder| workspace.join(folder)) {
        println!("cargo::rerun-if-changed={}", folder.display());
        for entry in WalkDir::new(folder).sort_by_file_name() {
            let path = entry?.into_path();
            if path
                .extension()
                .is_some_and(|extension| extension == "rs" || extension == "py")
            {
                checksum = crc32c::crc32c_append(checksum, &fs::read(path)?);
            }
        }
    }
    Ok(checksum)
}

fn build_library(name: &str, workspace: &Path, out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let empty_libraries = out.join("empty-libraries");
    fs::create_dir_all(&empty_libraries)?;
    for name in C_LIBRARIES {
        fs::write(
            empty_libraries.join(format!("lib{name}.so")),
            "/* resolved in the job */\n",
        )?;
    }

    let target = env::var("TARGET")?;
    let target_dir = out.join("agent-target");
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .current_dir(workspace)
        .args([
            "rustc",
            "--package",
            &format!("tracer-{name}"),
            "--crate-type",
            "cdylib",
            "--profile",
            "agent",
        ])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .args([
            "--",
            "-Clink-arg=-nostartfiles",
            "-Clink-arg=-Wl,-z,nodelete",
            "-L",
        ])
        .arg(&empty_libraries)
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
