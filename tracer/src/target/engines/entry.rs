//! What the catalogue says of one engine, as it is written in TOML.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde::Deserialize;
use tracer_analysis::model::rl::RlPhase;

use super::stack_patterns::StackPatterns;
use super::step_functions::StepFunctions;

/// One `[engine.NAME]` table. Every field is optional, because a user's table may only add to a built-in one.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Engine {
    /// The table's key, such as `vllm`.
    #[serde(skip)]
    pub name: String,
    pub stack: StackPatterns,
    #[serde(rename = "process")]
    pub(super) processes: Vec<ProcessRule>,
    /// The flags and variables that have the same values in all parts of one server, on any host.
    pub(super) meets_at: Vec<String>,
    /// For each dimension of parallelism, the flags and variables that give its size.
    pub(super) sizes: BTreeMap<String, Vec<String>>,
    /// The dimensions that count only where workers would otherwise have equal ranks.
    pub(super) optional_dimensions: Vec<String>,
    #[serde(rename = "phase")]
    pub(super) phases: Vec<PhaseRule>,
    pub step: StepFunctions,
}

/// One `[[engine.NAME.process]]` table, which recognises one kind of the engine's processes.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ProcessRule {
    /// It is matched against the command line, with spaces between the arguments.
    pub title: Option<Pattern>,
    /// Command lines that match this are not meant.
    pub except: Option<Pattern>,
    #[serde(default)]
    pub is_ray_driver: bool,
    pub role: Option<String>,
    pub kind: ProcessKind,
}

/// One `[[engine.NAME.phase]]` table, which says that some functions are a phase of reinforcement learning.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PhaseRule {
    pub name: RlPhase,
    /// It is matched against a function's name without its class, and against the method in a Ray actor's title.
    pub function: Pattern,
    /// With it, only functions in these files are meant, and no titles.
    pub file: Option<Pattern>,
}

/// Whether a process of an engine is a rank.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum ProcessKind {
    Worker,
    /// A worker if no worker runs under it, and otherwise a controller.
    WorkerIfAlone,
    /// A worker if it has a device or a rank variable, and otherwise a controller.
    WorkerIfRanked,
    /// It is no rank, and gives the workers their work.
    Controller,
    /// It is no rank, and is not shown.
    Helper,
}

/// A regular expression.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Pattern(pub Regex);

/// The groups of a title that have a fixed meaning. Any other named group is a dimension of parallelism.
pub(super) mod group {
    pub const ROLE: &str = "role";
    pub const RANK: &str = "rank";
    pub const WORLD_SIZE: &str = "world_size";
    pub const DEVICE: &str = "device";
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Regex::new(&text)
            .map(Self)
            .map_err(|error| format!("this is not a regular expression: {error}"))
    }
}

impl ProcessRule {
    /// The names of the title's groups, in their order.
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.title
            .iter()
            .flat_map(|title| title.0.capture_names().flatten())
    }

    /// The dimensions of parallelism, with the one that varies fastest last.
    pub fn dimensions(&self) -> impl Iterator<Item = &str> {
        let fixed = [group::ROLE, group::RANK, group::WORLD_SIZE, group::DEVICE];
        self.groups().filter(move |name| !fixed.contains(name))
    }

    /// Whether the title gives the rank. The variables of such a process are inherited, and say nothing about it.
    pub fn gives_rank(&self) -> bool {
        self.dimensions().next().is_some() || self.groups().any(|name| name == group::RANK)
    }
}
