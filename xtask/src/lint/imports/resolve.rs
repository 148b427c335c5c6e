//! Follows each written path, through `use` items and re-exports, to the file that defines its item.

use super::parse::{Mention, MentionKind, Modules, Segments};

/// A limit on the `use` items that one path is followed through. Without it, `use log::log` would never end.
const MAX_ALIAS_DEPTH: usize = 16;

/// One file's use of something.
pub struct Import<'a> {
    pub file: &'a str,
    pub mention: &'a Mention,
    pub target: Target<'a>,
}

/// The place that a path leads to.
pub enum Target<'a> {
    /// A module of this crate. The paths that go through it are imports of their own.
    Module { file: &'a str },
    /// An item of this crate.
    Item { name: String, file: &'a str },
    /// A whole path that starts with another crate, or with a name that the module itself defines.
    Other(Segments),
}

impl<'a> Target<'a> {
    pub fn file(&self) -> Option<&'a str> {
        match self {
            Self::Module { file, .. } | Self::Item { file, .. } => Some(file),
            Self::Other(_) => None,
        }
    }
}

/// Returns the imports of a crate, without those from or of files that only tests compile.
pub fn imports(modules: &Modules) -> Vec<Import<'_>> {
    let test_files: Vec<&str> = modules
        .iter()
        .filter(|(path, _)| is_in_test_file(modules, path))
        .map(|(_, module)| module.file.as_str())
        .collect();

    let mut imports = Vec::new();
    for (module_path, module) in modules {
        if test_files.contains(&module.file.as_str()) {
            continue;
        }
        for mention in &module.mentions {
            let target = resolve(modules, module_path, &mention.path, 0);
            let is_of_test_file = target.file().is_some_and(|file| test_files.contains(&file));
            // In code, one word is never a module. It is a variable that has the name of one.
            let is_variable = mention.kind == MentionKind::Code
                && mention.path.len() == 1
                && !matches!(target, Target::Item { .. });
            if !is_of_test_file && !is_variable {
                let file = &module.file;
                imports.push(Import {
                    file,
                    mention,
                    target,
                });
            }
        }
    }
    imports
}

fn is_in_test_file(modules: &Modules, path: &[String]) -> bool {
    (1..=path.len()).any(|length| {
        modules
            .get(&path[..length])
            .is_some_and(|module| module.is_test_file)
    })
}

/// Resolves `path` as it is written in the module `scope`.
fn resolve<'a>(modules: &'a Modules, scope: &[String], path: &[String], depth: usize) -> Target<'a> {
    let mut current = scope.to_vec();
    for (index, segment) in path.iter().enumerate() {
        match segment.as_str() {
            "crate" => current.clear(),
            "super" => current.truncate(current.len().saturating_sub(1)),
            "self" => {}
            name => {
                let Some(module) = modules.get(&current) else {
                    break;
                };
                let rest = &path[index + 1..];
                let child = [current.as_slice(), &[name.into()]].concat();
                let alias = module.aliases.get(name).filter(|_| depth < MAX_ALIAS_DEPTH);
                // A module and a function may share a name. Only the module can have more after it.
                if modules.contains_key(&child) && (alias.is_none() || !rest.is_empty()) {
                    current = child;
                } else if let Some(alias) = alias {
                    return resolve(modules, &current, &[alias, rest].concat(), depth + 1);
                } else if index == 0 {
                    return Target::Other(path.to_vec());
                } else {
                    let name = name.into();
                    return Target::Item {
                        name,
                        file: &module.file,
                    };
                }
            }
        }
    }
    match modules.get(&current) {
        Some(module) => Target::Module { file: &module.file },
        None => Target::Other(path.to_vec()),
    }
}
