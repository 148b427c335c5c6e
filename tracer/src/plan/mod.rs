//! What to probe in one process: the catalogue, resolved against the files that it has mapped.
//!
//! Every row resolves or says why not, and one miss leaves the rest intact.

pub mod arguments;
pub mod catalogue;
mod code;
#[cfg(test)]
mod vendor_tests;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use log::{debug, info};
use tracer_analysis::model::event::{ExitSeen, Role};
use tracer_analysis::model::{Diagnostic, Name, StepRule};
use tracer_common::probe::MAX_SITES;

use self::catalogue::{End, Row};
pub use self::code::getter_offset;
use crate::target::elf::{Elf, Symbol};
use crate::target::{MappedFile, Maps};

/// What ends a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum StepMarker {
    #[default]
    Optimizer,
    Range(String),
    Function {
        library: String,
        symbol: String,
    },
}

/// A row's function in one file.
#[derive(Debug)]
pub struct Probe {
    pub row: Arc<Row>,
    pub name: Name,
    pub role: Role,
    pub exit: ExitSeen,
    pub ends_step: bool,
    /// An index into [`Plan::files`].
    pub file: usize,
    /// Its entry, and each exit or its return.
    pub sites: Vec<Site>,
}

impl Probe {
    /// Whether it is one of those that see every operator go through the task queue.
    pub fn follows_operators(&self) -> bool {
        matches!(self.role, Role::Enqueue | Role::NameNext | Role::Operator) && self.row.level > 0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub kind: SiteKind,
    pub file: usize,
    pub offset: u64,
    pub address: u64,
    /// The kernel runs its instruction without a second trap.
    pub is_emulated: bool,
}

/// In the order in which they are attached, so that no call is entered whose exit would go unseen.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum SiteKind {
    ReturnProbe,
    Return,
    Jump,
    Entry,
}

pub struct Plan {
    rows: Vec<Arc<Row>>,
    level: u8,
    marker: StepMarker,
    may_probe_returns: bool,
    pub files: Vec<MappedFile>,
    pub probes: Vec<Probe>,
    /// Why a function that was found cannot be probed, by symbol.
    refusals: HashMap<String, &'static str>,
}

impl Plan {
    /// The user's rows come first, and where two name one function the first is used.
    pub fn new(mut rows: Vec<Row>, level: u8, marker: StepMarker, may_probe_returns: bool) -> Result<Self> {
        rows.extend(catalogue::built_in()?);
        if let StepMarker::Function { library, symbol } = &marker {
            rows.push(Row {
                libraries: vec![library.clone()],
                symbols: vec![symbol.clone()],
                ..Row::default()
            });
        }
        let rows = rows.into_iter().map(Arc::new).collect();
        let (files, probes, refusals) = Default::default();
        Ok(Self {
            rows,
            level,
            marker,
            may_probe_returns,
            files,
            probes,
            refusals,
        })
    }

    /// Looks the rows up in each file that has been mapped since the last call.
    pub fn resolve(&mut self, maps: &Maps) -> Result<()> {
        let first_new = self.files.len();
        for file in &maps.files {
            match self.files.iter_mut().find(|known| known.is_same_as(file)) {
                // The name under which a mapping can be opened changes when the mapping is split.
                Some(known) => known.handle = file.handle.clone(),
                None => self.files.push(file.clone()),
            }
        }
        for index in first_new..self.files.len() {
            if let Err(error) = self.resolve_file(index) {
                info!("{error:#}");
                self.refusals
                    .insert(self.files[index].name().into(), "its file cannot be read as ELF");
            }
        }
        self.make_up_for_missing_symbols();
        let sites: usize = self.probes.iter().map(|probe| probe.sites.len()).sum();
        ensure!(
            sites <= MAX_SITES as usize,
            Diagnostic::new(format!(
                "the probes need {sites} sites, and {MAX_SITES} is the limit"
            ))
            .with_advice("Use longer prefixes in --symbols.")
        );
        Ok(())
    }

