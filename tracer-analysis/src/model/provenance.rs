//! How a capture was made.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The version of npu-trace that made a capture, and the options that it was given.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Provenance {
    /// The version of npu-trace.
    pub tool_version: String,
    /// The value of each option, by its long name.
    pub options: BTreeMap<String, String>,
}
