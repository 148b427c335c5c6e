//! The page and the table that `report` and `compare` write beside their result.

use std::path::PathBuf;

use anyhow::Result;
use tracer_analysis::formats::output::{Output, OutputOption};
use tracer_analysis::merge::Inputs;

use super::overwrite::check_output;

/// Where the documents go that the user has asked for.
#[derive(Clone, Default)]
pub struct Documents {
    pub page: Option<PathBuf>,
    pub table: Option<PathBuf>,
}

impl Documents {
    /// Refuses a name that must not be written.
    pub fn check(&self, inputs: &Inputs) -> Result<()> {
        for (path, option) in [(&self.page, OutputOption::Html), (&self.table, OutputOption::Csv)] {
            if let Some(path) = path {
                check_output(inputs.paths(), path, &option.to_string())?;
            }
        }
        Ok(())
    }

    /// Writes those that are wanted. If that fails, an earlier file of the same name stays as it was.
    pub fn save(&self, page: impl FnOnce() -> String, table: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
        if let Some(path) = &self.page {
            Output::save(path, OutputOption::Html, page().as_bytes())?;
        }
        if let Some(path) = &self.table {
            Output::save(path, OutputOption::Csv, &table()?)?;
        }
        Ok(())
    }
}
