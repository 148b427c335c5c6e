//! Debian's kernels, busybox and QEMU, unpacked into the cache.
//!
//! apt runs with a state directory of its own, on the mirror that the machine's own apt uses. Nothing is installed,
//! so this works for any architecture and release, and cannot conflict with the machine's packages.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::machine::{Arch, MACHINES};
use crate::shell::{output, run};

/// The release that QEMU and busybox come from.
const TOOLS_RELEASE: &str = "trixie";

pub struct Debian {
    cache: PathBuf,
    has_fresh_lists: Cell<bool>,
}

impl Debian {
    pub fn new(cache: PathBuf) -> Self {
        Self { cache, has_fresh_lists: Cell::new(false) }
    }

    pub fn kernel(&self, arch: Arch, release: &str) -> Result<PathBuf> {
        self.cached(&format!("linux-{release}-{}", arch.debian()), |image| {
            let newest = format!("linux-image-cloud-{0}:{0}/{release}", arch.debian());
            let relations = output(self.apt("apt-cache")?.args(["depends", &newest]))?;
            let package = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
            let package = package.with_context(|| format!("{newest} names no kernel"))?;
            self.take_file(package, "./boot/vmlinuz-*", image)
        })
    }

    pub fn busybox(&self, arch: Arch) -> Result<PathBuf> {
        self.cached(&format!("busybox-{}", arch.debian()), |directory| {
            fs::create_dir_all(directory)?;
            let package = format!("busybox-static:{}/{TOOLS_RELEASE}", arch.debian());
            self.take_file(&package, "./usr/bin/busybox", &directory.join("busybox"))
        })
        .map(|directory| directory.join("busybox"))
    }

    /// QEMU with every library that it needs, run by its own release's loader.
    pub fn qemu(&self, guest: Arch) -> Result<Command> {
        let root = self.cached(&format!("qemu-{TOOLS_RELEASE}"), |root| {
            let archives = self.empty_archives()?;
            run(self
                .apt("apt-get")?
                .args(["install", "-qq", "--download-only", "--no-install-recommends"])
                .args(["--target-release", TOOLS_RELEASE, "qemu-system-arm", "qemu-system-x86"]))?;
            for package in packages_in(&archives)? {
                run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(root))?;
            }
            self.empty_archives().map(drop)
        })?;
        let libraries = root.join(format!("usr/lib/{}-linux-gnu", Arch::HOST.name()));
        let mut qemu = Command::new(libraries.join(Arch::HOST.loader()));
        qemu.arg("--library-path").arg(&libraries);
        qemu.arg(root.join(format!("usr/bin/qemu-system-{}", guest.name())));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(root.join(firmware));
        }
        Ok(qemu)
    }

    /// What `make` creates gets its name only when it is whole, so an interrupted fetch starts again.
    fn cached(&self, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let (finished, partial) = (self.cache.join(name), self.cache.join(format!("{name}.partial")));
        if !finished.exists() {
            eprintln!("fetching {name}");
            fs::create_dir_all(&self.cache)?;
            let _ = fs::remove_dir_all(&partial);
            make(&partial).with_context(|| format!("cannot fetch {name}"))?;
            fs::rename(&partial, &finished)?;
        }
        Ok(finished)
    }

    /// Downloads one package, and keeps the one file of it that `pattern` matches.
    fn take_file(&self, package: &str, pattern: &str, destination: &Path) -> Result<()> {
        let archives = self.empty_archives()?;
        run(self.apt("apt-get")?.current_dir(&archives).args(["download", "-qq", package]))?;
        let script = r#"dpkg-deb --fsys-tarfile ./*.deb | tar -xO --wildcards "$1" >"$2" && chmod 755 "$2""#;
        run(Command::new("sh").current_dir(&archives).args(["-c", script, "sh", pattern]).arg(destination))?;
        self.empty_archives().map(drop)
    }

    fn empty_archives(&self) -> Result<PathBuf> {
        let archives = self.cache.join("apt/archives");
        let _ = fs::remove_dir_all(&archives);
        fs::create_dir_all(archives.join("partial"))?;
        Ok(archives)
    }

    /// An apt tool that sees no package as installed. The lists are brought up to date once in each run.
    fn apt(&self, tool: &str) -> Result<Command> {
        let configuration = self.cache.join("apt/apt.conf");
        let configured = |tool: &str| {
            let mut command = Command::new(tool);
            command.arg("--config-file").arg(&configuration);
            command
        };
        if !self.has_fresh_lists.get() {
            self.configure_apt(&configuration)?;
            run(configured("apt-get").args(["update", "-qq"]))?;
            self.has_fresh_lists.set(true);
        }
        Ok(configured(tool))
    }

    fn configure_apt(&self, configuration: &Path) -> Result<()> {
        let state = self.cache.join("apt");
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::create_dir_all(state.join("nothing"))?;
        fs::write(state.join("status"), "")?;

        let mirror = mirror()?;
        let releases: BTreeSet<_> = MACHINES.iter().map(|it| it.release).chain([TOOLS_RELEASE]).collect();
        let sources = releases.iter().map(|release| format!("deb [target=Packages] {mirror} {release} main\n"));
        fs::write(state.join("sources.list"), sources.collect::<String>())?;

        let state = state.display();
        let settings = format!(
            r##"Dir::State "{state}";
Dir::State::status "{state}/status";
Dir::Cache "{state}";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Etc::sourcelist "{state}/sources.list";
Dir::Etc::sourceparts "{state}/nothing";
APT::Architectures {{ "amd64"; "arm64"; }};
APT::Sandbox::User "root";
#clear APT::Update;
"##
        );
        Ok(fs::write(configuration, settings)?)
    }
}

/// Where the machine's own apt gets Debian from.
fn mirror() -> Result<String> {
    let format = "$(REPO_URI) $(RELEASE) $(COMPONENT)";
    let sources = output(Command::new("apt-get").args(["indextargets", "--no-release-info", "--format", format]))?;
    let debian = sources.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [uri, release, "main"] if uri.trim_end_matches('/').ends_with("/debian") && !release.contains('-') => {
            Some(uri.to_owned())
        }
        _ => None,
    });
    debian.context("apt has no Debian mirror among its sources: run the VMs on Debian, or in its container image")
}

fn packages_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|extension| extension == "deb")).collect())
}
