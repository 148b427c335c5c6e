//! Debian's kernels, busybox and QEMU, unpacked into the cache.
//!
//! apt runs with a state directory of its own, on the mirror that the machine's own apt uses. Nothing is installed,
//! so this works for any architecture and release, and cannot conflict with the machine's packages.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};

use super::machine::MACHINES;
use crate::arch::Arch;
use crate::install::cached;
use crate::paths;
use crate::shell::{Run, command};

/// The release that QEMU and busybox come from.
const TOOLS_RELEASE: &str = "trixie";

pub fn kernel(arch: Arch, release: &str) -> Result<PathBuf> {
    let directory = cached(&format!("linux-{release}-{}", arch.debian()), |directory| {
        let newest = format!("linux-image-cloud-{0}:{0}/{release}", arch.debian());
        let relations = apt("apt-cache", "depends")?.arg(&newest).read()?;
        let package = relations
            .lines()
            .find_map(|line| line.trim().strip_prefix("Depends: "));
        let package = package.with_context(|| format!("{newest} names no kernel"))?;
        take_file(package, "./boot/vmlinuz-*", directory, "vmlinuz")
    })?;
    Ok(directory.join("vmlinuz"))
}

pub fn busybox(arch: Arch) -> Result<PathBuf> {
    let name = format!("busybox-{TOOLS_RELEASE}-{}", arch.debian());
    let package = format!("busybox-static:{}/{TOOLS_RELEASE}", arch.debian());
    let directory = cached(&name, |directory| {
        take_file(&package, "./usr/bin/busybox", directory, "busybox")
    })?;
    Ok(directory.join("busybox"))
}

/// QEMU comes with every library that it needs, and is run by its own release's loader.
pub fn qemu(guest: Arch) -> Result<Command> {
    let root = cached(&format!("qemu-{TOOLS_RELEASE}"), |root| {
        let archives = root.join("archives");
        fs::create_dir_all(archives.join("partial"))?;
        let download = format!("install -qq --download-only --no-install-recommends -t {TOOLS_RELEASE}");
        apt("apt-get", &download)?
            .args(["-o", &format!("Dir::Cache::archives={}", archives.display())])
            .args(["qemu-system-arm", "qemu-system-x86"])
            .run()?;
        for entry in fs::read_dir(&archives)? {
            let package = entry?.path();
            if package.extension().is_some_and(|extension| extension == "deb") {
                command("dpkg-deb", "--extract").arg(package).arg(root).run()?;
            }
        }
        Ok(fs::remove_dir_all(archives)?)
    })?;
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", Arch::HOST.name()));
    let mut qemu = command(libraries.join(Arch::HOST.loader()), "--library-path");
    qemu.arg(&libraries)
        .arg(root.join(format!("usr/bin/qemu-system-{}", guest.name())));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    Ok(qemu)
}

/// Downloads one package, and keeps under `name` the one file of it that `pattern` matches.
fn take_file(package: &str, pattern: &str, directory: &Path, name: &str) -> Result<()> {
    fs::create_dir_all(directory)?;
    apt("apt-get", "download -qq")?
        .arg(package)
        .current_dir(directory)
        .run()?;
    let script =
        r#"dpkg-deb --fsys-tarfile *.deb | tar -xO --wildcards "$1" >"$2" && chmod +x "$2" && rm *.deb"#;
    command("sh", "-c")
        .args([script, "sh", pattern, name])
        .current_dir(directory)
        .run()
}

/// Returns an apt tool that sees no package as installed.
///
/// Mirrors drop old packages, so each run fetches the lists again.
fn apt(tool: &str, arguments: &str) -> Result<Command> {
    static HAS_FRESH_LISTS: AtomicBool = AtomicBool::new(false);
    let state = paths::cache().join("apt");
    let configured = |tool, arguments| {
        let mut command = command(tool, arguments);
        command.arg("--config-file").arg(state.join("apt.conf"));
        command
    };
    if !HAS_FRESH_LISTS.swap(true, Ordering::Relaxed) {
        configure_apt(&state)?;
        configured("apt-get", "update -qq").run()?;
    }
    Ok(configured(tool, arguments))
}

fn configure_apt(state: &Path) -> Result<()> {
    fs::create_dir_all(state.join("lists/partial"))?;
    fs::create_dir_all(state.join("nothing"))?;
    fs::write(state.join("status"), "")?;

    let mirror = mirror()?;
    let releases: BTreeSet<_> = MACHINES
        .iter()
        .map(|machine| machine.release)
        .chain([TOOLS_RELEASE])
        .collect();
    let sources = releases
        .iter()
        .map(|release| format!("deb [target=Packages] {mirror} {release} main\n"));
    fs::write(state.join("sources.list"), sources.collect::<String>())?;

    let configuration = state.join("apt.conf");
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

/// Where the machine's own apt gets Debian from.
fn mirror() -> Result<String> {
    let format = "$(REPO_URI) $(RELEASE) $(COMPONENT)";
    let sources = command("apt-get", "indextargets --no-release-info --format")
        .arg(format)
        .read()?;
    for line in sources.lines() {
        let words: Vec<&str> = line.split(' ').collect();
        // A release with a dash, such as `bookworm-security`, may be on another mirror.
        if let [uri, release, "main"] = words[..]
            && uri.trim_end_matches('/').ends_with("/debian")
            && !release.contains('-')
        {
            return Ok(uri.to_owned());
        }
    }
    bail!("apt has no Debian mirror among its sources: run the VMs on Debian, or in its container image")
}
