//! The analysis of reinforcement learning (RL). docs/reinforcement-learning.md has every rule.
//!
//! The roles of an RL job take turns, and its ranks generate answers of different lengths. So a whole step says nothing
//! about a slow rank or a slow host. The rules for training are applied to the update alone.

mod findings;
mod generation;
mod periods;
mod report;
mod update;

pub(super) use self::findings::findings;
pub use self::generation::{GeneratingRank, Generation};
pub use self::report::{PhaseShare, ReinforcementLearning, RlStep};
pub(super) use self::update::updates;
