//! Checks that imports go one way: down the order of each crate's folders, and never in a circle.
//!
//! An import is a `use` item or a path in the code. The check reads syntax only, so it does not see method calls,
//! and it takes `use folder::*` as an import of the folder's `mod.rs`.
//!
//! Code under `#[cfg(test)]` may form circles. A whole file under it, such as a `tests.rs`, may import anything.

mod circles;
mod order;
mod parse;
mod resolve;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use walkdir::WalkDir;

use self::parse::SourceFile;

/// The folder that holds the root file of each crate.
const CRATES: [&str; 9] = [
    "tracer/src",
    "tracer-agent/src",
    "tracer-analysis/src",
    "tracer-common/src",
    "tracer-ebpf/src",
    "tracer-gate/src",
    "tests/src",
    "tests/end_to_end",
    "xtask/src",
];

/// Prints every fault in the checkout, and fails if there is one.
pub fn check(checkout: &Path) -> Result<()> {
    let mut fault_count = 0;
    for crate_folder in CRATES {
        let files = read_sources(&checkout.join(crate_folder))?;
        for fault in find_faults(crate_folder, &files)? {
            eprintln!("{crate_folder}/{fault}");
            fault_count += 1;
        }
    }
    ensure!(fault_count == 0, "the imports have {fault_count} faults");
    Ok(())
}

fn read_sources(folder: &Path) -> Result<Vec<SourceFile>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        let name = path.strip_prefix(folder)?.to_string_lossy().into_owned();
        // Beside a library, main.rs is a crate of its own, which nothing can import.
        let is_other_crate = name == "main.rs" && folder.join("lib.rs").exists();
        if name.ends_with(".rs") && !is_other_crate {
            let text = fs::read_to_string(path)?;
            files.push(SourceFile { name, text });
        }
    }
    Ok(files)
}

/// Returns one message for each fault. It starts with the file or folder, relative to `crate_folder`.
fn find_faults(crate_folder: &str, files: &[SourceFile]) -> Result<Vec<String>> {
    let modules = parse::modules(files)?;
    let imports = resolve::imports(&modules);
    let mut faults = order::find_faults(crate_folder, &imports);
    faults.extend(circles::find_faults(&imports));
    Ok(faults)
}
