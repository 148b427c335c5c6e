//! The options that choose ranks and steps of a capture that is read.

use crate::recording::Cut;
use crate::timeline::Numbers;

#[derive(clap::Args)]
pub struct Selection {
    /// Only these ranks, such as 0,4-7
    #[arg(long, alias = "rank", value_name = "LIST")]
    pub ranks: Option<Numbers>,

    /// Only these steps; of several traces, by their numbers once they are merged
    #[arg(long, alias = "step", value_name = "LIST")]
    pub steps: Option<Numbers>,
}

impl From<Selection> for Cut {
    fn from(Selection { ranks, steps }: Selection) -> Self {
        Self { ranks, steps }
    }
}
