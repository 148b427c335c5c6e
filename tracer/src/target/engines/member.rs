//! Recognises one process as part of an engine.

use std::collections::BTreeMap;

use tracer_analysis::model::Role;

use super::catalogue::Catalogue;
use super::entry::{Engine, ProcessRule, group};
use super::ray::RayProcess;
use crate::target::command_line::CommandLine;

/// A process that a rule of the catalogue describes.
#[derive(Clone, Debug)]
pub(super) struct Member {
    pub engine: &'static Engine,
    pub rule: &'static ProcessRule,
    pub command_line: CommandLine,
    pub ray: Option<RayProcess>,
    role: String,
    /// The title's groups that hold a number, by name.
    pub numbers: BTreeMap<String, u32>,
}

impl Member {
    /// The first rule that fits decides.
    pub fn recognise(
        catalogue: &'static Catalogue,
        command_line: CommandLine,
        ray: Option<RayProcess>,
    ) -> Option<Self> {
        let text = command_line.text();
        let is_driver = ray.as_ref().is_some_and(|ray| ray.is_driver);
        let fits = |rule: &ProcessRule| {
            (is_driver || !rule.is_ray_driver)
                && rule.title.as_ref().is_none_or(|title| title.0.is_match(&text))
                && rule
                    .except
                    .as_ref()
                    .is_none_or(|except| !except.0.is_match(&text))
        };
        let (engine, rule) = catalogue
            .engines
            .iter()
            .find_map(|engine| Some((engine, engine.processes.iter().find(|rule| fits(rule))?)))?;

        let captures = rule.title.as_ref().and_then(|title| title.0.captures(&text));
        let captured = |name: &str| Some(captures.as_ref()?.name(name)?.as_str());
        let numbers = rule
            .groups()
            .filter_map(|name| Some((name.into(), captured(name)?.parse().ok()?)))
            .collect();
        Some(Self {
            engine,
            rule,
            role: rule.role.as_deref().or(captured(group::ROLE))?.into(),
            numbers,
            command_line,
            ray,
        })
    }

    pub fn is_ray_driver(&self) -> bool {
        self.ray.as_ref().is_some_and(|ray| ray.is_driver)
    }

    /// Whether its title numbers it among others, which it then has as siblings.
    pub fn is_one_of_several(&self) -> bool {
        self.rule.gives_rank() && !self.numbers.is_empty()
    }

    pub fn role(&self) -> Role {
        Role {
            engine: self.engine.name.clone(),
            name: self.role.clone(),
            title: self.command_line.title(),
            ..Role::default()
        }
    }
}
