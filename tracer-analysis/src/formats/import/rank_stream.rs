//! The steps of one imported rank, which may still be being read.

use std::{iter, vec};

use anyhow::{Context, Result};

use crate::formats::draft::ImportedRank;
use crate::model::{Notice, Rank, StepData};

/// An iterator over a rank's steps, in order of time. It ends early at an error, which [`Self::finish`] returns.
pub struct RankStream {
    /// What is known about the rank so far.
    pub rank: Rank,
    notices: Vec<Notice>,
    steps: vec::IntoIter<StepData>,
    later_parts: Box<dyn Iterator<Item = Result<ImportedRank>>>,
    error: Option<anyhow::Error>,
}

impl RankStream {
    pub(super) fn whole(ImportedRank { rank, steps, notices }: ImportedRank) -> Self {
        Self {
            rank,
            notices,
            steps: steps.into_iter(),
            later_parts: Box::new(iter::empty()),
            error: None,
        }
    }

    pub(super) fn in_parts(mut parts: impl Iterator<Item = Result<ImportedRank>> + 'static) -> Result<Self> {
        let first = parts.next().context("it has no part")??;
        Ok(Self {
            later_parts: Box::new(parts),
            ..Self::whole(first)
        })
    }

    /// Returns the rank and its notices, once all steps have been taken.
    pub fn finish(self) -> Result<(Rank, Vec<Notice>)> {
        self.error.map_or(Ok((self.rank, self.notices)), Err)
    }
}

impl Iterator for RankStream {
    type Item = StepData;

    fn next(&mut self) -> Option<StepData> {
        while self.steps.len() == 0 && self.error.is_none() {
            match self.later_parts.next()? {
                Ok(part) => {
                    self.rank.absorb(&part.rank);
                    self.notices.extend(part.notices);
                    self.steps = part.steps.into_iter();
                }
                Err(error) => self.error = Some(error),
            }
        }
        self.steps.next()
    }
}
