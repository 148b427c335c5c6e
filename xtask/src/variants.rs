//! Further builds of the stand-in, which the tests find under `variants/` in the usual one: the generations of
//! CANN before the newest, and the newest on the old C libraries of containers.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;

use crate::arch::Arch;
use crate::build::make_stand_in;
use crate::shell::{Run, heading};
use crate::{install, paths};

const GENERATIONS: [&str; 5] = ["A", "B", "C", "D", "E"];
const GLIBC_VERSIONS: [&str; 2] = ["2.17", "2.28"];

pub fn build() -> Result<()> {
    heading("Building the stand-in for older CANN and older glibc");
    let variants = paths::stand_in().join("variants");
    for generation in GENERATIONS {
        let out = variants.join(format!("generation-{generation}"));
        make_stand_in(&out)
            .arg(format!("GENERATION={generation}"))
            .run()?;
    }
    for version in GLIBC_VERSIONS {
        let out = variants.join(format!("glibc-{version}"));
        let sysroot = sysroot(version)?;
        make_stand_in(&out)
            .arg(format!("SYSROOT={}", sysroot.display()))
            .run()?;
        let _ = fs::remove_file(out.join("sysroot"));
        symlink(sysroot, out.join("sysroot"))?;
    }
    Ok(())
}

fn sysroot(version: &str) -> Result<PathBuf> {
    let package = format!("sysroot_{}={version}", Arch::HOST.conda());
    let prefix = install::cached(&format!("glibc-{version}"), |prefix| {
        install::from_conda(&package, prefix)
    })?;
    Ok(prefix.join(format!("{ARCH}-conda-linux-gnu/sysroot")))
}
