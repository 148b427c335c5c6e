//! The ways to install something. Each function returns at once when what it installs is there.
//!
//! System packages come from apt. All else goes into the cache under a name that holds its version, and is linked
//! from the tools folder under one that does not. Registries are reached through their own clients.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::paths;
use crate::shell::{Run, as_root, command, heading, is_on_path};

/// Installs the programs that are not on `PATH`. Each is given with the Debian package that provides it.
pub fn programs(wanted: &[(&str, &str)]) -> Result<()> {
    let missing_packages: Vec<&str> = wanted
        .iter()
        .filter(|(program, _)| !is_on_path(program))
        .map(|(_, package)| *package)
        .collect();
    if missing_packages.is_empty() {
        return Ok(());
    }
    from_apt(&missing_packages)
}

pub fn from_apt(packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    ensure!(is_on_path("apt-get"), "please install what Debian calls {names}");
    heading(&format!("Installing {names}"));
    as_root("apt-get", "update --quiet").run()?;
    let install = "DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --no-install-recommends";
    as_root("env", install).args(packages).run()
}

/// Creates an environment in `directory`. `packages` are separated by spaces.
pub fn from_conda(packages: &str, directory: &Path) -> Result<()> {
    ensure!(
        is_on_path("micromamba"),
        "this needs micromamba, for conda-forge's {packages}\n\
         Install it as the Mamba manual describes under \"Micromamba Installation\", and put it on PATH."
    );
    let create = format!("create --yes --quiet --channel conda-forge {packages} --prefix");
    command("micromamba", &create).arg(directory).run()
}

/// Installs Rust's standard library for a target.
pub fn rust_target(triple: &str) -> Result<()> {
    let libraries = command("rustc", "--print target-libdir --target")
        .arg(triple)
        .read()?;
    if !Path::new(libraries.trim()).exists() {
        command("rustup", "target add").arg(triple).run()?;
    }
    Ok(())
}

/// Returns a folder of the cache, which `install` creates unless an earlier call of it succeeded.
pub fn cached(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = paths::cache().join(name);
    // An environment cannot be moved once it is made. So this file tells a whole one from an interrupted one.
    let done_file = directory.join(".installed");
    fs::create_dir_all(paths::cache())?;
    let lock = File::create(paths::cache().join(format!("{name}.lock")))?;
    lock.lock()?;
    if !done_file.exists() {
        heading(&format!("Installing {name} in {}", paths::cache().display()));
        ignore_not_found(fs::remove_dir_all(&directory))?;
        install(&directory).with_context(|| format!("cannot install {name}"))?;
        File::create(done_file)?;
    }
    Ok(directory)
}

/// Makes `name` in the tools folder a link to what is installed.
pub fn link(name: &str, installed: &Path) -> Result<()> {
    let link = paths::tools().join(name);
    if !fs::read_link(&link).is_ok_and(|target| target == installed) {
        fs::create_dir_all(link.parent().unwrap_or(&paths::tools()))?;
        ignore_not_found(fs::remove_file(&link))?;
        symlink(installed, link)?;
    }
    Ok(())
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
