//! A frame of a call stack.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::vocabulary;

/// One frame of a Python stack or of a native stack.
#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Frame {
    /// The name of the function.
    pub function: Name,
    /// The path of a source file, or the name of a library.
    pub file: Name,
    /// The line number. Only a Python frame has one.
    pub line: Option<u32>,
}

impl Frame {
    /// The function's name without its class. From Python 3.11 on, a method's name starts with that of its class.
    pub fn bare_function(&self) -> &str {
        self.function.rsplit('.').next().unwrap_or_default()
    }

    /// Whether the frame is torch's call of a module, whose first argument is that module.
    pub fn is_module_call(&self) -> bool {
        self.bare_function() == "_call_impl" && self.file.ends_with("/torch/nn/modules/module.py")
    }

    /// Whether the frame is in the job's own Python code, and not in Python's library or in the framework.
    pub fn is_user_code(&self) -> bool {
        self.line.is_some() && !vocabulary::is_library(&self.file)
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { function, file, line } = self;
        match line {
            Some(line) => write!(formatter, "{function} ({}:{line})", vocabulary::short_path(file)),
            None if file.is_empty() => formatter.write_str(function),
            None => write!(formatter, "{function} ({file})"),
        }
    }
}
