//! The VM in which Debian's systemd is process 1, and runs the monitor's unit. tests/systemd/ has the checks.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};

use super::image::{copy_executable, pack};
use super::machine::MACHINES;
use crate::arch::Arch;
use crate::shell::{Run, command, heading};
use crate::{build, debian, paths};

/// What `cargo xtask vm` calls this VM.
pub const NAME: &str = "systemd";

pub fn run() -> Result<()> {
    let machine = MACHINES.iter().rfind(|machine| machine.arch == Arch::HOST);
    let machine = machine.context("no machine has this architecture")?;
    let qemu = debian::qemu(machine.arch)?;
    let kernel = debian::kernel(machine.arch, machine.release)?;
    let initramfs = assemble()?;
    heading(&format!("Booting {NAME} on {}", machine.name));
    let started = Instant::now();
    machine.boot(qemu, &kernel, &initramfs).context(NAME)?;
    heading(&format!("{NAME} passed in {:.0?}", started.elapsed()));
    Ok(())
}

fn assemble() -> Result<PathBuf> {
    build::run()?;
    let root = paths::target().join("vm").join(NAME).join("root");
    if root.exists() {
        fs::remove_dir_all(&root)?;
    }
    fs::create_dir_all(root.join("stand-in"))?;
    for system in [debian::base_system(Arch::HOST)?, debian::systemd()?] {
        // A real program replaces the link to busybox, and is not written through it.
        command("cp", "-a --remove-destination")
            .arg(system.join("."))
            .arg(&root)
            .run()?;
    }
    let parts = ["Ascend", "bin", "site-packages"].map(|part| paths::stand_in().join(part));
    command("cp", "-a").args(parts).arg(root.join("stand-in")).run()?;

    let checks = paths::repository().join("tests/systemd");
    copy_executable(&paths::tracer(), &root.join("usr/bin/npu-trace"))?;
    copy_executable(&checks.join("init.sh"), &root.join("init"))?;
    copy_executable(&checks.join("checks.sh"), &root.join("checks.sh"))?;
    command(
        "cp",
        "deploy/npu-trace-monitor.service tests/systemd/checks.service",
    )
    .arg(root.join("usr/lib/systemd/system"))
    .run()?;
    pack(&root)
}
