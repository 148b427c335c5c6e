//! Compares each transfer with its like: those of the same operation and size, over the same kind of link.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::analysis::replay::{Durations, Meeting, Replay, StepGraph};
use crate::analysis::statistics::lower_median;
use crate::model::{Name, Time, name};

/// Where a capture names no hosts, ranks are taken to be on hosts of this many.
const RANKS_PER_HOST: u32 = 8;

/// The lanes that move data together in one communicator.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct Link {
    pub communicator: Name,
    pub lanes: SmallVec<[usize; 8]>,
}

/// One meeting whose members were all captured.
pub(super) struct Transfer {
    pub step: usize,
    pub meeting: usize,
    /// An index into [`LikeTransfers::links`].
    pub link: usize,
    /// The same for all like transfers.
    pub class: usize,
    pub has_size: bool,
    /// Its like have its size, or its position in the step.
    pub has_known_like: bool,
    /// Its members were not matched by their times alone.
    pub is_certain: bool,
    pub time: Time,
    /// The time that its like take on the median link.
    pub usual: Time,
}

/// The transfers of a job.
pub(super) struct LikeTransfers {
    pub links: Vec<Link>,
    /// In order of step, and within a link in order of time.
    pub transfers: Vec<Transfer>,
}

#[derive(Eq, Hash, PartialEq)]
struct Class {
    operation: Name,
    size: Size,
    member_count: usize,
    host_count: usize,
}

/// The size of a transfer, or what stands for it.
#[derive(Eq, Hash, PartialEq)]
enum Size {
    Bytes(i64),
    /// It follows, and blocks, a piece of this class.
    AfterPiece(u32),
    /// It is at this position of the step.
    AtPosition(u32),
}

impl LikeTransfers {
    pub fn of(replay: &Replay) -> Self {
        let mut link_indices: HashMap<Link, usize> = HashMap::default();
        let mut links = Vec::new();
        let mut class_indices: HashMap<Class, usize> = HashMap::default();
        let mut transfers = Vec::new();
        let hosts = host_numbers(replay);
        for (step, graph) in replay.steps.iter().enumerate() {
            let mut order: Vec<usize> = (0..graph.meetings.len()).collect();
            order.sort_by_key(|&index| graph.meetings[index].calls.iter().min());
            for index in order {
                let meeting = &graph.meetings[index];
                let what = &graph.call(meeting.calls[0]).what;
                let times = meeting
                    .released()
                    .iter()
                    .map(|&id| replay.durations[step].transfer[id as usize]);
                let Some(time) = times.min().filter(|_| meeting.is_whole && !what.computes) else {
                    continue;
                };
                let mut lanes: SmallVec<[usize; 8]> = meeting
                    .released()
                    .iter()
                    .map(|&id| graph.call(id).lane())
                    .collect();
                lanes.sort_unstable();
                let link = Link {
                    communicator: what.communicator.clone(),
                    lanes,
                };
                let class = Class::of(graph, meeting, &hosts);
                let has_size = matches!(class.size, Size::Bytes(_));
                let has_known_like = !matches!(class.size, Size::AfterPiece(_));
                let next_class = class_indices.len();
                transfers.push(Transfer {
                    step,
                    meeting: index,
                    link: *link_indices.entry(link).or_insert_with_key(|link| {
                        links.push(link.clone());
                        links.len() - 1
                    }),
                    class: *class_indices.entry(class).or_insert(next_class),
                    has_size,
                    has_known_like,
                    is_certain: what.kind.involves_all() || what.peer.is_some(),
                    time,
                    usual: time,
                });
            }
        }
        set_usual_times(&mut transfers, class_indices.len());
        Self { links, transfers }
    }
}

impl Transfer {
    /// Gives this transfer its usual time.
    pub fn make_typical(&self, replay: &Replay, durations: &mut Durations) {
        for &id in replay.steps[self.step].meetings[self.meeting].released() {
            let time = &mut durations[self.step].transfer[id as usize];
            *time = (*time + self.usual - self.time).max(0);
        }
    }
}

impl Class {
    fn of(graph: &StepGraph, meeting: &Meeting, hosts: &[usize]) -> Self {
        let calls = || meeting.calls.iter().map(|&id| graph.call(id));
        let first = graph.call(
            meeting
                .released()
                .iter()
                .copied()
                .min()
                .unwrap_or(meeting.calls[0]),
        );
        let is_collective = first.what.kind.involves_all();
        let sizes = || calls().filter_map(|call| call.what.bytes);
        let bytes = sizes().max().map(|largest| {
            if sizes().min() == Some(largest) {
                largest
            } else {
                rounded(largest)
            }
        });
        let size = match (bytes, first.after_piece) {
            (Some(bytes), _) => Size::Bytes(bytes),
            (None, Some(class)) if is_collective => Size::AfterPiece(class),
            (None, _) => Size::AtPosition(first.position),
        };
        Self {
            operation: if is_collective {
                first.what.operation.clone()
            } else {
                name!("transfer")
            },
            size,
            member_count: meeting.calls.len(),
            host_count: calls()
                .map(|call| hosts[call.lane()])
                .collect::<BTreeSet<_>>()
                .len(),
        }
    }
}

/// The members of an all-to-all differ in size, and so do its calls. Sizes that differ by a fifth count as one.
fn rounded(bytes: i64) -> i64 {
    (((bytes as f64).log2() * 4.0).round() / 4.0).exp2() as i64
}

/// For each lane, a number that the lanes of its host share.
fn host_numbers(replay: &Replay) -> Vec<usize> {
    let mut numbers: BTreeMap<(&str, u32), usize> = BTreeMap::new();
    let ranks = replay.ranks.iter().map(|captured| &captured.rank);
    ranks
        .map(|rank| {
            let assumed_host = if rank.host.is_empty() {
                rank.rank / RANKS_PER_HOST
            } else {
                0
            };
            let next = numbers.len();
            *numbers.entry((&rank.host, assumed_host)).or_insert(next)
        })
        .collect()
}

fn set_usual_times(transfers: &mut [Transfer], class_count: usize) {
    let mut times: Vec<(usize, usize, Time)> = transfers
        .iter()
        .map(|transfer| (transfer.class, transfer.link, transfer.time))
        .collect();
    times.sort_unstable();
    let mut usual = vec![0; class_count];
    for of_class in times.chunk_by(|one, next| one.0 == next.0) {
        let medians = of_class
            .chunk_by(|one, next| one.1 == next.1)
            .map(|of_link| of_link[(of_link.len() - 1) / 2].2);
        usual[of_class[0].0] = lower_median(medians).unwrap_or(0);
    }
    for transfer in transfers {
        transfer.usual = usual[transfer.class];
    }
}
