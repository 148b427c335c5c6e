//! The Python environments: torch, the training stacks, the vendor's tools and the linters.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::install::{cached, from_conda, link};
use crate::paths;
use crate::shell::{Run, command};

const TORCH_VERSION: &str = "2.13.0";
const LINTERS: [&str; 2] = ["ruff==0.17.8", "mypy==2.5.0"];
const MSPROF_ANALYZE: &str = "msprof-analyze==26.2.0";
const MSPROBE: &str = "mindstudio-probe==26.2.0";
const HUGGING_FACE: [&str; 3] = ["transformers==5.27.1", "accelerate==1.16.0", "peft==0.22.0"];
const DEEPSPEED: &str = "deepspeed==0.20.4";
const MEGATRON: &str = "megatron-core==0.16.1";
const RAY: &str = "ray==2.61.0";
const VERL: &str = "verl==0.9.1";
/// What its trainers import, and its package does not require.
const VERL_TRAINER: &str = "TransferQueue==0.1.11 cachetools fastapi msgspec pillow pyzmq uvicorn";
pub(super) const SITE_PACKAGES: &str = "lib/python3.11/site-packages";
const SETPROCTITLE: &str = "setproctitle==1.3.8";

/// Returns the interpreter of an environment with torch and torch_npu.
pub fn torch() -> Result<PathBuf> {
    let environment = cached(&format!("torch-{TORCH_VERSION}"), |directory| {
        let packages = format!("python=3.11 pytorch={TORCH_VERSION}=cpu_generic* pip numpy pyyaml");
        from_conda(&packages, directory)?;
        pip_install(directory, "--root-user-action ignore --no-deps")
            .arg(format!("torch-npu=={TORCH_VERSION}"))
            .run()
    })?;
    link("torch", &environment)?;
    Ok(environment.join("bin/python"))
}

/// Returns the folder that holds ruff and mypy.
pub fn linters() -> Result<PathBuf> {
    Ok(environment_with(&LINTERS)?.join("bin"))
}

/// Returns the program that packs wheels.
pub fn wheel_packer() -> Result<PathBuf> {
    let environment = cached("wheel-1", |directory| from_conda("wheel", directory))?;
    Ok(environment.join("bin/wheel"))
}

/// Returns the program `msprof-analyze`.
pub fn msprof_analyze() -> Result<PathBuf> {
    let environment = environment_with(&[MSPROF_ANALYZE])?;
    link("msprof-analyze", &environment)?;
    Ok(environment.join("bin/msprof-analyze"))
}

/// Installs one environment with torch and msprobe.
pub fn msprobe() -> Result<()> {
    let python = torch()?;
    let environment = cached(&cache_name(&[MSPROBE]), |directory| {
        command(&python, "-m venv --system-site-packages")
            .arg(directory)
            .run()?;
        pip_install(directory, MSPROBE).run()
    })?;
    link("msprobe", &environment)
}

/// Returns an environment with torch and all the training stacks.
pub fn training_stacks() -> Result<PathBuf> {
    let python = torch()?;
    let environment = cached(
        &cache_name(&[HUGGING_FACE[0], DEEPSPEED, MEGATRON]),
        |directory| {
            command(&python, "-m venv --system-site-packages")
                .arg(directory)
                .run()?;
            let install = |arguments: &str| {
                let mut pip = pip_install(directory, arguments);
                // DeepSpeed's build imports torch, and looks for an accelerator.
                pip.env("DS_ACCELERATOR", "cpu");
                pip.env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0");
                pip
            };
            install("einops wheel").args(HUGGING_FACE).run()?;
            install("--no-build-isolation").arg(DEEPSPEED).run()?;
            // Megatron's requirements are for CUDA.
            install("--no-deps").arg(MEGATRON).run()
        },
    )?;
    link("stacks", &environment)?;
    Ok(environment)
}

/// Installs the training stacks, and an environment that adds Ray to them.
pub fn stacks_and_ray() -> Result<()> {
    let stacks = training_stacks()?;
    let environment = cached(&cache_name(&[RAY, HUGGING_FACE[0]]), |directory| {
        command(torch()?, "-m venv --system-site-packages")
            .arg(directory)
            .run()?;
        let inherited = stacks.join(SITE_PACKAGES).display().to_string();
        fs::write(directory.join(SITE_PACKAGES).join("stacks.pth"), inherited)?;
        pip_install(directory, RAY).run()
    })?;
    link("ray", &environment)
}

/// Installs one environment with torch, Ray and verl, which needs an older transformers than the other stacks.
pub fn verl() -> Result<()> {
    let environment = cached(&cache_name(&[VERL, RAY]), |directory| {
        command(torch()?, "-m venv --system-site-packages")
            .arg(directory)
            .run()?;
        pip_install(directory, VERL_TRAINER).args([VERL, RAY]).run()
    })?;
    link("verl", &environment)
}

/// Installs the package by which engines rename their processes, into a folder for `PYTHONPATH`.
pub fn setproctitle() -> Result<()> {
    let python = torch()?;
    let folder = cached(&cache_name(&[SETPROCTITLE]), |directory| {
        let install = format!("-m pip install --quiet --root-user-action ignore {SETPROCTITLE} --target");
        command(&python, &install).arg(directory).run()
    })?;
    link("setproctitle", &folder)
}

/// Installs every supported version of CPython. Each has the interpreter in `bin/python`, and a `bin/shared` that
/// takes the interpreter from libpython.
pub fn every_version() -> Result<()> {
    let source = paths::repository().join("tests/stand-in/shared_python.c");
    let versions = cached("pythons-1", |root| {
        for minor in 8..=13 {
            let directory = root.join(format!("3.{minor}"));
            from_conda(&format!("python=3.{minor}"), &directory)?;
            command("cc", "-Wall -Wextra -Werror -o bin/shared")
                .arg(&source)
                .args([
                    "-Llib",
                    "-Wl,-rpath,$ORIGIN/../lib",
                    &format!("-lpython3.{minor}"),
                ])
                .current_dir(directory)
                .run()?;
        }
        Ok(())
    })?;
    link("pythons", &versions)
}

/// Returns an environment with these packages, and without torch.
pub fn environment_with(requirements: &[&str]) -> Result<PathBuf> {
    let python = torch()?;
    cached(&cache_name(requirements), |directory| {
        command(&python, "-m venv").arg(directory).run()?;
        pip_install(directory, "").args(requirements).run()
    })
}

/// The name of the cache's folder for these requirements, with their versions.
pub fn cache_name(requirements: &[&str]) -> String {
    requirements.join("-").replace("==", "-")
}

pub(super) fn pip_install(environment: &Path, arguments: &str) -> Command {
    command(
        environment.join("bin/python"),
        &format!("-m pip install --quiet {arguments}"),
    )
}
