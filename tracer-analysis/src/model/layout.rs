//! How a job divides its work among its ranks.

use serde::{Deserialize, Serialize};

/// The degree of each kind of parallelism. A degree that is not known is `None`.
///
/// The product of all but `expert` is the number of ranks. Expert layers divide the same ranks again.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Layout {
    /// The ranks that share each layer.
    pub tensor: Option<u32>,
    /// The stages of the pipeline.
    pub pipeline: Option<u32>,
    /// The copies of the model, which include the shards of FSDP and ZeRO.
    pub data: Option<u32>,
    /// The ranks that share the experts of a layer.
    pub expert: Option<u32>,
    /// The ranks that share each sequence.
    pub context: Option<u32>,
}

impl Layout {
    /// The names of the degrees, in the order of [`Self::degrees`].
    pub const NAMES: [&str; 5] = ["tensor", "pipeline", "data", "context", "expert"];

    /// All degrees, with `expert` last.
    pub fn degrees(&self) -> [Option<u32>; 5] {
        [self.tensor, self.pipeline, self.data, self.context, self.expert]
    }

    /// Whether no degree is known.
    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// The degrees that either layout knows, or `None` if the two contradict each other.
    pub fn merged(self, other: Self) -> Option<Self> {
        let merge = |own: Option<u32>, others: Option<u32>| match own.zip(others) {
            Some((own, others)) if own != others => None,
            _ => Some(own.or(others)),
        };
        Some(Self {
            tensor: merge(self.tensor, other.tensor)?,
            pipeline: merge(self.pipeline, other.pipeline)?,
            data: merge(self.data, other.data)?,
            expert: merge(self.expert, other.expert)?,
            context: merge(self.context, other.context)?,
        })
    }

    /// The product of the known degrees other than `expert`.
    pub fn known_product(&self) -> u32 {
        let factors = [self.tensor, self.pipeline, self.data, self.context];
        factors.into_iter().flatten().fold(1, u32::saturating_mul)
    }
}
