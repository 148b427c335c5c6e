//! Compares the ranks of a job, to find what holds it up. Each suspect is priced by a replay without it.
//!
//! | Suspect | Module |
//! |---|---|
//! | The same ranks in most steps | `straggler`, `slow_devices` and `slow_launches`, with `cause` and `slow_rank` |
//! | Other ranks in each step | `moving`, with `variation` |
//! | A stage of a pipeline | `uneven_stages` |
//! | A link, or one collective | `links` and `slow_collective`, with `like_transfers` |
//! | A rank that was not captured | `absent` |
//! | A host, in a capture that has no device data and so no replay | `on_host` |
//! | Any of these, in msprof-analyze's summary | `by_totals` |
//!
//! The *index* of a rank is its position among the summaries, and its *lane* is its position in the replay.

mod absent;
mod advice;
mod by_totals;
mod cause;
mod communicators;
mod cost;
mod layers;
mod like_transfers;
mod limits;
mod links;
mod moving;
mod on_host;
mod pipeline;
mod rank_comparison;
mod sampled_evidence;
mod slow_collective;
mod slow_devices;
mod slow_launches;
mod slow_rank;
mod slower_kernels;
mod stage_work;
mod straggler;
mod uneven_stages;
mod variation;
mod waiting;

pub(super) use self::absent::MAX_UNEXPLAINED_SHARE;
pub(super) use self::by_totals::TotalsComparison;
pub use self::communicators::Communicator;
pub(super) use self::communicators::communicators;
pub(super) use self::on_host::can_compare_hosts;
pub use self::pipeline::{Bar, PairTransfers, Pipeline, PipelineStage, StageRow};
pub(super) use self::rank_comparison::RankComparison;
pub use self::rank_comparison::ReplayResult;
pub use self::waiting::Waiting;
pub(super) use self::waiting::waiting_by_rank;
