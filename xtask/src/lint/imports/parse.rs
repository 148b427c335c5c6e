//! Reads the paths that each module of a crate mentions, as they are written.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, UseTree, Visibility};

/// The parts of a path: `["a", "b"]` for `a::b`. A module's path starts below the crate's root.
pub type Segments = Vec<String>;

/// All modules of one crate, by their paths.
pub type Modules = BTreeMap<Segments, Module>;

/// One Rust file of a crate.
pub struct SourceFile {
    /// The path from the folder of the crate's root file, such as `os/mod.rs`.
    pub name: String,
    pub text: String,
}

/// A file, or a `mod name { .. }` inside one.
#[derive(Default)]
pub struct Module {
    /// The [`SourceFile::name`] of the file that holds the module.
    pub file: String,
    /// The module is declared under `#[cfg(test)]` and has its own file.
    pub is_test_file: bool,
    /// For each name that a `use` item brings in, the path that it stands for.
    pub aliases: BTreeMap<String, Segments>,
    pub mentions: Vec<Mention>,
}

/// One path in the source.
pub struct Mention {
    pub path: Segments,
    pub kind: MentionKind,
    /// The path is under `#[cfg(test)]`.
    pub is_test: bool,
}

/// The place where a path is written.
#[derive(Clone, Copy, PartialEq)]
pub enum MentionKind {
    Use,
    /// A `use` item with any kind of `pub`.
    ReExport,
    Code,
}

pub fn modules(files: &[SourceFile]) -> Result<Modules> {
    let mut modules = Modules::new();
    for file in files {
        let syntax = syn::parse_file(&file.text).with_context(|| format!("cannot parse {}", file.name))?;
        let mut collector = Collector {
            modules: &mut modules,
            file: &file.name,
            module_path: module_path(&file.name),
            is_test: false,
        };
        collector.module().file = file.name.clone();
        collector.visit_file(&syntax);
    }
    Ok(modules)
}

fn module_path(file_name: &str) -> Segments {
    let mut path: Segments = file_name
        .trim_end_matches(".rs")
        .split('/')
        .map(String::from)
        .collect();
    if matches!(file_name, "lib.rs" | "main.rs") || file_name.ends_with("/mod.rs") {
        path.pop();
    }
    path
}

/// Walks one file, and adds what it finds to the modules.
struct Collector<'a> {
    modules: &'a mut Modules,
    file: &'a str,
    module_path: Segments,
    is_test: bool,
}

impl Collector<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.module_path.clone()).or_default()
    }

    fn mention(&mut self, path: Segments, kind: MentionKind) {
        let is_test = self.is_test;
        if !path.is_empty() {
            self.module().mentions.push(Mention { path, kind, is_test });
        }
    }

    fn add_use_tree(&mut self, tree: &UseTree, mut path: Segments, kind: MentionKind) {
        let (original, new_name) = match tree {
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
            UseTree::Glob(_) => {
                path.push("*".into());
                return self.mention(path, kind);
            }
            UseTree::Path(branch) => {
                path.push(branch.ident.to_string());
                return self.add_use_tree(&branch.tree, path, kind);
            }
            UseTree::Group(group) => {
                for branch in &group.items {
                    self.add_use_tree(branch, path.clone(), kind);
                }
                return;
            }
        };
        if original != "self" {
            path.push(original.to_string());
        }
        if let Some(name) = new_name.or(path.last().cloned()) {
            self.module().aliases.insert(name, path.clone());
        }
        self.mention(path, kind);
    }

    /// Finds the paths in the arguments of a macro or an attribute, which syn leaves as tokens.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut punctuation = String::new();
        for token in tokens {
            match token {
                TokenTree::Punct(mark) => {
                    punctuation.push(mark.as_char());
                    continue;
                }
                TokenTree::Ident(name) => {
                    if punctuation != "::" {
                        self.mention(std::mem::take(&mut path), MentionKind::Code);
                    }
                    let is_field_or_method = punctuation == "." || punctuation == "?.";
                    if !is_field_or_method {
                        path.push(name.to_string());
                    }
                }
                // Some macros, such as `cfg_if`, hold whole items.
                TokenTree::Group(group) => match syn::parse2(group.stream()) {
                    Ok(items) => self.visit_file(&items),
                    Err(_) => self.add_tokens(group.stream()),
                },
                TokenTree::Literal(_) => {}
            }
            punctuation.clear();
        }
        self.mention(path, MentionKind::Code);
    }
}

impl<'ast> Visit<'ast> for Collector<'_> {
    // An item's attributes are visited before its contents, and hold until the item ends.
    fn visit_attribute(&mut self, attribute: &'ast Attribute) {
        self.is_test |= is_cfg_test(attribute);
        visit::visit_attribute(self, attribute);
    }

    fn visit_item(&mut self, item: &'ast Item) {
        let was_test = self.is_test;
        visit::visit_item(self, item);
        self.is_test = was_test;
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        let was_test = self.is_test;
        visit::visit_impl_item(self, item);
        self.is_test = was_test;
    }

    fn visit_item_mod(&mut self, item: &'ast syn::ItemMod) {
        self.module_path.push(item.ident.to_string());
        if item.content.is_some() {
            self.module().file = self.file.into();
            visit::visit_item_mod(self, item);
        } else if item.attrs.iter().any(is_cfg_test) {
            self.module().is_test_file = true;
        } else if self.module().file.is_empty()
            && let Some(name) = item.attrs.iter().find_map(named_file)
        {
            // Of several files for different systems, the first stands for all.
            self.module().file = Path::new(self.file).with_file_name(name).display().to_string();
        }
        self.module_path.pop();
    }

    fn visit_item_use(&mut self, item: &'ast syn::ItemUse) {
        self.is_test |= item.attrs.iter().any(is_cfg_test);
        let kind = match item.vis {
            Visibility::Inherited => MentionKind::Use,
            _ => MentionKind::ReExport,
        };
        self.add_use_tree(&item.tree, Segments::new(), kind);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        let segments = path.segments.iter().map(|segment| segment.ident.to_string());
        self.mention(segments.collect(), MentionKind::Code);
        visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &'ast TokenStream) {
        self.add_tokens(tokens.clone());
    }

    // The path in `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &'ast Visibility) {}
}

/// The file that `#[cfg_attr(.., path = "..")]` names.
fn named_file(attribute: &Attribute) -> Option<String> {
    let text = attribute.meta.require_list().ok()?.tokens.to_string();
    let (_, rest) = text.split_once("path = \"")?;
    let (name, _) = rest.split_once('"')?;
    Some(name.into())
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.meta.require_list().is_ok_and(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        list.path.is_ident("cfg") && (condition == "test" || condition.starts_with("all(test,"))
    })
}
