//! `cargo xtask dist`: what is released.

mod binary;
mod packages;

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use self::packages::PackageContents;
use crate::arch::Arch;
use crate::paths;
use crate::shell::{Run, command, heading};

/// The options of `cargo xtask dist`.
#[derive(clap::Args, Default)]
pub struct Args {
    /// Only for these [default: all]
    architectures: Vec<Arch>,
}

/// Each shell, and where it looks for completions under `share/`.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/npu-trace"),
    ("zsh", "zsh/site-functions/_npu-trace"),
    ("fish", "fish/vendor_completions.d/npu-trace.fish"),
];

pub fn run(args: &Args) -> Result<()> {
    let out = paths::target().join("dist");
    let work = paths::target().join("dist-work");
    for directory in [&out, &work] {
        if directory.exists() {
            fs::remove_dir_all(directory)?;
        }
        fs::create_dir_all(directory)?;
    }
    let share = work.join("share");
    write_shared_files(&binary::build(Arch::HOST)?, &share)?;

    let architectures = if args.architectures.is_empty() {
        Arch::value_variants()
    } else {
        &args.architectures
    };
    for &arch in architectures {
        let contents = PackageContents {
            arch,
            binary: binary::build(arch)?,
            share: share.clone(),
        };
        heading(&format!("Packing for {}", arch.name()));
        contents.pack(&work.join(arch.name()), &out)?;
    }
    command("sh", "-c")
        .arg("sha256sum npu* >SHA256SUMS")
        .current_dir(&out)
        .run()?;
    heading(&format!("Written to {}", out.display()));
    command("ls", "-sh1").arg(out).run()
}

/// The manual pages and completions come from the program itself.
fn write_shared_files(program: &Path, share: &Path) -> Result<()> {
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    command(program, "man-pages").arg(&pages).run()?;
    command("gzip", "-9nr").arg(pages).run()?;
    for (shell, path) in COMPLETIONS {
        let path = share.join(path);
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        command(program, "completions")
            .arg(shell)
            .stdout(File::create(path)?)
            .run()?;
    }
    let documents = share.join("doc/npu-trace");
    fs::create_dir_all(&documents)?;
    command("cp", "-r README.md LICENSE docs deploy")
        .arg(documents)
        .run()
}
