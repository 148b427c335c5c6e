//! The same files as a tarball, a deb, an rpm and a wheel, and the binary as a container image.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::arch::Arch;
use crate::images::Image;
use crate::install;
use crate::setup::python;
use crate::shell::{Run, command};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENSE: &str = env!("CARGO_PKG_LICENSE");
const SUMMARY: &str = "Trace a running Ascend NPU training job, with no preparation";
const SYSTEMD_UNITS: &str = "usr/lib/systemd/system";

/// The files that every package for one architecture holds.
pub struct PackageContents {
    pub arch: Arch,
    pub binary: PathBuf,
    /// The folder with the manual, the completions and the documents.
    pub share: PathBuf,
}

impl PackageContents {
    pub fn pack(&self, work: &Path, out: &Path) -> Result<()> {
        install::programs(&[("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")])?;
        self.tarball(work, out)?;
        self.deb(&work.join("deb"), out)?;
        self.rpm(&work.join("rpm"), out)?;
        self.wheel(&work.join("wheel"), out)?;
        let archive = out.join(format!("npu-trace-{VERSION}-{}.oci.tar", self.arch.name()));
        Image::of_tracer(&self.binary, self.arch, VERSION).write(&work.join("image"), &archive)
    }

    fn lay_out(&self, programs: &Path, prefix: &Path) -> Result<()> {
        fs::create_dir_all(prefix)?;
        command("install", "-D -m 755")
            .arg(&self.binary)
            .arg(programs.join("npu-trace"))
            .run()?;
        command("cp", "-r").arg(&self.share).arg(prefix).run()?;
        command("chmod", "-R u=rwX,go=rX").arg(prefix).run()
    }

    /// Lays the files out under `/usr`, with the monitor's systemd unit, which is not enabled.
    fn lay_out_system(&self, root: &Path) -> Result<()> {
        self.lay_out(&root.join("usr/bin"), &root.join("usr"))?;
        command("install", "-D -m 644 deploy/npu-trace-monitor.service -t")
            .arg(root.join(SYSTEMD_UNITS))
            .run()
    }

    fn tarball(&self, work: &Path, out: &Path) -> Result<()> {
        let name = format!("npu-trace-{VERSION}-{}", self.arch.name());
        self.lay_out(&work.join(&name).join("bin"), &work.join(&name))?;
        let archive = out.join(format!("{name}.tar.gz"));
        command("tar", "--sort name --owner 0 --group 0 -czf")
            .arg(archive)
            .arg(name)
            .current_dir(work)
            .run()
    }

    fn deb(&self, root: &Path, out: &Path) -> Result<()> {
        self.lay_out_system(root)?;
        fs::rename(
            root.join("usr/share/zsh/site-functions"),
            root.join("usr/share/zsh/vendor-completions"),
        )?;
        command("install", "-d -m 755").arg(root.join("DEBIAN")).run()?;
        let control = format!(
            "Package: npu-trace\nVersion: {VERSION}\nArchitecture: {}\nSection: devel\nPriority: optional\n\
             Maintainer: The npu-trace project\nDepends: libc6 (>= 2.17)\nDescription: {SUMMARY}\n",
            self.arch.debian()
        );
        fs::write(root.join("DEBIAN/control"), control)?;
        command("dpkg-deb", "--root-owner-group -Zgzip --build")
            .arg(root)
            .arg(out)
            .read()?;
        Ok(())
    }

    fn rpm(&self, work: &Path, out: &Path) -> Result<()> {
        self.lay_out_system(&work.join("files"))?;
        // The rpm of hosts as old as glibc 2.17 unpacks gzip, and the binary must stay as it is.
        let spec = format!(
            "%global _binary_payload w9.gzdio\n%global __os_install_post %nil\n%global _build_id_links none\n\
             Name: npu-trace\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: {LICENSE}\n\
             AutoReqProv: no\nRequires: glibc >= 2.17\n%description\n{SUMMARY}.\n\
             %install\ncp -a %_topdir/files/. %buildroot\n\
             %files\n/usr/bin/npu-trace\n/{SYSTEMD_UNITS}/*\n/usr/share/doc/npu-trace\n/usr/share/man/man1/*\n/usr/share/*sh*/*/*npu-trace*\n"
        );
        fs::write(work.join("npu-trace.spec"), spec)?;
        let macros = [
            format!("_topdir {}", work.display()),
            format!("_rpmdir {}", out.display()),
            "_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm".into(),
        ];
        command(
            "rpmbuild",
            &format!("--quiet -bb --target {}-linux", self.arch.name()),
        )
        .args(macros.iter().flat_map(|definition| ["--define", definition]))
        .arg(work.join("npu-trace.spec"))
        .run()
    }

    fn wheel(&self, root: &Path, out: &Path) -> Result<()> {
        let data = root.join(format!("npu_trace-{VERSION}.data"));
        let dist_info = root.join(format!("npu_trace-{VERSION}.dist-info"));
        self.lay_out(&data.join("scripts"), &data.join("data"))?;
        fs::create_dir(&dist_info)?;
        let metadata = format!(
            "Metadata-Version: 2.1\nName: npu-trace\nVersion: {VERSION}\nSummary: {SUMMARY}\nLicense: {LICENSE}\n"
        );
        fs::write(dist_info.join("METADATA"), metadata)?;
        // The second name is for a pip before 20.3.
        let tags = ["manylinux_2_17", "manylinux2014"]
            .map(|platform| format!("Tag: py3-none-{platform}_{}\n", self.arch.name()));
        fs::write(
            dist_info.join("WHEEL"),
            format!(
                "Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\n{}",
                tags.concat()
            ),
        )?;
        command(python::wheel_packer()?, "pack --dest-dir")
            .arg(out)
            .arg(root)
            .read()?;
        Ok(())
    }
}
