//! The bytes that go from rank to rank in a mean step.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use super::groups::Groups;
use super::traffic_model::{Sending, sending};
use crate::align::CollectiveKind;
use crate::analysis::ranks::PairTransfers;
use crate::analysis::summary::RankSummary;
use crate::model::MeasuredLink;

/// A matrix with more cells that are not empty has blocks of neighbouring ranks in place of ranks.
const MAX_CELLS: usize = 4096;

/// The communication matrix. Only the captured ranks have rows.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Matrix {
    /// Where the numbers come from.
    pub source: MatrixSource,
    /// Some traffic of the captured ranks is left out, because its size or its receiver is not known.
    pub is_partial: bool,
    /// How many neighbouring ranks share a row or a column. It is a power of two.
    pub ranks_per_block: u32,
    /// The cells that are not empty, by row and column.
    pub cells: Vec<MatrixCell>,
}

/// The traffic from one rank or block to another. A block goes by its first rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MatrixCell {
    /// The sender.
    pub from: u32,
    /// The receiver.
    pub to: u32,
    /// The bytes in a mean step.
    pub bytes: u64,
}

/// Where the numbers of a matrix come from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MatrixSource {
    /// The vendor's profiler measured each link.
    Measured,
    /// They are estimated from the sizes of the collectives.
    Modelled,
    /// Some ranks are measured, and the others are estimated.
    Mixed,
}

/// The sums of a matrix while it is built. Its blocks grow whenever it has too many cells.
struct Sums {
    /// By `(from, to)`.
    bytes: HashMap<(u32, u32), f64>,
    ranks_per_block: u32,
    is_partial: bool,
}

/// The captured rank that has each position in each communicator, by `(communicator, position)`.
type Positions<'a> = HashMap<(&'a str, u32), u32>;

impl Matrix {
    /// Returns `None` if no traffic is known.
    pub(super) fn of(groups: &Groups, transfers: &[PairTransfers]) -> Option<Self> {
        let ranks = groups.ranks;
        let is_measured = |captured: &RankSummary| {
            let mut links = links_of(captured).iter();
            links.any(|link| link.from != link.to && link.bytes > 0)
        };
        let positions = positions(ranks);
        let mut sums = Sums::new(1);
        let mut has_matched_transfers = vec![false; ranks.len()];
        for pair in transfers {
            has_matched_transfers[pair.from] = true;
            has_matched_transfers[pair.to] = true;
            if !is_measured(&ranks[pair.from]) {
                match pair.bytes {
                    Some(bytes) => {
                        sums.add(ranks[pair.from].rank.rank, ranks[pair.to].rank.rank, bytes as f64)
                    }
                    None => sums.is_partial = true,
                }
            }
        }
        for (captured, has_matched_transfers) in ranks.iter().zip(has_matched_transfers) {
            if is_measured(captured) {
                sums.add_measured(groups, captured, &positions);
            } else {
                sums.add_modelled(groups, captured, has_matched_transfers);
            }
        }

        let source = match ranks.iter().filter(|captured| is_measured(captured)).count() {
            0 => MatrixSource::Modelled,
            count if count == ranks.len() => MatrixSource::Measured,
            _ => MatrixSource::Mixed,
        };
        sums.into_matrix(source)
    }

    /// The matrix of ranks that are known only from msprof-analyze's summary.
    pub(in crate::analysis) fn of_totals(ranks: &[RankSummary]) -> Option<Self> {
        let mut sums = Sums::new(1);
        for RankSummary { rank, .. } in ranks {
            let links = &rank.cluster_totals()?.links;
            sums.is_partial |= links.is_empty();
            for link in links {
                sums.add(rank.rank, link.to, link.bytes as f64);
            }
        }
        sums.into_matrix(MatrixSource::Measured)
    }

    /// The same matrix, with blocks that are so large that it has at most `max_blocks` rows and columns.
    pub fn coarsened(&self, max_blocks: usize) -> Self {
        let mut matrix = self.clone();
        while matrix.blocks().len() > max_blocks.max(2) {
            let mut sums = Sums::new(2 * matrix.ranks_per_block);
            for cell in &matrix.cells {
                sums.add(cell.from, cell.to, cell.bytes as f64);
            }
            matrix.cells = sums.cells();
            matrix.ranks_per_block = sums.ranks_per_block;
        }
        matrix
    }