    fn resolve_file(&mut self, file: usize) -> Result<()> {
        let is_wanted = |row: &&Arc<Row>| {
            row.libraries
                .iter()
                .any(|pattern| self.files[file].is_named(pattern))
        };
        let rows = self.rows.iter().filter(is_wanted);
        let wanted: Vec<(Arc<Row>, &str)> = rows
            .flat_map(|row| row.symbols.iter().map(|it| (row.clone(), &**it)))
            .collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let elf = self.files[file].elf()?;
        let found = elf.functions(&wanted.iter().map(|(_, pattern)| *pattern).collect::<Vec<_>>())?;
        let name = self.files[file].name();
        for ((_, pattern), _) in wanted
            .iter()
            .zip(&found)
            .filter(|(_, symbols)| symbols.is_empty())
        {
            debug!("{name} does not define {pattern}");
        }
        let rows: Vec<Arc<Row>> = wanted.into_iter().map(|(row, _)| row).collect();
        for (row, symbols) in rows.iter().zip(found) {
            for symbol in symbols {
                if let Err(reason) = self.add_probe(row, file, &elf, &symbol) {
                    info!("cannot probe {}: {reason}", symbol.name);
                    self.refusals.insert(symbol.name, reason);
                }
            }
        }
        Ok(())
    }

