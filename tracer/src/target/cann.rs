//! The CANN installation that the job runs on, and whether its MSPTI can be used.
//!
//! The version is for display. What is done depends on symbols alone, as releases and generations do not line up.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tracer_analysis::model::{Notice, NoticeKind};
use tracer_common::control::LOWER_LAYERS;

use super::elf::Elf;
use super::{Environment, MappedFile, Maps, Process};

/// Any of these shows that a process uses CANN. The first that is mapped stands for the installation.
pub const LIBRARIES: [&str; 4] = ["libprofapi.so", "libruntime.so", "libacl_rt.so", "libascendcl.so"];
/// Only libprofapi before CANN 9 has it, and only libmspti before CANN 9 needs it.
const OLD_GENERATION_FUNCTION: &str = "profRegCtrlCallback";
const NEWER_ACL_FUNCTION: &str = "aclrtGetLogicDevIdByUserDevId";

#[derive(Debug)]
pub struct Install {
    /// The directory of the mapped libraries.
    libraries: PathBuf,
    root: Option<PathBuf>,
    pub version: Option<String>,
}

/// A libmspti that belongs to the mapped installation. Paths are as the job sees them.
#[derive(Clone, Debug)]
pub struct Mspti {
    pub library: PathBuf,
    /// The names by which it will open [`LOWER_LAYERS`].
    pub lower_layers: [PathBuf; 3],
    pub is_old_generation: bool,
    /// It is in the job already.
    pub is_loaded: bool,
}

pub fn unusable(reason: impl AsRef<str>, advice: impl Into<String>) -> Notice {
    Notice::warning(
        NoticeKind::NoDeviceData,
        format!("no device data: {}", reason.as_ref()),
    )
    .with_advice(advice)
}

pub fn not_loaded() -> Notice {
    unusable(
        "this process has not loaded CANN",
        "Use --no-agent if that is as expected.",
    )
}

pub fn gave_way() -> Notice {
    Notice::warning(
        NoticeKind::GaveWay,
        "the job started a profiler of its own, so MSPTI was stopped and the device's data ends there",
    )
    .with_advice("That profiler found the device taken, so its first recording may lack kernels too.")
}

impl Install {
    pub fn find(process: &Process, maps: &Maps) -> Option<Self> {
        let libraries = LIBRARIES
            .iter()
            .find_map(|name| maps.find(name))?
            .path
            .parent()?
            .to_owned();
        let found = libraries
            .ancestors()
            .take(4)
            .filter(|folder| !folder.ends_with(architecture_folder()))
            .find_map(|root| Some((root.to_owned(), version_in(process, root)?)));
        let (root, version) = found.unzip();
        let by_layout = || {
            libraries
                .ancestors()
                .take(2)
                .find(|it| it.ends_with(architecture_folder()))?
                .parent()
        };
        let root = root.or_else(|| by_layout().map(Path::to_owned));
        Some(Self {
            libraries,
            root,
            version,
        })
    }

    pub fn directory(&self) -> &Path {
        self.root.as_ref().unwrap_or(&self.libraries)
    }

    pub fn mspti(&self, process: &Process, maps: &Maps, environment: &Environment) -> Result<Mspti, Notice> {
        let Some(switchboard) = maps.find("libprofapi.so") else {
            let advice = "If the job is still starting, attach again once it has opened its device.";
            return Err(unusable(
                "the job has not loaded libprofapi.so, through which MSPTI works",
                advice,
            ));
        };
        let (library, file) = self.find_library(process, maps, switchboard)?;
        let lower_layers = LOWER_LAYERS.map(|name| lower_layer(process, environment, name));
        for (name, path) in LOWER_LAYERS
            .iter()
            .zip(&lower_layers)
            .filter(|(_, path)| path.is_absolute())
        {
            if let Some(mapped) = maps.find(name).filter(|mapped| !is_at(process, mapped, path)) {
                let (wanted, mapped) = (path.display(), mapped.path.display());
                return Err(unusable(
                    format!(
                        "ASCEND_HOME_PATH would make libmspti load {wanted}, but the job runs on {mapped}"
                    ),
                    "When the job is next started, source the set_env.sh of one CANN installation only.",
                ));
            }
        }

        let unreadable = |error: anyhow::Error| unusable(format!("{error:#}"), "Reinstall CANN's toolkit.");
        let is_old_generation = switchboard
            .elf()
            .map_err(unreadable)?
            .export(OLD_GENERATION_FUNCTION)
            .is_some();
        let elf =
            Elf::read(file).map_err(|error| unreadable(error.context(library.display().to_string())))?;
        // From 8.5 on libmspti wraps ACL and not the runtime, and calls a function of ACL's that came with it.
        let mut acl = ["libascendcl.so", "libacl_rt.so"]
            .iter()
            .filter_map(|name| maps.find(name)?.elf().ok());
        let lacks_acl =
            elf.mentions(NEWER_ACL_FUNCTION) && acl.all(|acl| acl.export(NEWER_ACL_FUNCTION).is_none());
        // No symbol is known to tell ACL 8.3 from 8.5, so here alone the version decides, and only to refuse.
        let is_too_old = self.version.as_ref().is_some_and(|it| it.starts_with("8.5"))
            && elf.export("aclrtSetDevice").is_none();
        if elf.mentions(OLD_GENERATION_FUNCTION) != is_old_generation
            || (is_old_generation && (lacks_acl || is_too_old))
        {
            return Err(unusable(
                format!(
                    "{} is from another CANN release than the one that the job runs on",
                    library.display()
                ),
                "Install the MSPTI package of the job's own release.",
            ));
        }
        Ok(Mspti {
            library,
            lower_layers,
            is_old_generation,
            is_loaded: maps.find("libmspti.so").is_some(),
        })
    }

