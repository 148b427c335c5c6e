//! Reads the text files of `/proc` and of control groups.

use std::fs;
use std::path::Path;

/// The number after a word that starts a line.
pub fn field(text: &str, name: &str) -> Option<f64> {
    let rest = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix([' ', ':']))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The text of a file, or nothing if it cannot be read.
pub fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
