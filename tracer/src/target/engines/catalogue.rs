//! The engine catalogue: the built-in files of `engines/`, and the user's.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use toml::{Table, Value};
use tracer_analysis::model::rl::RlPhase;
use tracer_analysis::model::{Diagnostic, Rank};

use super::entry::{Engine, Pattern, group};
use crate::os::read_toml_text;

/// In the order in which their processes are tried.
const BUILT_IN: [&str; 6] = [
    include_str!("../../../../engines/vllm.toml"),
    include_str!("../../../../engines/sglang.toml"),
    include_str!("../../../../engines/mindie.toml"),
    include_str!("../../../../engines/verl.toml"),
    include_str!("../../../../engines/ray.toml"),
    include_str!("../../../../engines/transformers.toml"),
];

static BUILT_IN_ONLY: LazyLock<Catalogue> =
    LazyLock::new(|| Catalogue::with(&[]).expect("a unit test parses the built-in files"));
static WITH_USER_FILES: OnceLock<Catalogue> = OnceLock::new();

/// All known engines. The user's new ones come first.
pub struct Catalogue {
    pub engines: Vec<Engine>,
    user_files: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CatalogueFile<T> {
    #[serde(default = "BTreeMap::new")]
    engine: BTreeMap<String, T>,
}

/// The catalogue of this process.
pub fn catalogue() -> &'static Catalogue {
    WITH_USER_FILES.get().unwrap_or_else(|| &BUILT_IN_ONLY)
}

/// The catalogue's entry for the engine that a rank works for.
pub fn engine_of(rank: &Rank) -> Option<&'static Engine> {
    catalogue().engine(&rank.role.as_ref()?.engine)
}

/// The phase of reinforcement learning that a function stands for, by the first rule of any engine that fits.
pub fn phase_of(function: &str, file: Option<&str>) -> Option<RlPhase> {
    let mut rules = catalogue().engines.iter().flat_map(|engine| &engine.phases);
    let is_in = |files: &Pattern| file.is_some_and(|file| files.0.is_match(file));
    let rule =
        rules.find(|rule| rule.function.0.is_match(function) && rule.file.as_ref().is_none_or(is_in))?;
    Some(rule.name)
}

/// Adds the texts that [`load`] has returned to this process's catalogue. Only the first call with any text counts.
pub fn use_files(texts: &[String]) -> Result<()> {
    if !texts.is_empty() {
        let extended = Catalogue::with(texts)?;
        WITH_USER_FILES.get_or_init(|| extended);
    }
    Ok(())
}

/// The texts that were given to [`use_files`], which other hosts need too.
pub fn user_files() -> Vec<String> {
    catalogue().user_files.clone()
}

/// Returns the text of a user's file, once it is known to describe engines.
pub fn load(path: &Path) -> Result<String> {
    let read = || {
        let text = read_toml_text(path, "a description of engines")?;
        check(&text)?;
        anyhow::Ok(text)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

pub(super) fn check(text: &str) -> Result<()> {
    let file: CatalogueFile<Engine> = toml::from_str(text)?;
    ensure!(
        !file.engine.is_empty(),
        Diagnostic::new("it describes no engine")
            .with_advice("Add a table such as [[engine.NAME.process]], with a title, a role and a kind.")
    );
    for (name, engine) in &file.engine {
        for (number, rule) in (1..).zip(&engine.processes) {
            ensure!(
                rule.title.is_some() || rule.is_ray_driver,
                Diagnostic::new(format!("process {number} of the engine {name} has no title"))
                    .with_advice("Add a line such as: title = '^myengine::worker_(?<rank>\\d+)$'")
            );
            ensure!(
                rule.role.is_some() || rule.groups().any(|name| name == group::ROLE),
                Diagnostic::new(format!("process {number} of the engine {name} has no role"))
                    .with_advice("Add a line such as: role = \"worker\"")
            );
        }
    }
    Ok(())
}

impl Catalogue {
    pub(super) fn with(user_files: &[String]) -> Result<Self> {
        let mut tables: Vec<(String, Table)> = Vec::new();
        // Each new engine goes to the front.
        for text in BUILT_IN
            .into_iter()
            .rev()
            .chain(user_files.iter().map(String::as_str))
        {
            for (name, table) in toml::from_str::<CatalogueFile<Table>>(text)?.engine {
                match tables.iter_mut().find(|(known, _)| *known == name) {
                    Some((_, known)) => extend(known, table),
                    None => tables.insert(0, (name, table)),
                }
            }
        }
        let mut engines = Vec::new();
        for (name, table) in tables {
            let mut engine: Engine = table.try_into().with_context(|| format!("the engine {name}"))?;
            engine.name = name;
            engines.push(engine);
        }
        Ok(Self {
            engines,
            user_files: user_files.to_vec(),
        })
    }

    /// The engine of this name.
    pub fn engine(&self, name: &str) -> Option<&Engine> {
        self.engines.iter().find(|engine| engine.name == name)
    }
}

/// Tables are merged, the added entries of a list come first, and any other value is replaced.
fn extend(known: &mut Table, added: Table) {
    for (key, value) in added {
        match (known.get_mut(&key), value) {
            (Some(Value::Table(inner)), Value::Table(added)) => extend(inner, added),
            (Some(Value::Array(entries)), Value::Array(added)) => drop(entries.splice(..0, added)),
            (_, value) => drop(known.insert(key, value)),
        }
    }
}
