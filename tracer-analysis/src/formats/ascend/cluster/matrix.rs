//! The traffic between the job's ranks, from that between the members of each communicator.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::rank_tables::{OperationId, RankTables, Traffic};
use crate::formats::ascend::names::is_sample;

/// The traffic of each operation, by the ranks of sender and receiver.
pub type Matrix = IndexMap<OperationId, IndexMap<(u32, u32), Traffic>>;

/// The matrix, with the sum of each communicator last. A link to a member whose rank is not known is left out.
///
/// A rank's copies within its own device show its position. `member_at` gives the rank at any other position.
pub fn matrix_of(ranks: &[RankTables], member_at: impl Fn(&str, u32) -> Option<u32>) -> Matrix {
    let links = || {
        ranks
            .iter()
            .flat_map(|tables| tables.links.iter().map(|link| (tables.rank, link)))
    };
    let mut own_positions = HashMap::default();
    for (rank, link) in links().filter(|(_, link)| link.ends.0 == link.ends.1) {
        own_positions
            .entry((link.id.group(), link.ends.0))
            .or_insert(rank);
    }

    let mut matrix = Matrix::new();
    for (_, link) in links() {
        let group = link.id.group();
        let rank_at = |position| {
            own_positions
                .get(&(group, position))
                .copied()
                .or(member_at(group, position))
        };
        let cells = matrix.entry(link.id.clone()).or_default();
        if let Some(ends) = rank_at(link.ends.0).zip(rank_at(link.ends.1)) {
            cells.entry(ends).or_default().add(&link.traffic);
        }
    }

    let mut totals = Matrix::new();
    for (id, cells) in matrix.iter().filter(|(id, _)| !is_sample(id.name())) {
        for (ends, traffic) in cells {
            totals
                .entry(id.of_total())
                .or_default()
                .entry(*ends)
                .or_default()
                .add(traffic);
        }
    }
    matrix.extend(totals);
    matrix
}

impl Traffic {
    fn add(&mut self, other: &Self) {
        self.transport.clone_from(&other.transport);
        self.collective.clone_from(&other.collective);
        self.milliseconds += other.milliseconds;
        self.megabytes += other.megabytes;
        if self.milliseconds > 0.0 {
            self.bandwidth = self.megabytes / self.milliseconds;
        }
    }
}
