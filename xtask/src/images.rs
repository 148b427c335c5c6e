//! Container images, which are written from local files with no container engine and no registry.
//!
//! An archive is an OCI image layout. It also has the `manifest.json` that Docker before 25 needs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::arch::Arch;
use crate::shell::{Run, command, heading};
use crate::{build, debian, paths};

const SEARCH_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
/// With these options, the same files always give the same archive.
const TAR: &str =
    "--create --sort name --owner 0 --group 0 --numeric-owner --mtime @0 --mode u+rw,go+rX --file";

/// Files on top of busybox and glibc.
pub struct Image {
    /// With the tag. The registry `localhost` makes sure that no cluster pulls a stranger's image of that name.
    name: String,
    arch: Arch,
    /// Each file or folder, and its path in the image.
    files: Vec<(PathBuf, String)>,
    /// What runs when the user gives no command.
    command: &'static [&'static str],
}

/// `cargo xtask images`: the images of the Kubernetes tests.
pub fn run() -> Result<()> {
    build::run()?;
    heading("Packing the images of the Kubernetes tests");
    let out = paths::target().join("images");
    let work = out.join("work");
    Image::of_tracer(&paths::tracer(), Arch::HOST, "test").write(&work, &out.join("npu-trace.tar"))?;
    let parts = ["Ascend", "bin", "site-packages"];
    let stand_in = Image {
        name: "localhost/stand-in:test".into(),
        arch: Arch::HOST,
        files: parts
            .map(|part| (paths::stand_in().join(part), format!("stand-in/{part}")))
            .into(),
        command: &["sleep", "infinity"],
    };
    stand_in.write(&work, &out.join("stand-in.tar"))
}

impl Image {
    pub fn of_tracer(binary: &Path, arch: Arch, tag: &str) -> Self {
        Self {
            name: format!("localhost/npu-trace:{tag}"),
            arch,
            files: vec![
                (binary.into(), "usr/bin/npu-trace".into()),
                (
                    paths::repository().join("LICENSE"),
                    "usr/share/doc/npu-trace/LICENSE".into(),
                ),
            ],
            command: &["npu-trace", "--help"],
        }
    }

    /// `work` is a folder that this creates and removes.
    pub fn write(&self, work: &Path, archive: &Path) -> Result<()> {
        if work.exists() {
            fs::remove_dir_all(work)?;
        }
        let layout = Layout::create(work.join("layout"))?;
        let layers = [
            layout.add_layer(&debian::base_system(self.arch)?)?,
            layout.add_layer(&self.copy_files(work.join("files"))?)?,
        ];
        let platform = json!({ "os": "linux", "architecture": self.arch.debian() });
        let mut config = platform.clone();
        config["config"] = json!({ "Env": [SEARCH_PATH], "Cmd": self.command });
        // The layers are not compressed, so their digests are also those of their content.
        config["rootfs"] = json!({ "type": "layers", "diff_ids": layers.each_ref().map(Blob::digest) });
        let config = layout.add_json(&config)?;
        let manifest = layout.add_json(&json!({
            "schemaVersion": 2,
            "mediaType": media_type("manifest.v1+json"),
            "config": config.descriptor("config.v1+json"),
            "layers": layers.each_ref().map(|layer| layer.descriptor("layer.v1.tar")),
        }))?;

        let mut entry = manifest.descriptor("manifest.v1+json");
        entry["platform"] = platform;
        entry["annotations"] =
            json!({ "io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": self.name });
        layout.write("index.json", &json!({ "schemaVersion": 2, "manifests": [entry] }))?;
        layout.write(
            "manifest.json",
            &json!([{ "Config": config.path(), "RepoTags": [self.name], "Layers": layers.each_ref().map(Blob::path) }]),
        )?;
        command("tar", TAR)
            .arg(archive)
            .args(["blobs", "index.json", "manifest.json", "oci-layout"])
            .current_dir(&layout.folder)
            .run()?;
        Ok(fs::remove_dir_all(work)?)
    }

    fn copy_files(&self, root: PathBuf) -> Result<PathBuf> {
        for (from, to) in &self.files {
            let to = root.join(to);
            fs::create_dir_all(to.parent().context("a file has a directory")?)?;
            // `-H` follows only the link that is named.
            command("cp", "-RH").arg(from).arg(to).run()?;
        }
        Ok(root)
    }
}

/// The folder that becomes an image's archive.
struct Layout {
    folder: PathBuf,
}

/// A file of a [`Layout`], which is named by its content.
struct Blob {
    sha256: String,
    size: u64,
}

impl Layout {
    fn create(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(folder.join("blobs/sha256"))?;
        let layout = Self { folder };
        layout.write("oci-layout", &json!({ "imageLayoutVersion": "1.0.0" }))?;
        Ok(layout)
    }

    fn write(&self, name: &str, content: &Value) -> Result<PathBuf> {
        let path = self.folder.join(name);
        fs::write(&path, content.to_string())?;
        Ok(path)
    }

    fn add_layer(&self, root: &Path) -> Result<Blob> {
        let draft = self.folder.join("draft");
        command("tar", TAR).arg(&draft).arg(".").current_dir(root).run()?;
        self.add(&draft)
    }

    fn add_json(&self, content: &Value) -> Result<Blob> {
        self.add(&self.write("draft", content)?)
    }

    /// Moves a file among the blobs.
    fn add(&self, file: &Path) -> Result<Blob> {
        let line = command("sha256sum", "--zero").arg(file).read()?;
        let (sha256, _) = line.split_once(' ').context("sha256sum printed no sum")?;
        let blob = Blob {
            sha256: sha256.into(),
            size: file.metadata()?.len(),
        };
        fs::rename(file, self.folder.join(blob.path()))?;
        Ok(blob)
    }
}

impl Blob {
    fn path(&self) -> String {
        format!("blobs/sha256/{}", self.sha256)
    }

    fn digest(&self) -> String {
        format!("sha256:{}", self.sha256)
    }

    fn descriptor(&self, kind: &str) -> Value {
        json!({ "mediaType": media_type(kind), "digest": self.digest(), "size": self.size })
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}
