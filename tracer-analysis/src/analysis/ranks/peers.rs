//! Which ranks do the same work. The stages of a pipeline do not, so each is a group of its own.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::align::CollectiveKind;
use crate::analysis::RankSummary;
use crate::model::Name;

/// The places of the ranks of each group. Where the capture names no stages, ranks that send and receive are alike if
/// they have the same collectives in the same order, and the same place among those that they send to.
pub fn peer_groups(ranks: &[RankSummary]) -> Vec<Vec<usize>> {
    let channels = |it: &'_ RankSummary| -> Vec<Name> {
        let transfers = it
            .summary
            .exchanges
            .kept
            .iter()
            .filter(|it| !matches!(it.kind, CollectiveKind::Mutual | CollectiveKind::Rooted));
        transfers.fold(Vec::new(), |mut names, it| {
            names.extend((!names.contains(&it.communicator)).then(|| it.communicator.clone()));
            names
        })
    };
    let has_stages = ranks
        .iter()
        .all(|it| it.rank.imported.as_ref().is_some_and(|it| it.stage.is_some()));
    let (mut groups, mut members): (BTreeMap<_, Vec<usize>>, HashMap<Name, usize>) = Default::default();
    for (place, it) in ranks.iter().enumerate() {
        let stage = it
            .rank
            .imported
            .as_ref()
            .and_then(|it| it.stage)
            .filter(|_| has_stages);
        let channels = if has_stages { Vec::new() } else { channels(it) };
        let script = it
            .summary
            .exchanges
            .script
            .as_ref()
            .filter(|_| !channels.is_empty());
        let places: Vec<usize> = channels
            .into_iter()
            .map(|name| *members.entry(name).and_modify(|it| *it += 1).or_default())
            .collect();
        groups.entry((stage, places, script)).or_default().push(place);
    }
    groups.into_values().collect()
}
