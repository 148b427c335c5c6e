//! The options for the page and the table of `report` and `compare`.

use std::path::PathBuf;

use anyhow::Result;
use tracer_analysis::formats::fs::is_same_file;
use tracer_analysis::model::Usage;

use super::outputs::Force;
use super::terminal;
use crate::commands::documents::Documents;

/// The flags `--html` and `--csv`.
#[derive(clap::Args)]
pub struct DocumentArgs {
    /// Also write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also write a table for a spreadsheet
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,

    #[command(flatten)]
    force: Force,
}

impl DocumentArgs {
    pub fn documents(&self) -> Result<Documents, Usage> {
        if let Some((page, table)) = self.html.as_ref().zip(self.csv.as_ref())
            && (page == table || is_same_file(page, table))
        {
            return Err(Usage::new(
                "--html and --csv name the same file",
                "Give each its own.",
            ));
        }
        Ok(Documents {
            page: self.html.clone(),
            table: self.csv.clone(),
        })
    }
}

/// Writes the documents, and says where they are.
pub fn save(
    documents: &Documents,
    page: impl FnOnce() -> String,
    table: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<()> {
    documents.save(page, table)?;
    if let Some(path) = &documents.page {
        terminal::line(&format!("Page: {}", path.display()));
    }
    if let Some(path) = &documents.table {
        terminal::line(&format!("Table: {}", path.display()));
    }
    Ok(())
}
