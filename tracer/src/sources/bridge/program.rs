//! The Python program that is sent to the job: the loader, with the text of every other file in it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::json;

macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../tracer-agent/python/", $name, ".py")))),*]
    };
}

/// The name and the text of each module that the loader can import.
const SOURCES: [(&str, &str); 37] = sources!(
    "activations",
    "async_outputs",
    "backward_nodes",
    "batches",
    "bridge",
    "clipping",
    "collectives",
    "compiler",
    "count",
    "engine",
    "kept_blocks",
    "inference",
    "layout",
    "marker",
    "memory",
    "mindspore_cells",
    "mindspore_optimizers",
    "mindspore_table",
    "mindspore_tensors",
    "models",
    "modules",
    "operators",
    "parameters",
    "patch_chain",
    "patches",
    "profiler",
    "sampling",
    "saved_inputs",
    "shards",
    "statistics",
    "step_metrics",
    "steps",
    "table",
    "tensors",
    "torch_table",
    "turns",
    "update_cycle"
);
const LOADER: &str = include_str!("../../../../tracer-agent/python/loader.py");
/// The sources go before this line of the loader, because its `from __future__` import must come first.
const FIRST_IMPORT: &str = "import builtins";

/// Returns the program, with the NUL that tells boot.py where it ends.
///
/// After compiling each file, it leaves the GIL to the job for `pause_factor` times as long as that took.
pub fn program(pause_factor: u32) -> Result<Vec<u8>> {
    let (before, after) = LOADER
        .split_once(FIRST_IMPORT)
        .context("the loader has changed")?;
    // A JSON object of strings is valid Python too.
    let sources = json!(BTreeMap::from(SOURCES));
    Ok(
        format!("{before}SOURCES = {sources}\nPAUSE_FACTOR = {pause_factor}\n{FIRST_IMPORT}{after}\0")
            .into_bytes(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_that_another_imports_is_sent() {
        let sources = BTreeMap::from(SOURCES);
        for (name, text) in SOURCES {
            for line in text.lines() {
                if let Some(import) = line.trim_start().strip_prefix("from .") {
                    let imported = import.split(' ').next().unwrap();
                    assert!(sources.contains_key(imported), "{name} imports {imported}");
                }
            }
        }
    }
}