    fn add_probe(
        &mut self,
        row: &Arc<Row>,
        file: usize,
        elf: &Elf,
        symbol: &Symbol,
    ) -> Result<(), &'static str> {
        let ends_step = matches!(self.marker, StepMarker::Function { .. })
            && self
                .rows
                .last()
                .is_some_and(|marker_row| Arc::ptr_eq(marker_row, row));
        let mut sites = self.sites_of(file, elf, symbol)?;
        let entry = sites[0];
        if let Some(earlier) = self
            .probes
            .iter_mut()
            .find(|probe| probe.sites[0].address == entry.address)
        {
            earlier.ends_step |= ends_step;
            return Ok(());
        }
        match row.end {
            End::None => sites.truncate(1),
            End::Return if self.may_probe_returns => {
                sites = vec![
                    entry,
                    Site {
                        kind: SiteKind::ReturnProbe,
                        ..entry
                    },
                ]
            }
            End::Return | End::Exits => sites.extend(self.continuation_exits(row, symbol)),
        }
        for site in sites
            .iter_mut()
            .filter(|site| row.ends_at_jump && site.kind == SiteKind::Jump)
        {
            site.kind = SiteKind::Return;
        }
        let exit = match sites.get(1).map(|site| site.kind) {
            None => ExitSeen::Never,
            Some(SiteKind::ReturnProbe) => ExitSeen::Always,
            Some(_) => ExitSeen::Usually,
        };
        let name = Name::new(row.name.as_deref().unwrap_or(&symbol.name));
        self.probes.push(Probe {
            row: row.clone(),
            name,
            role: row.role,
            exit,
            ends_step,
            file,
            sites,
        });
        Ok(())
    }

    /// A function's entry, then its exits.
    fn sites_of(&self, file: usize, elf: &Elf, symbol: &Symbol) -> Result<Vec<Site>, &'static str> {
        let code = elf.code(symbol).ok_or("its code cannot be read")?;
        let chosen = code::choose_sites(&code, code.len() as u64 == symbol.size)?;
        let returns = chosen.returns.iter().map(|at| (SiteKind::Return, *at));
        let jumps = chosen.jumps.iter().map(|at| (SiteKind::Jump, *at));
        let site = |(kind, at): (SiteKind, u64)| {
            let offset = elf.code_offset(symbol.address.checked_add(at)?)?;
            Some(Site {
                kind,
                file,
                offset,
                address: self.files[file].code_address(offset)?,
                is_emulated: code::is_emulated(&code, at),
            })
        };
        let all = std::iter::once((SiteKind::Entry, chosen.entry))
            .chain(returns)
            .chain(jumps);
        all.map(site)
            .collect::<Option<_>>()
            .ok_or("its code is not mapped")
    }

    fn continuation_exits(&self, row: &Row, symbol: &Symbol) -> Vec<Site> {
        let mut sites = Vec::new();
        for continuation in &row.continues_in {
            let pattern = continuation.pattern(&symbol.name);
            for (index, file) in self.files.iter().enumerate() {
                let holds_it = continuation
                    .library
                    .as_slice()
                    .iter()
                    .any(|name| file.is_named(name));
                let Some(elf) = holds_it.then(|| file.elf().ok()).flatten() else {
                    continue;
                };
                for function in elf.functions(&[&pattern]).unwrap_or_default().concat() {
                    sites.extend(self.sites_of(index, &elf, &function).unwrap_or_default());
                }
            }
        }
        sites.retain(|site| site.kind != SiteKind::Entry);
        sites
    }

    fn make_up_for_missing_symbols(&mut self) {
        let has = |plan: &Self, role, level| {
            plan.probes
                .iter()
                .any(|it| it.role == role && it.row.level <= level)
        };
        let (can_close, sees_enqueues) = (
            has(self, Role::RangeClose, 0),
            has(self, Role::Enqueue, self.level),
        );
        for probe in &mut self.probes {
            match probe.row.role {
                Role::Sequence => {
                    probe.role = if sees_enqueues {
                        Role::Sequence
                    } else {
                        Role::SequenceAndEnqueue
                    }
                }
                Role::RangeOpen => {
                    probe.exit = if can_close {
                        ExitSeen::Usually
                    } else {
                        ExitSeen::Never
                    }
                }
                Role::MarkerOpen => probe.exit = ExitSeen::Usually,
                _ => {}
            }
        }
    }

    /// The libraries that rows name. Those of one row are alternatives, and are listed together.
    pub fn catalogued_libraries(&self) -> Vec<&[String]> {
        let mut groups: Vec<&[String]> = Vec::new();
        for row in &self.rows {
            if groups
                .iter()
                .all(|group| !group.iter().any(|name| row.libraries.contains(name)))
            {
                groups.push(&row.libraries);
            }
        }
        groups
    }

    /// Whether steps can be counted.
    pub fn finds_steps(&self) -> bool {
        self.probes.iter().any(|probe| match self.marker {
            StepMarker::Optimizer => {
                matches!(
                    probe.role,
                    Role::RangeOpen | Role::Gradient | Role::Graph | Role::Jit
                )
            }
            StepMarker::Range(_) => matches!(probe.role, Role::RangeOpen | Role::MarkerOpen),
            StepMarker::Function { .. } => probe.ends_step,
        })
    }

    /// The probes that count steps: the only ones in place while the window is waited for.
    pub fn counts_steps(&self, probe: &Probe) -> bool {
        let is_range = matches!(probe.role, Role::RangeOpen | Role::RangeClose);
        match &self.marker {
            StepMarker::Optimizer => {
                is_range
                    || matches!(
                        probe.role,
                        Role::Backward | Role::Scaler | Role::Gradient | Role::Graph | Role::Jit
                    )
            }
            StepMarker::Range(name) if name == StepRule::BACKWARD && probe.role == Role::Backward => true,
            StepMarker::Range(_) => is_range || matches!(probe.role, Role::MarkerOpen | Role::MarkerClose),
            StepMarker::Function { .. } => probe.ends_step,
        }
    }

    /// The probes that follow operators through the task queue, where the level does not ask for them.
    /// They are in place for one step's end, so that the ends of the others can be told among the launches.
    pub fn calibrates(&self, probe: &Probe) -> bool {
        probe.follows_operators() && probe.row.level > self.level && !probe.ends_step
    }

    pub fn records(&self, probe: &Probe, has_mspti: bool) -> bool {
        let level = if has_mspti {
            probe.row.level
        } else {
            probe.row.level_without_mspti
        };
        let is_slice = probe.role != Role::Scaler;
        probe.role != Role::Task && ((is_slice && level <= self.level) || self.counts_steps(probe))
    }

    /// Why each symbol that the user listed for this level has no probe.
    pub fn users_misses(&self) -> Vec<String> {
        let rows = self
            .rows
            .iter()
            .filter(|row| row.is_users && row.level <= self.level);
        let symbols = rows.flat_map(|row| row.symbols.iter().map(move |symbol| (row, symbol)));
        symbols
            .filter_map(|(row, symbol)| self.why_not(&row.libraries, symbol))
            .collect()
    }

    /// Why this symbol has no probe, unless it has one.
    pub fn why_not(&self, libraries: &[String], symbol: &str) -> Option<String> {
        let matches = |name: &str| {
            symbol
                .strip_suffix('*')
                .map_or(name == symbol, |prefix| name.starts_with(prefix))
        };
        let files: Vec<&MappedFile> = self
            .files
            .iter()
            .filter(|file| libraries.iter().any(|it| file.is_named(it)))
            .collect();
        let refusal = self
            .refusals
            .iter()
            .find(|(name, _)| matches(name) || files.iter().any(|it| it.name() == *name));
        let is_defined = |file: &&MappedFile| {
            file.elf()
                .and_then(|elf| elf.functions(&[symbol]))
                .is_ok_and(|found| !found[0].is_empty())
        };
        let libraries = libraries.join(" or ");
        if files.is_empty() {
            Some(format!("{symbol}: the job has not loaded {libraries}"))
        } else if let Some((_, reason)) = refusal {
            Some(format!("{symbol}: {reason}"))
        } else {
            (!files.iter().any(is_defined)).then(|| format!("{symbol}: {libraries} defines no such function"))
        }
    }
}
