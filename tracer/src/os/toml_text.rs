//! Reads a TOML file that the user has written.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use tracer_analysis::model::Diagnostic;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The file's text, which is not parsed yet. `content` says what it should be, such as `a list of probes`.
pub fn read_toml_text(path: &Path, content: &str) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is larger than 1 MiB, so it is not {content}"
    );
    let Some(text) = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) else {
        bail!(Diagnostic::new("it is not UTF-8 text").with_advice("Save it as UTF-8, as TOML requires."));
    };
    Ok(text)
}
