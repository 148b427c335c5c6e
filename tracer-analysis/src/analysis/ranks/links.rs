//! Finds slow links. Nobody waits for such a rank: every member of its collectives is in them for longer.
//! So a communicator is held against others that carry the same, and the rank is the one that the slow ones share.

use std::collections::{BTreeMap, BTreeSet};

use super::waiting::kept_scale;
use super::{SIGNIFICANT, Waits, larger_world};
use crate::analysis::{Cause, Finding, FindingKind, RankSummary, lower_median, share};
use crate::model::quantity::time;
use crate::model::{Name, RangeSet, Time};

const SLOWER: f64 = 1.3;
const ADVICE: &str = "Check the link with hccn_tool -i DEVICE -link -g and -stat -g: flaps, PFC pauses and retransmissions; then its cable and switch port.";

#[derive(Default)]
struct Carrier {
    members: BTreeSet<usize>,
    own: Time,
    /// What the same collectives take in the others.
    usual: Time,
}

pub fn slow_links(ranks: &[RankSummary], waits: &Waits) -> Vec<Finding> {
    let step_time = |place: usize| ranks[place].summary.mean().map_or(0, |step| step.period());
    let blame = |place: usize, cost: Time, evidence: String| {
        let rank = ranks[place].rank.rank;
        let text = format!(
            "rank {rank} holds the others up by {}: its link is slower",
            time(cost)
        );
        let share = Some(share(cost, step_time(place)));
        Finding {
            rank: Some(rank),
            ranks: vec![rank],
            cause: Some(Cause::Link),
            share,
            ..Finding::new(FindingKind::SlowRank, cost, text, evidence, ADVICE)
        }
    };
    let is_slow = |place, excess, usual| {
        share(excess, step_time(place)) > SIGNIFICANT && share(excess + usual, usual) > SLOWER
    };

    // The vendor's analysis times each rank's own transfers.
    let measured = waits
        .by_rank
        .iter()
        .map(|it| it.slower_transit)
        .enumerate()
        .filter(|(place, (excess, usual))| is_slow(*place, *excess, *usual));
    let measured = measured.map(|(place, (excess, usual))| {
        blame(
            place,
            excess,
            format!(
                "It moves data for {} where the other members take {}.",
                time(usual + excess),
                time(usual)
            ),
        )
    });
    if let Some(finding) = Finding::merged(measured) {
        return vec![finding];
    }

    // With members absent, even the shortest time may be a wait for them.
    let carriers = if larger_world(ranks).is_none() {
        carriers(waits)
    } else {
        BTreeMap::new()
    };
    let excess = |it: &Carrier| {
        let place = it.members.first().copied().unwrap_or(0);
        let [excess, usual] =
            [it.own - it.usual, it.usual].map(|time| (time as f64 * kept_scale(&ranks[place])) as Time);
        is_slow(place, excess, usual).then_some(excess)
    };
    let (slow, sound): (Vec<_>, Vec<_>) = carriers.iter().partition(|(_, it)| excess(it).is_some());
    let numbers = |it: &Carrier| {
        it.members
            .iter()
            .map(|place| u64::from(ranks[*place].rank.rank))
            .collect::<RangeSet>()
    };
    let describe = |it: &Carrier| {
        format!(
            "{} take {:.1} times as long",
            numbers(it).labelled("rank"),
            share(it.own, it.usual)
        )
    };
    let is_cleared = |place: &usize| {
        sound
            .iter()
            .any(|(_, it)| it.members.contains(place) && share(it.own, it.usual) < SLOWER)
    };
    let is_suspect =
        |place: &usize| slow.iter().all(|(_, it)| it.members.contains(place)) && !is_cleared(place);
    if let (false, &[place]) = (
        slow.is_empty(),
        &(0..ranks.len()).filter(is_suspect).collect::<Vec<_>>()[..],
    ) {
        let groups: Vec<String> = slow.iter().take(3).map(|(_, it)| describe(it)).collect();
        let evidence = format!(
            "Only it is in all the groups whose transfers are slower than their likes': {}.",
            groups.join(", and ")
        );
        return vec![blame(
            place,
            slow.iter().filter_map(|(_, it)| excess(it)).sum(),
            evidence,
        )];
    }
    let finding = |(name, it): (&&Name, &Carrier)| {
        let (text, cost) = (format!("transfers in communicator {name} are slow"), excess(it));
        let evidence = format!(
            "Once all have come, {} as other groups do for the same collectives.",
            describe(it)
        );
        let share = cost
            .zip(it.members.first())
            .map(|(cost, place)| share(cost, step_time(*place)));
        Finding {
            ranks: it.members.iter().map(|place| ranks[*place].rank.rank).collect(),
            share,
            ..Finding::new(FindingKind::SlowLink, cost, text, evidence, ADVICE)
        }
    };
    Finding::merged(slow.into_iter().map(finding))
        .into_iter()
        .collect()
}

/// The communicators that carry something that another does too.
fn carriers<'a>(waits: &'a Waits) -> BTreeMap<&'a Name, Carrier> {
    let mut classes: BTreeMap<_, BTreeMap<&Name, Vec<Time>>> = BTreeMap::new();
    let mut carriers: BTreeMap<&Name, Carrier> = BTreeMap::new();
    for meeting in waits.meetings.iter().filter(|it| it.0.len() > 1) {
        let it = meeting.shortest();
        if let Some(bytes) = it.bytes {
            classes
                .entry((&it.operation, bytes, meeting.0.len()))
                .or_default()
                .entry(&it.communicator)
                .or_default()
                .push(it.duration);
            carriers
                .entry(&it.communicator)
                .or_default()
                .members
                .extend(meeting.0.iter().map(|(place, _)| *place));
        }
    }
    for class in classes.values().filter(|class| class.len() > 1) {
        let typical = |times: &Vec<Time>| lower_median(times.iter().copied()).unwrap_or(0);
        let usual = lower_median(class.values().map(typical)).unwrap_or(0);
        for (name, times) in class {
            let (carrier, count) = (carriers.entry(name).or_default(), times.len() as Time);
            (carrier.own, carrier.usual) = (
                carrier.own + count * typical(times),
                carrier.usual + count * usual,
            );
        }
    }
    carriers.retain(|_, it| it.usual > 0);
    carriers
}
