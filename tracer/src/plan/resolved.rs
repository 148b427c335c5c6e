//! Looks the catalogue's rows up in a process's files, and decides which probes each phase of a capture needs.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use log::{debug, info};
use tracer_analysis::model::event::{ExitSeen, ProbeRole};
use tracer_analysis::model::{Diagnostic, Name, StepRule};
use tracer_common::probe::MAX_SITES;

use super::catalogue::{self, CatalogueRow, End};
use super::code;
use super::probe::{Probe, Site, SiteKind};
use crate::target::elf::{Elf, Symbol};
use crate::target::{MappedFile, Maps};

/// What ends a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum StepMarker {
    /// The framework's optimizer step.
    #[default]
    Optimizer,
    /// The end of a range with this name.
    Range(String),
    /// The end of a call of this function.
    Function { library: String, symbol: String },
}

/// The probes for one process. It grows when the process loads more libraries.
pub struct Plan {
    rows: Vec<Arc<CatalogueRow>>,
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
    pub fn new(
        mut rows: Vec<CatalogueRow>,
        level: u8,
        marker: StepMarker,
        may_probe_returns: bool,
    ) -> Result<Self> {
        rows.extend(catalogue::built_in()?);
        if let StepMarker::Function { library, symbol } = &marker {
            rows.push(CatalogueRow {
                libraries: vec![library.clone()],
                symbols: vec![symbol.clone()],
                ..CatalogueRow::default()
            });
        }
        Ok(Self {
            rows: rows.into_iter().map(Arc::new).collect(),
            level,
            marker,
            may_probe_returns,
            files: Vec::new(),
            probes: Vec::new(),
            refusals: HashMap::new(),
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
        self.adapt_to_missing_symbols();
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
        // One entry for each symbol pattern of each row that names this file.
        let mut rows = Vec::new();
        let mut patterns = Vec::new();
        for row in &self.rows {
            if row
                .libraries
                .iter()
                .any(|library| self.files[file].is_named(library))
            {
                for pattern in &row.symbols {
                    rows.push(row.clone());
                    patterns.push(pattern.as_str());
                }
            }
        }
        if patterns.is_empty() {
            return Ok(());
        }
        let elf = self.files[file].elf()?;
        let found = elf.functions(&patterns)?;
        for (pattern, symbols) in patterns.iter().zip(&found) {
            if symbols.is_empty() {
                debug!("{} does not define {pattern}", self.files[file].name());
            }
        }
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
        row: &Arc<CatalogueRow>,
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
                let return_probe = Site {
                    kind: SiteKind::ReturnProbe,
                    ..entry
                };
                sites = vec![entry, return_probe];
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
        let branches = (chosen.branches.iter()).map(|(at, branch)| (SiteKind::Branch(*branch), *at));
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
            .chain(branches)
            .chain(jumps);
        all.map(site)
            .collect::<Option<_>>()
            .ok_or("its code is not mapped")
    }

    /// The exits of the functions that `symbol` may jump to.
    fn continuation_exits(&self, row: &CatalogueRow, symbol: &Symbol) -> Vec<Site> {
        let mut sites = Vec::new();
        for continuation in &row.continues_in {
            let pattern = continuation.pattern(&symbol.name);
            for (index, file) in self.files.iter().enumerate() {
                let libraries = continuation.library.as_slice();
                if !libraries.iter().any(|name| file.is_named(name)) {
                    continue;
                }
                let Ok(elf) = file.elf() else {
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

    fn has_probe(&self, role: ProbeRole, max_level: u8) -> bool {
        self.probes
            .iter()
            .any(|probe| probe.role == role && probe.row.level <= max_level)
    }

    /// Some probes mean more, or less, when the probe that normally goes with them was not found.
    fn adapt_to_missing_symbols(&mut self) {
        let sees_range_ends = self.has_probe(ProbeRole::RangeClose, 0);
        let sees_enqueues = self.has_probe(ProbeRole::Enqueue, self.level);
        for probe in &mut self.probes {
            match probe.row.role {
                ProbeRole::Sequence if sees_enqueues => probe.role = ProbeRole::Sequence,
                ProbeRole::Sequence => probe.role = ProbeRole::SequenceAndEnqueue,
                ProbeRole::RangeOpen if sees_range_ends => probe.exit = ExitSeen::Usually,
                ProbeRole::RangeOpen => probe.exit = ExitSeen::Never,
                ProbeRole::MarkerOpen => probe.exit = ExitSeen::Usually,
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
                    ProbeRole::RangeOpen | ProbeRole::Gradient | ProbeRole::Graph | ProbeRole::Jit
                )
            }
            StepMarker::Range(_) => matches!(probe.role, ProbeRole::RangeOpen | ProbeRole::MarkerOpen),
            StepMarker::Function { .. } => probe.ends_step,
        })
    }

    /// Whether a probe is needed to count steps. Only such probes are attached before the window opens.
    pub fn counts_steps(&self, probe: &Probe) -> bool {
        let is_range = matches!(probe.role, ProbeRole::RangeOpen | ProbeRole::RangeClose);
        match &self.marker {
            StepMarker::Optimizer => {
                is_range
                    || matches!(
                        probe.role,
                        ProbeRole::Backward
                            | ProbeRole::Scaler
                            | ProbeRole::Gradient
                            | ProbeRole::Graph
                            | ProbeRole::Jit
                    )
            }
            StepMarker::Range(name) if name == StepRule::BACKWARD && probe.role == ProbeRole::Backward => {
                true
            }
            StepMarker::Range(_) => {
                is_range || matches!(probe.role, ProbeRole::MarkerOpen | ProbeRole::MarkerClose)
            }
            StepMarker::Function { .. } => probe.ends_step,
        }
    }

    /// Whether a probe follows operators through the task queue although the level does not ask for it.
    /// Such probes are attached for the end of one step, to learn which launches end the other steps.
    pub fn calibrates(&self, probe: &Probe) -> bool {
        probe.follows_operators() && probe.row.level > self.level && !probe.ends_step
    }

    /// Whether a probe is attached while the window is open.
    pub fn records(&self, probe: &Probe, has_mspti: bool) -> bool {
        let level = if has_mspti {
            probe.row.level
        } else {
            probe.row.level_without_mspti
        };
        let is_slice = probe.role != ProbeRole::Scaler;
        probe.role != ProbeRole::Task && ((is_slice && level <= self.level) || self.counts_steps(probe))
    }

    /// Why each symbol that the user listed for this level has no probe.
    pub fn missing_user_symbols(&self) -> Vec<String> {
        let rows = self
            .rows
            .iter()
            .filter(|row| row.is_users && row.level <= self.level);
        let symbols = rows.flat_map(|row| row.symbols.iter().map(move |symbol| (row, symbol)));
        symbols
            .filter_map(|(row, symbol)| self.why_not_probed(&row.libraries, symbol))
            .collect()
    }

    /// Why this symbol has no probe, unless it has one.
    pub fn why_not_probed(&self, libraries: &[String], symbol: &str) -> Option<String> {
        let matches = |name: &str| {
            symbol
                .strip_suffix('*')
                .map_or(name == symbol, |prefix| name.starts_with(prefix))
        };
        let files: Vec<&MappedFile> = self
            .files
            .iter()
            .filter(|file| libraries.iter().any(|library| file.is_named(library)))
            .collect();
        let refusal = self
            .refusals
            .iter()
            .find(|(name, _)| matches(name) || files.iter().any(|file| file.name() == *name));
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
