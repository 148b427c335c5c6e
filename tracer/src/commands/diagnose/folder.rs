//! The folder that `diagnose` leaves.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, ensure};
use tracer_analysis::formats::fs::linux::create_directories;
use tracer_analysis::formats::output::{Output, OutputOption};
use tracer_analysis::model::{Diagnose, Diagnostic, Usage};

pub const PAGE: &str = "report.html";
pub const RESULT: &str = "diagnosis.json";
pub const TRACE: &str = "trace.pftrace";
pub const TENSORS: &str = "monitor_output";

/// A folder that had nothing in it. If it is new and still empty when this is dropped, it is removed.
pub struct Folder {
    pub path: PathBuf,
    is_new: bool,
}

impl Folder {
    /// Makes the folder, so that a bad path is found before the job is touched.
    pub fn create(named: Option<&Path>) -> Result<Self> {
        let path = named.map_or_else(unused_name, Into::into);
        let is_new = !path.exists();
        let is_empty = || io::Result::Ok(fs::read_dir(&path)?.next().is_none());
        let is_empty = create_directories(&path).and_then(|()| is_empty()).diagnose(|| {
            Diagnostic::new(format!("cannot make the folder {}", path.display()))
                .with_advice("Name another with -o.")
        })?;
        ensure!(
            is_empty,
            Usage::new(
                format!("the folder {} is not empty", path.display()),
                "Name a new one, so that two diagnoses are not mixed."
            )
        );
        Ok(Self { path, is_new })
    }

    pub fn save(&self, name: &str, content: &str) -> Result<()> {
        Output::save(&self.path.join(name), OutputOption::Output, content.as_bytes())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.is_new {
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn unused_name() -> PathBuf {
    let stem = jiff::Zoned::now()
        .strftime("npu-trace-diagnosis-%Y%m%d-%H%M%S")
        .to_string();
    let mut path = PathBuf::from(&stem);
    for number in 2.. {
        if !path.exists() {
            break;
        }
        path = format!("{stem}-{number}").into();
    }
    path
}
