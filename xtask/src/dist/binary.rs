//! A binary that needs nothing of its host but glibc 2.17.
//!
//! It cannot be static, because it loads the driver's libdcmi. So it is linked by conda-forge's GCC, whose own
//! libraries were built for that glibc.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::shell::{AGENT_TARGET_VARIABLE, Run, cargo, command, heading};
use crate::{install, paths};

const GCC_VERSION: u32 = 14;
const GLIBC_MINOR: u32 = 17;
/// How the names of glibc's own libraries start.
const GLIBC_FILES: [&str; 7] = [
    "libc.",
    "libm.",
    "libdl.",
    "libpthread.",
    "librt.",
    "libutil.",
    "ld-linux",
];

/// Returns the path of the binary.
pub fn build(arch: Arch) -> Result<PathBuf> {
    let toolchain = toolchain(arch)?;
    // The host's linker also links the build scripts, so in one folder each architecture would undo the other's build.
    let target = paths::target().join("portable").join(arch.name());
    let tool = |name: &str| toolchain.join(format!("bin/{}-conda-linux-gnu-{name}", arch.name()));
    install::rust_target(&arch.triple())?;

    heading(&format!(
        "Building npu-trace for {} and glibc 2.{GLIBC_MINOR}",
        arch.name()
    ));
    let suffix = arch.triple().replace('-', "_");
    cargo(&format!(
        "rustc --release --locked --package npu-trace --bin npu-trace --target {}",
        arch.triple()
    ))
    .arg("--target-dir")
    .arg(&target)
    .args(["--", "-L"])
    .arg(toolchain.join("static-unwinder"))
    .env(AGENT_TARGET_VARIABLE, target.join("agent-libraries"))
    .env(arch.linker_variable(), tool("gcc"))
    .env(format!("CC_{suffix}"), tool("gcc"))
    .env(format!("AR_{suffix}"), tool("ar"))
    .run()?;
    let binary = target.join(arch.triple()).join("release/npu-trace");
    check_requirements(&tool("readelf"), &binary)?;
    Ok(binary)
}

fn toolchain(arch: Arch) -> Result<PathBuf> {
    let name = format!("gcc-{GCC_VERSION}-glibc-2.{GLIBC_MINOR}-{}", arch.name());
    let platform = arch.conda();
    let packages = format!("gcc_impl_{platform}={GCC_VERSION} sysroot_{platform}=2.{GLIBC_MINOR}");
    install::cached(&name, |directory| {
        install::from_conda(&packages, directory)?;
        // The specs file would make every program search this folder for its libraries.
        command("find", "lib/gcc -name specs -delete")
            .current_dir(directory)
            .run()?;
        fs::create_dir(directory.join("static-unwinder"))?;
        fs::write(
            directory.join("static-unwinder/libgcc_s.so"),
            "INPUT(-lgcc_eh -lgcc)\n",
        )?;
        Ok(())
    })
}

/// Fails if the binary needs a newer glibc, any other library, or a search path.
fn check_requirements(readelf: &Path, binary: &Path) -> Result<()> {
    let listing = command(readelf, "--wide --dynamic --version-info")
        .arg(binary)
        .read()?;
    for line in listing.lines() {
        let is_too_new = glibc_minor_version(line).is_some_and(|minor| minor > GLIBC_MINOR);
        let is_other_library =
            line.contains("(NEEDED)") && !GLIBC_FILES.iter().any(|name| line.contains(name));
        let is_search_path = line.contains("PATH)");
        ensure!(
            !is_too_new && !is_other_library && !is_search_path,
            "{} needs more than glibc 2.{GLIBC_MINOR}: {}",
            binary.display(),
            line.trim()
        );
    }
    Ok(())
}

fn glibc_minor_version(line: &str) -> Option<u32> {
    let (_, rest) = line.split_once("GLIBC_2.")?;
    let digits = rest.split(|character: char| !character.is_ascii_digit()).next()?;
    digits.parse().ok()
}
