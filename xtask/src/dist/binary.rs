//! A binary that needs nothing of its host but glibc 2.17.
//!
//! It cannot be static, because it loads the driver's libdcmi. So it is linked by conda-forge's GCC, whose own
//! libraries were built for that glibc.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::arch::Arch;
use crate::shell::{Run, cargo, command, heading};
use crate::{paths, setup};

const GCC_VERSION: u32 = 14;
const GLIBC_MINOR: u32 = 17;
const GLIBC_FILES: [&str; 7] = [
    "libc.",
    "libm.",
    "libdl.",
    "libpthread.",
    "librt.",
    "libutil.",
    "ld-linux",
];

pub fn build(arch: Arch) -> Result<PathBuf> {
    // The host's linker also links the build scripts, so in one folder each architecture would undo the other's build.
    let (toolchain, target) = (
        toolchain(arch)?,
        paths::target().join("portable").join(arch.name()),
    );
    let tool = |name: &str| toolchain.join(format!("bin/{}-conda-linux-gnu-{name}", arch.name()));
    arch.install_rust_target()?;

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
    .env(arch.linker_variable(), tool("gcc"))
    .env(format!("CC_{suffix}"), tool("gcc"))
    .env(format!("AR_{suffix}"), tool("ar"))
    .run()?;
    let binary = target.join(arch.triple()).join("release/npu-trace");
    check(&tool("readelf"), &binary).map(|()| binary)
}

fn toolchain(arch: Arch) -> Result<PathBuf> {
    setup::cached(
        &format!("gcc-{GCC_VERSION}-glibc-2.{GLIBC_MINOR}-{}", arch.name()),
        |directory| {
            let packages = format!(
                "gcc_impl_{0}={GCC_VERSION} sysroot_{0}=2.{GLIBC_MINOR}",
                arch.conda()
            );
            setup::from_conda(&packages, directory)?;
            // That file has every program search this folder for its libraries.
            command("find", "lib/gcc -name specs -delete")
                .current_dir(directory)
                .run()?;
            fs::create_dir(directory.join("static-unwinder"))?;
            Ok(fs::write(
                directory.join("static-unwinder/libgcc_s.so"),
                "INPUT(-lgcc_eh -lgcc)\n",
            )?)
        },
    )
}

fn check(readelf: &Path, binary: &Path) -> Result<()> {
    for line in command(readelf, "--wide --dynamic --version-info")
        .arg(binary)
        .read()?
        .lines()
    {
        let minor = line
            .split_once("GLIBC_2.")
            .and_then(|(_, rest)| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok());
        let is_foreign = line.contains("(NEEDED)") && !GLIBC_FILES.iter().any(|it| line.contains(it));
        ensure!(
            minor.is_none_or(|it: u32| it <= GLIBC_MINOR) && !is_foreign && !line.contains("PATH)"),
            "{} needs more than glibc 2.{GLIBC_MINOR}: {}",
            binary.display(),
            line.trim()
        );
    }
    Ok(())
}
