//! The checksum of the sources, which is the version of the protocol between hosts.
//!
//! It is the same in every checkout and for both architectures. Cargo.toml also names this file as a test.

use std::path::Path;
use std::{fs, io};

use walkdir::WalkDir;

/// Any change to what travels between hosts changes a Rust or Python file in one of these folders.
pub const PROTOCOL_SOURCES: [&str; 3] = ["tracer/src", "tracer-analysis/src", "tracer-agent/python"];

pub fn of_sources(workspace: &Path) -> io::Result<u32> {
    let mut checksum = 0;
    for folder in PROTOCOL_SOURCES {
        for entry in WalkDir::new(workspace.join(folder)).sort_by_file_name() {
            let path = entry?.into_path();
            let is_source = path
                .extension()
                .is_some_and(|extension| extension == "rs" || extension == "py");
            if is_source {
                checksum = crc32c::crc32c_append(checksum, &fs::read(path)?);
            }
        }
    }
    Ok(checksum)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const SOURCES: [&str; 3] = [
        "tracer/src/worker/protocol.rs",
        "tracer-analysis/src/model/notice.rs",
        "tracer-agent/python/bridge.py",
    ];

    /// The checksum of a new checkout, in which one file may have other contents or be added.
    fn checksum_with(changed_file: Option<&str>) -> u32 {
        let checkout = TempDir::new().unwrap();
        for name in SOURCES {
            let path = checkout.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "original").unwrap();
        }
        if let Some(name) = changed_file {
            fs::write(checkout.path().join(name), "changed").unwrap();
        }
        of_sources(checkout.path()).unwrap()
    }

    #[test]
    fn the_version_changes_with_any_source_file() {
        for name in SOURCES {
            assert_ne!(checksum_with(Some(name)), checksum_with(None), "{name}");
        }
    }

    #[test]
    fn the_version_depends_neither_on_the_checkout_nor_on_other_files() {
        assert_eq!(
            checksum_with(Some("tracer-agent/python/bridge.pyc")),
            checksum_with(None)
        );
    }

    #[test]
    fn the_binary_is_built_with_the_version_of_these_sources() {
        let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let expected = format!("{:08x}", of_sources(&workspace).unwrap());
        assert_eq!(option_env!("NPU_TRACE_SOURCE_CHECKSUM"), Some(expected.as_str()));
    }
}