    fn find_library(
        &self,
        process: &Process,
        maps: &Maps,
        switchboard: &MappedFile,
    ) -> Result<(PathBuf, File), Notice> {
        let replaced = |file: &MappedFile| {
            let reason = format!(
                "{} has been replaced since the job loaded it",
                file.path.display()
            );
            unusable(
                reason,
                "The installed MSPTI may not match the running job. Trace it after its next restart.",
            )
        };
        if let Some(loaded) = maps.find("libmspti.so") {
            // The loader knows a loaded library by its path, even if the file has gone.
            return loaded
                .open()
                .map(|file| (loaded.path.clone(), file))
                .map_err(|_| replaced(loaded));
        }
        if !is_at(process, switchboard, &switchboard.path) {
            return Err(replaced(switchboard));
        }
        let in_root = ["lib64", "tools/mspti/lib64"]
            .iter()
            .filter_map(|part| Some(self.root.as_ref()?.join(part)));
        let mut paths = std::iter::once(self.libraries.clone())
            .chain(in_root)
            .map(|it| it.join("libmspti.so"));
        paths
            .find_map(|path| Some((process.resolve(&path)?, process.open_file(&path)?)))
            .ok_or_else(|| {
                let root = self.directory().display();
                let advice =
                    "Install the MSPTI package of this CANN release there. The job need not be restarted.";
                unusable(format!("there is no libmspti.so in {root}"), advice)
            })
    }
}

/// libmspti opens `$ASCEND_HOME_PATH/lib64/NAME` if that exists, and else leaves the search to the loader.
fn lower_layer(process: &Process, environment: &Environment, name: &str) -> PathBuf {
    let home = environment.get("ASCEND_HOME_PATH");
    home.and_then(|home| process.resolve(&Path::new(home).join("lib64").join(name)))
        .unwrap_or_else(|| name.into())
}

fn is_at(process: &Process, mapped: &MappedFile, path: &Path) -> bool {
    let identity = |file: File| {
        file.metadata()
            .ok()
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    let on_disk = process.open_file(path).and_then(identity);
    on_disk.is_some() && on_disk == mapped.open().ok().and_then(identity)
}

fn architecture_folder() -> String {
    format!("{}-linux", std::env::consts::ARCH)
}

/// CANN comes as the packages toolkit, nnae and nnrt. Each leaves a file of its own, in one of two folders.
fn version_in(process: &Process, root: &Path) -> Option<String> {
    let mut files = vec![(PathBuf::from("share/info/runtime/version.info"), "Version=")];
    for package in ["toolkit", "nnae", "nnrt"] {
        let name = format!("ascend_{package}_install.info");
        files.push((Path::new(&architecture_folder()).join(&name), "version="));
        files.push((name.into(), "version="));
    }
    files.push(("version.cfg".into(), "toolkit_running_version="));
    files.into_iter().find_map(|(file, key)| {
        let text = process.read_text(&root.join(file))?;
        // The last form is `[internal:release]`.
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(key))?
            .rsplit(':')
            .next()?;
        Some(value.trim().trim_end_matches(']').chars().take(64).collect())
    })
}
