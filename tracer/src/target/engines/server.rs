//! One server of an engine: the processes that it has on this host, and the ranks that their titles give.

use std::collections::{BTreeMap, BTreeSet};

use tracer_analysis::model::World;

use super::entry::{Engine, group};
use super::member::Member;
use crate::os::ProcessTree;
use crate::target::command_line::CommandLine;
use crate::target::environment::Environment;
use crate::target::job_key::JobKey;
use crate::target::maps::Maps;
use crate::target::process::Process;

/// What the processes of one server have in common on this host.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct ServerId {
    pub engine: &'static str,
    /// The values of the engine's `meets_at`, if the server was started with any.
    pub meeting_point: Vec<String>,
    /// With a meeting point it is the network namespace, and otherwise the pid of the server's top process.
    pub local_id: u64,
}

/// What a member learns from its ancestors.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub server: ServerId,
    /// The parent of the highest process of this engine above it.
    pub parent: Option<u32>,
    /// The numbers in its own title, and those that only its ancestors' titles have.
    pub numbers: BTreeMap<String, u32>,
    /// The sizes of the dimensions that flags or variables give.
    pub sizes: BTreeMap<String, u32>,
}

/// The flags and variables with which a server was started.
struct Settings {
    command_lines: Vec<CommandLine>,
    environment: Environment,
}

impl ServerId {
    pub fn job_key(&self) -> JobKey {
        let attributes = [&[self.engine.to_owned()], &self.meeting_point[..]].concat();
        JobKey::of_server(self.name(), attributes, self.local_id)
    }

    /// Such as `vllm-4102`, or `vllm-10.0.0.1:13389`.
    pub fn name(&self) -> String {
        if self.meeting_point.is_empty() {
            format!("{}-{}", self.engine, self.local_id)
        } else {
            format!("{}-{}", self.engine, self.meeting_point.join(":"))
        }
    }
}

impl Placement {
    /// Whether the flags ask for a parallelism that the member's title cannot show. It will then start workers.
    pub fn expects_workers(&self, member: &Member) -> bool {
        let is_in_title = |name: &str| member.rule.dimensions().any(|own| own == name);
        self.sizes
            .iter()
            .any(|(name, size)| *size > 1 && !is_in_title(name))
    }

    pub fn of(pid: u32, members: &BTreeMap<u32, Member>, tree: &ProcessTree) -> Self {
        let engine = members[&pid].engine;
        let is_of_engine = |pid: &u32| {
            members
                .get(pid)
                .is_some_and(|member| member.engine.name == engine.name)
        };
        let line: Vec<u32> = std::iter::once(pid)
            .chain(tree.ancestors(pid).take_while(is_of_engine))
            .collect();
        let top = line[line.len() - 1];
        let parent = tree.ancestors(top).next();
        let root = parent
            .filter(|_| members[&top].is_one_of_several())
            .unwrap_or(top);

        let process = Process::open(top).ok();
        let read_environment = |process| Environment::read(process, &Maps::read(process).unwrap_or_default());
        let own_lines = line.iter().map(|pid| members[pid].command_line.clone());
        let settings = Settings {
            command_lines: own_lines.chain(parent.map(CommandLine::read)).collect(),
            environment: process.as_ref().map(read_environment).unwrap_or_default(),
        };
        let meeting_point: Vec<String> = engine
            .meets_at
            .iter()
            .filter_map(|name| settings.get(name))
            .collect();
        let local_id = if meeting_point.is_empty() {
            root.into()
        } else {
            process.map_or(0, |process| process.network_namespace())
        };
        Self {
            server: ServerId {
                engine: &engine.name,
                meeting_point,
                local_id,
            },
            parent,
            numbers: line
                .iter()
                .rev()
                .flat_map(|pid| members[pid].numbers.clone())
                .collect(),
            sizes: settings.sizes(engine),
        }
    }
}

impl Settings {
    /// A name that begins with a dash is a flag, and any other is a variable.
    fn get(&self, name: &str) -> Option<String> {
        let value = if name.starts_with('-') {
            self.command_lines.iter().find_map(|line| line.value_of(name))
        } else {
            self.environment.get(name)
        };
        value.map(Into::into)
    }

    fn sizes(&self, engine: &Engine) -> BTreeMap<String, u32> {
        let size = |names: &[String]| names.iter().find_map(|name| self.get(name)?.parse().ok());
        let dimensions = engine.sizes.iter();
        dimensions
            .filter_map(|(dimension, names)| Some((dimension.clone(), size(names)?)))
            .collect()
    }
}

/// A worker whose title gives its rank.
pub(super) struct TitledWorker<'a> {
    pub member: &'a Member,
    pub placement: &'a Placement,
}

/// One dimension of a server's parallelism.
#[derive(Clone)]
struct Dimension<'a> {
    name: &'a str,
    size: u32,
    is_optional: bool,
}

/// The place of each of one server's workers. A worker that is still starting has no number in its title, and no rank.
pub(super) fn worlds(workers: &[TitledWorker]) -> Vec<World> {
    let mut dimensions = dimensions(workers);
    let mut required = dimensions.clone();
    required.retain(|dimension| !dimension.is_optional);
    if are_distinct(&ranks(workers, &required)) {
        dimensions = required;
    }
    let ranks = ranks(workers, &dimensions);
    let size = dimensions
        .iter()
        .try_fold(1, |product: u32, dimension| product.checked_mul(dimension.size));
    let world = |(worker, rank): (&TitledWorker, &Option<u32>)| World {
        name: worker.placement.server.name(),
        rank: rank.filter(|_| ranks.iter().filter(|other| *other == rank).count() == 1),
        size: worker
            .number(group::WORLD_SIZE)
            .or(size.filter(|_| !dimensions.is_empty())),
    };
    workers.iter().zip(&ranks).map(world).collect()
}

/// A size that no flag gives is one more than the highest number in any title.
fn dimensions<'a>(workers: &[TitledWorker<'a>]) -> Vec<Dimension<'a>> {
    let size = |name: &str| {
        let in_titles = workers
            .iter()
            .filter_map(|worker| worker.number(name)?.checked_add(1));
        let in_flags = workers
            .iter()
            .filter_map(|worker| worker.placement.sizes.get(name).copied());
        in_titles.chain(in_flags).max().unwrap_or(1)
    };
    let members = workers.iter().map(|worker| worker.member);
    let Some(fullest) = members.max_by_key(|member| member.rule.dimensions().count()) else {
        return Vec::new();
    };
    let dimension = |name| Dimension {
        name,
        size: size(name),
        is_optional: fullest
            .engine
            .optional_dimensions
            .iter()
            .any(|optional| optional == name),
    };
    fullest.rule.dimensions().map(dimension).collect()
}

fn ranks(workers: &[TitledWorker], dimensions: &[Dimension]) -> Vec<Option<u32>> {
    workers.iter().map(|worker| worker.rank(dimensions)).collect()
}

fn are_distinct(ranks: &[Option<u32>]) -> bool {
    ranks.iter().collect::<BTreeSet<_>>().len() == ranks.len()
}

impl TitledWorker<'_> {
    fn number(&self, name: &str) -> Option<u32> {
        self.placement.numbers.get(name).copied()
    }

    fn rank(&self, dimensions: &[Dimension]) -> Option<u32> {
        self.number(group::RANK).or_else(|| {
            dimensions.iter().try_fold(0, |outer: u32, dimension| {
                let index = self
                    .number(dimension.name)
                    .or((dimension.size == 1).then_some(0))?;
                outer.checked_mul(dimension.size)?.checked_add(index)
            })
        })
    }
}
