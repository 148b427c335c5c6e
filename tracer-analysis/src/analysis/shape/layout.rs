//! Joins what all ranks state and show into the job's layout. Whatever is contradicted stays unknown.

use serde::Serialize;

use super::groups::Groups;
use super::inferred_layout::{Stages, inferred_layout};
use super::stated_layout::stated_layout;
use crate::model::Layout;

/// The job's degrees of parallelism, and how they are known.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct JobLayout {
    /// The degrees.
    #[serde(flatten)]
    pub degrees: Layout,
    /// It is `None` if no degree is known.
    pub source: Option<LayoutSource>,
    /// The number of ranks in the job.
    pub world_size: Option<u32>,
}

/// How a layout is known.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LayoutSource {
    /// The capture states it.
    Metadata,
    /// At least one degree follows from the groups and their traffic.
    Inferred,
}

impl JobLayout {
    pub(super) fn of(groups: &Groups, stages: Stages) -> Self {
        let world_size = groups.world_size;
        let stated = agreed(
            groups
                .ranks
                .iter()
                .map(|captured| stated_layout(groups, captured)),
        );
        let inferred = agreed((0..groups.ranks.len()).map(|index| inferred_layout(groups, index, stages)));

        let stated = stated.map(|layout| completed(layout, world_size));
        let with_inferred = stated
            .zip(inferred)
            .and_then(|(stated, inferred)| stated.merged(inferred))
            .filter(|layout| world_size.is_none_or(|size| size.is_multiple_of(layout.known_product())))
            .map(|layout| completed(layout, world_size));
        let degrees = with_inferred.or(stated).unwrap_or_default();
        let is_stated = Some(degrees) == stated && world_size != Some(1);
        let source = if is_stated {
            LayoutSource::Metadata
        } else {
            LayoutSource::Inferred
        };
        Self {
            degrees,
            source: (!degrees.is_unknown()).then_some(source),
            world_size,
        }
    }
}

/// All that the ranks say, unless two of them disagree or one contradicts itself.
fn agreed(mut layouts: impl Iterator<Item = Option<Layout>>) -> Option<Layout> {
    layouts.try_fold(Layout::default(), |agreed, layout| agreed.merged(layout?))
}

/// A degree of 1 leaves no trace. It is known only when the other degrees account for all ranks.
fn completed(mut layout: Layout, world_size: Option<u32>) -> Layout {
    if Some(layout.known_product()) == world_size {
        for degree in [
            &mut layout.tensor,
            &mut layout.pipeline,
            &mut layout.data,
            &mut layout.context,
        ] {
            degree.get_or_insert(1);
        }
    }
    layout
}
