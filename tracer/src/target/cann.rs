//! The CANN installation that the job runs on, and whether its MSPTI can be used.
//!
//! The version is for display. Decisions depend on symbols, because release numbers do not follow the changes of API.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tracer_analysis::model::{Notice, NoticeKind};
use tracer_common::control::LOWER_LAYERS;

use super::elf::Elf;
use super::environment::Environment;
use super::maps::{MappedFile, Maps};
use super::process::Process;

/// Any of these libraries shows that a process uses CANN. The first that is mapped locates the installation.
pub const LIBRARIES: [&str; 4] = ["libprofapi.so", "libruntime.so", "libacl_rt.so", "libascendcl.so"];
/// Only libprofapi before CANN 9 has this function, and only libmspti before CANN 9 needs it.
const OLD_GENERATION_FUNCTION: &str = "profRegCtrlCallback";
/// From CANN 8.5 on, libmspti wraps ACL and not the runtime. It calls this function, which ACL gained in that release.
const NEWER_ACL_FUNCTION: &str = "aclrtGetLogicDevIdByUserDevId";
const MAX_VERSION_CHARS: usize = 64;

/// A CANN installation that a process has loaded libraries from.
#[derive(Debug)]
pub struct Install {
    /// The directory of the mapped libraries.
    libraries: PathBuf,
    /// The top folder of the installation, if it could be found.
    root: Option<PathBuf>,
    pub version: Option<String>,
}

/// A libmspti that belongs to the mapped installation. Paths are as the job sees them.
#[derive(Clone, Debug)]
pub struct Mspti {
    pub library: PathBuf,
    /// The names by which libmspti will open [`LOWER_LAYERS`].
    pub lower_layers: [PathBuf; 3],
    /// Whether the installation has the profiling API from before CANN 9.
    pub is_old_generation: bool,
    /// Whether the job has loaded libmspti already.
    pub is_loaded: bool,
}

/// The notice that MSPTI cannot be used, so that the trace has no device data.
pub fn unusable(reason: impl AsRef<str>, advice: impl Into<String>) -> Notice {
    Notice::warning(
        NoticeKind::NoDeviceData,
        format!("no device data: {}", reason.as_ref()),
    )
    .with_advice(advice)
}

/// The notice for a process without CANN.
pub fn not_loaded() -> Notice {
    unusable(
        "this process has not loaded CANN",
        "Use --no-agent if that is as expected.",
    )
}

/// The notice that MSPTI was stopped because the job started its own profiler.
pub fn stopped_for_other_profiler() -> Notice {
    Notice::warning(
        NoticeKind::GaveWay,
        "the job started a profiler of its own, so MSPTI was stopped and the device's data ends there",
    )
    .with_advice("That profiler found the device taken, so its first recording may lack kernels too.")
}

impl Install {
    /// Returns `None` if the process has not loaded CANN.
    pub fn find(process: &Process, maps: &Maps) -> Option<Self> {
        let library = LIBRARIES.iter().find_map(|name| maps.find(name))?;
        let libraries = library.path.parent()?.to_owned();
        let (root, version) = libraries
            .ancestors()
            .take(4)
            .filter(|folder| !folder.ends_with(architecture_folder()))
            .find_map(|root| Some((root.to_owned(), version_in(process, root)?)))
            .unzip();
        let root = root.or_else(|| root_by_layout(&libraries));
        Some(Self {
            libraries,
            root,
            version,
        })
    }

    pub fn directory(&self) -> &Path {
        self.root.as_ref().unwrap_or(&self.libraries)
    }