    /// The ranks or blocks that send or receive anything, in order.
    pub fn blocks(&self) -> Vec<u32> {
        let mut blocks: Vec<u32> = self.cells.iter().flat_map(|cell| [cell.from, cell.to]).collect();
        blocks.sort_unstable();
        blocks.dedup();
        blocks
    }

    /// The bytes from one rank or block to another.
    pub fn bytes(&self, from: u32, to: u32) -> u64 {
        let index = self
            .cells
            .binary_search_by_key(&(from, to), |cell| (cell.from, cell.to));
        index.map_or(0, |index| self.cells[index].bytes)
    }
}

impl Sums {
    fn new(ranks_per_block: u32) -> Self {
        Self {
            bytes: HashMap::default(),
            ranks_per_block,
            is_partial: false,
        }
    }

    fn add(&mut self, from: u32, to: u32, bytes: f64) {
        self.add_to_block(from, to, bytes);
        while self.bytes.len() > MAX_CELLS {
            self.ranks_per_block *= 2;
            for ((from, to), bytes) in std::mem::take(&mut self.bytes) {
                self.add_to_block(from, to, bytes);
            }
        }
    }

    fn add_to_block(&mut self, from: u32, to: u32, bytes: f64) {
        let block_of = |rank: u32| rank - rank % self.ranks_per_block;
        *self.bytes.entry((block_of(from), block_of(to))).or_default() += bytes;
    }

    fn add_measured(&mut self, groups: &Groups, captured: &RankSummary, positions: &Positions) {
        for link in links_of(captured).iter().filter(|link| link.from != link.to) {
            let members = groups.members(captured, &link.communicator);
            let rank_at = |position: u32| {
                let member = members.and_then(|members| members.get(position as usize));
                member.or(positions.get(&(&link.communicator, position))).copied()
            };
            match rank_at(link.from).zip(rank_at(link.to)) {
                Some((from, to)) => self.add(from, to, link.bytes as f64),
                None => self.is_partial = true,
            }
        }
    }

    fn add_modelled(&mut self, groups: &Groups, captured: &RankSummary, has_matched_transfers: bool) {
        let RankSummary { rank, summary } = captured;
        let per_step = summary.per_step_factor();
        for (key, total) in &summary.collective_records.totals {
            let members = groups.members(captured, &key.communicator);
            if !CollectiveKind::of(&key.operation).involves_all() {
                self.is_partial |= !has_matched_transfers;
            } else if members.is_none_or(|members| members.len() > 1) {
                let bytes = total.bytes as f64 * per_step;
                let sent = members.and_then(|members| sending(groups, rank, members, &key.operation, bytes));
                self.is_partial |= total.lacks_sizes || sent.is_none();
                if let Some(Sending { bytes, receivers }) = sent {
                    let others = receivers.iter().filter(|receiver| **receiver != rank.rank);
                    let each = bytes / others.clone().count() as f64;
                    for receiver in others {
                        self.add(rank.rank, *receiver, each);
                    }
                }
            }
        }
    }

    fn into_matrix(self, source: MatrixSource) -> Option<Matrix> {
        let cells = self.cells();
        (!cells.is_empty()).then_some(Matrix {
            source,
            is_partial: self.is_partial,
            ranks_per_block: self.ranks_per_block,
            cells,
        })
    }

    fn cells(&self) -> Vec<MatrixCell> {
        let sorted: BTreeMap<_, _> = self.bytes.iter().collect();
        let cells = sorted.into_iter().map(|(&(from, to), bytes)| MatrixCell {
            from,
            to,
            bytes: bytes.round() as u64,
        });
        cells.filter(|cell| cell.bytes > 0).collect()
    }
}

fn links_of(captured: &RankSummary) -> &[MeasuredLink] {
    let imported = captured.rank.imported.as_ref();
    imported.map_or(&[], |imported| &imported.links)
}

/// A rank's copies within its own device show its position.
fn positions(ranks: &[RankSummary]) -> Positions<'_> {
    let mut positions = Positions::default();
    for captured in ranks {
        for link in links_of(captured).iter().filter(|link| link.from == link.to) {
            positions.insert((&link.communicator, link.from), captured.rank.rank);
        }
    }
    positions
}
