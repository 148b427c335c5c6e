//! What shows only when ranks are held against each other. None of it needs their clocks to agree.

mod circumstances;
mod links;
pub mod on_host;
mod peers;
mod straggler;
mod waiting;

pub use self::links::slow_links;
pub use self::peers::peer_groups;
pub use self::straggler::{lateness, slow_ranks};
pub use self::waiting::{Communicator, MatchedCollective, Waiting, Waits};
use super::RankSummary;

/// What costs less than this share of a step is not called slow.
const SIGNIFICANT: f64 = 0.05;

/// How many ranks the job has, if that is known to be more than were captured.
pub fn larger_world(ranks: &[RankSummary]) -> Option<u32> {
    let sizes = ranks
        .iter()
        .flat_map(|it| [it.rank.world_size.unwrap_or(0), it.rank.rank.saturating_add(1)]);
    sizes.max().filter(|size| *size as usize > ranks.len())
}