    /// Finds the libmspti that can be loaded into the job, or says why there is none.
    pub fn mspti(&self, process: &Process, maps: &Maps, environment: &Environment) -> Result<Mspti, Notice> {
        let Some(profapi) = maps.find("libprofapi.so") else {
            let advice = "If the job is still starting, attach again once it has opened its device.";
            return Err(unusable(
                "the job has not loaded libprofapi.so, through which MSPTI works",
                advice,
            ));
        };
        let (library, file) = self.find_library(process, maps, profapi)?;
        let lower_layers = LOWER_LAYERS.map(|name| lower_layer(process, environment, name));
        check_lower_layers(process, maps, &lower_layers)?;

        let unreadable = |error: anyhow::Error| unusable(format!("{error:#}"), "Reinstall CANN's toolkit.");
        let is_old_generation = profapi
            .elf()
            .map_err(unreadable)?
            .export(OLD_GENERATION_FUNCTION)
            .is_some();
        let elf =
            Elf::read(file).map_err(|error| unreadable(error.context(library.display().to_string())))?;
        if !self.matches_release(&elf, maps, is_old_generation) {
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

    /// Whether a libmspti is from the CANN release that the job runs on.
    fn matches_release(&self, mspti: &Elf, maps: &Maps, is_old_generation: bool) -> bool {
        if mspti.mentions(OLD_GENERATION_FUNCTION) != is_old_generation {
            return false;
        }
        if !is_old_generation {
            return true;
        }
        let mut acl_libraries = ["libascendcl.so", "libacl_rt.so"]
            .iter()
            .filter_map(|name| maps.find(name)?.elf().ok());
        let is_too_new = mspti.mentions(NEWER_ACL_FUNCTION)
            && acl_libraries.all(|acl| acl.export(NEWER_ACL_FUNCTION).is_none());
        // No symbol is known to tell ACL 8.3 from 8.5, so here alone the version decides, and only to refuse.
        let is_too_old = self
            .version
            .as_ref()
            .is_some_and(|version| version.starts_with("8.5"))
            && mspti.export("aclrtSetDevice").is_none();
        !is_too_new && !is_too_old
    }

    /// Returns the path of libmspti as the job sees it, and the open file.
    fn find_library(
        &self,
        process: &Process,
        maps: &Maps,
        profapi: &MappedFile,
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
        if !is_at(process, profapi, &profapi.path) {
            return Err(replaced(profapi));
        }
        let in_root = ["lib64", "tools/mspti/lib64"]
            .iter()
            .filter_map(|part| Some(self.root.as_ref()?.join(part)));
        let mut paths = std::iter::once(self.libraries.clone())
            .chain(in_root)
            .map(|folder| folder.join("libmspti.so"));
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

/// An installation with no version file may still keep its libraries in `ROOT/ARCH-linux` or one folder below it.
fn root_by_layout(libraries: &Path) -> Option<PathBuf> {
    let mut nearest = libraries.ancestors().take(2);
    let folder = nearest.find(|folder| folder.ends_with(architecture_folder()))?;
    folder.parent().map(Path::to_owned)
}

/// Refuses a libmspti that would load a second copy of a library that the job has already.
fn check_lower_layers(process: &Process, maps: &Maps, paths: &[PathBuf]) -> Result<(), Notice> {
    for (name, path) in LOWER_LAYERS.iter().zip(paths) {
        if path.is_absolute()
            && let Some(mapped) = maps.find(name)
            && !is_at(process, mapped, path)
        {
            let wanted = path.display();
            let mapped = mapped.path.display();
            return Err(unusable(
                format!("ASCEND_HOME_PATH would make libmspti load {wanted}, but the job runs on {mapped}"),
                "When the job is next started, source the set_env.sh of one CANN installation only.",
            ));
        }
    }
    Ok(())
}

/// libmspti opens `$ASCEND_HOME_PATH/lib64/NAME` if that exists, and else leaves the search to the loader.
fn lower_layer(process: &Process, environment: &Environment, name: &str) -> PathBuf {
    let home = environment.get("ASCEND_HOME_PATH");
    home.and_then(|home| process.resolve(&Path::new(home).join("lib64").join(name)))
        .unwrap_or_else(|| name.into())
}

/// Whether `path` leads to the same file that is mapped.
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
        Some(
            value
                .trim()
                .trim_end_matches(']')
                .chars()
                .take(MAX_VERSION_CHARS)
                .collect(),
        )
    })
}
