//! Compares the ranks of a job, to find a slow rank or a slow link. This does not need their clocks to agree.
//!
//! In this module, the *index* of a rank is its position among the summaries, which may differ from its number.

mod cause;
mod communicators;
mod lateness;
mod links;
mod matched;
mod on_host;
mod peers;
mod rank_comparison;
mod sampled_evidence;
mod straggler;
mod waiting;

pub use self::communicators::Communicator;
pub(super) use self::communicators::communicators;
pub(super) use self::matched::MatchedCollective;
pub(super) use self::on_host::can_compare_hosts;
pub(super) use self::peers::larger_world_size;
pub(super) use self::rank_comparison::RankComparison;
pub use self::waiting::Waiting;
