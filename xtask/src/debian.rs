//! Debian's kernels, busybox, C library, systemd and QEMU, unpacked into the cache.
//!
//! apt runs with a state directory of its own, on the mirror that the machine's own apt uses. Nothing is installed,
//! so this works for any architecture and release, and cannot conflict with the machine's packages.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};

use crate::arch::Arch;
use crate::install::cached;
use crate::paths;
use crate::shell::{Run, command};

/// The releases whose kernels the VMs boot.
const RELEASES: [&str; 3] = ["bullseye", "bookworm", TOOLS_RELEASE];
/// The release that everything but the kernels comes from.
const TOOLS_RELEASE: &str = "trixie";
/// A shell, and the libraries that npu-trace and the driver's libdcmi may need. The last holds the licence of GCC's.
const BASE_PACKAGES: [&str; 5] = [
    "busybox-static",
    "libc6",
    "libgcc-s1",
    "libstdc++6",
    "gcc-14-base",
];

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

/// The smallest root file system on which npu-trace runs.
pub fn base_system(arch: Arch) -> Result<PathBuf> {
    let commands = command(busybox(Arch::HOST)?, "--list").read()?;
    let directory = cached(&format!("base-{TOOLS_RELEASE}-{}", arch.debian()), |directory| {
        let root = directory.join("root");
        fs::create_dir_all(&root)?;
        apt("apt-get", "download -qq")?
            .args(BASE_PACKAGES.map(|name| format!("{name}:{}/{TOOLS_RELEASE}", arch.debian())))
            .current_dir(directory)
            .run()?;
        extract_all(directory, &root)?;
        let script = "rm -r usr/lib/*/gconv usr/share/man usr/share/lintian
            find usr/share/doc -type f ! -name copyright -delete
            for folder in bin sbin lib lib64; do mkdir -p usr/$folder; ln -s usr/$folder .; done
            mkdir -p etc root tmp var/tmp; chmod 1777 tmp var/tmp
            echo root:x:0:0::/root:/bin/sh >etc/passwd; echo root:x:0: >etc/group";
        command("sh", "-ec").arg(script).current_dir(&root).run()?;
        for name in commands.lines().filter(|name| *name != "busybox") {
            symlink("busybox", root.join("usr/bin").join(name))?;
        }
        Ok(())
    })?;
    Ok(directory.join("root"))
}

/// The files of systemd and of all that it needs, for this machine's architecture.
pub fn systemd() -> Result<PathBuf> {
    with_dependencies("systemd", &["systemd"])
}

/// QEMU comes with every library that it needs, and is run by its own release's loader.
pub fn qemu(guest: Arch) -> Result<Command> {
    let root = with_dependencies("qemu", &["qemu-system-arm", "qemu-system-x86"])?;
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", Arch::HOST.name()));
    let mut qemu = command(libraries.join(Arch::HOST.loader()), "--library-path");
    qemu.arg(&libraries)
        .arg(root.join(format!("usr/bin/qemu-system-{}", guest.name())));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    Ok(qemu)
}

fn with_dependencies(name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(&format!("{name}-{TOOLS_RELEASE}"), |root| {
        let archives = root.join("archives");
        fs::create_dir_all(archives.join("partial"))?;
        let download = format!("install -qq --download-only --no-install-recommends -t {TOOLS_RELEASE}");
        apt("apt-get", &download)?
            .args(["-o", &format!("Dir::Cache::archives={}", archives.display())])
            .args(packages)
            .run()?;
        extract_all(&archives, root)?;
        Ok(fs::remove_dir_all(archives)?)
    })
}

/// Unpacks the packages that are in `folder`, and removes them.
fn extract_all(folder: &Path, root: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let package = entry?.path();
        if package.extension().is_some_and(|extension| extension == "deb") {
            command("dpkg-deb", "--extract").arg(&package).arg(root).run()?;
            fs::remove_file(package)?;
        }
    }
    Ok(())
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
    let sources = RELEASES.map(|release| format!("deb [target=Packages] {mirror} {release} main\n"));
    fs::write(state.join("sources.list"), sources.concat())?;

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
    bail!("apt has no Debian mirror among its sources: run this on Debian, or in its container image")
}
