//! A built tree of the stand-in: the shared one, or a private copy that a test may damage.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use tempfile::TempDir;

use crate::settings;

/// A built tree of the stand-in for CANN. A private copy is removed when its last clone is dropped.
#[derive(Clone)]
pub struct StandIn {
    root: PathBuf,
    _copy: Option<Arc<TempDir>>,
}

impl StandIn {
    /// The tree that all tests share. A test must not change it.
    pub fn shared() -> Self {
        match settings::libmspti() {
            Some(_) => Self::private(),
            None => Self::at(settings::stand_in()),
        }
    }

    /// A copy of the shared tree, which the test may change.
    pub fn private() -> Self {
        let copy = Self::at(settings::stand_in()).copy();
        if let Some(library) = settings::libmspti() {
            fs::copy(library, copy.libmspti()).expect("NPU_TRACE_TEST_LIBMSPTI names a file");
        }
        copy
    }

    /// Another build, such as one of another generation.
    pub fn at(root: PathBuf) -> Self {
        assert!(
            root.join("bin/trainer").exists(),
            "no stand-in in {}: run `cargo xtask build`",
            root.display()
        );
        Self { root, _copy: None }
    }

    /// Copies this tree into a temporary directory that any user may read.
    pub fn copy(&self) -> Self {
        let directory = scratch_directory();
        for part in ["Ascend", "bin", "site-packages", "spare"] {
            copy_tree(&self.root.join(part), &directory.path().join(part))
                .expect("the stand-in can be copied");
        }
        Self {
            root: directory.path().into(),
            _copy: Some(Arc::new(directory)),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn trainer(&self) -> PathBuf {
        self.root.join("bin/trainer")
    }

    /// The installation, as `ASCEND_HOME_PATH` would name it.
    pub fn cann(&self) -> PathBuf {
        let before_8_5 = self.root.join("Ascend/ascend-toolkit/latest");
        if before_8_5.exists() {
            before_8_5
        } else {
            self.root.join("Ascend/cann")
        }
    }

    pub fn libmspti(&self) -> PathBuf {
        self.cann().join("tools/mspti/lib64/libmspti.so")
    }
}

/// A temporary directory that any user may read.
pub fn scratch_directory() -> TempDir {
    let permissions = fs::Permissions::from_mode(0o755);
    tempfile::Builder::new()
        .prefix("npu-trace-test-")
        .permissions(permissions)
        .tempdir()
        .unwrap()
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_symlink() {
        symlink(fs::read_link(from)?, to)
    } else if from.is_dir() {
        fs::create_dir(to)?;
        fs::read_dir(from)?.try_for_each(|entry| {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(&name))
        })
    } else {
        fs::copy(from, to).map(drop)
    }
}
