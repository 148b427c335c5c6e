//! Decides which launches belong to a step, when the task queue made some of them after the step had ended.
//!
//! There are three ways, and the first that works is used:
//!
//! 1. Probes followed each operator through the queue, so the end is known exactly. It becomes the reference.
//! 2. The launches match those around the reference: see `sequence_match`.
//! 3. The end is guessed from the neighbouring steps.
//!
//! A server's steps differ too much for the last two. If probes did not follow its operators, time alone decides.
//!
//! An end that is not sure is reported as such, and the user gets a notice that names the steps.

use std::collections::VecDeque;
use std::mem;

use tracer_analysis::model::Time;

use super::launch::Launch;
use super::launch_table::LaunchTable;
use super::queue_progress::QueuePassage;
use super::sequence_match::{self, EndMatch, Fingerprint, MATCH_LENGTH};
use super::window::Segment;

/// The most launches that the reference holds. An optimizer makes fewer.
const MAX_REFERENCE: usize = 8192;
/// At least this many sealed launches are remembered.
const MIN_HISTORY: usize = 16 * MATCH_LENGTH;
/// When an end must be guessed, this many later steps are compared with it.
pub const LOOKAHEAD_STEPS: usize = 8;
/// After this many steps that closed with the same operators, the next is expected to do so too.
const MIN_ALIKE_STEPS: usize = 3;

/// Places the end of each segment among the launches, and remembers what earlier steps looked like.
#[derive(Default)]
pub struct EndPlacer {
    /// The steps are a server's, and are not compared with each other.
    pub are_steps_unlike: bool,
    /// The last launches that were sealed.
    history: Vec<Fingerprint>,
    /// The launches before the last end that probes saw exactly.
    reference: Vec<Fingerprint>,
    /// The last launches of the last sealed step.
    previous_tail: Vec<Fingerprint>,
    /// How many launches that step had, or how many of them were seen.
    previous_length: usize,
    /// The first launches of the last step whose start was sure.
    known_head: Vec<Fingerprint>,
    /// The start of the next segment is sure to be the start of a step.
    is_next_start_sure: bool,

    /// How many steps had their closing operators seen by probes.
    followed_steps: usize,
    /// The hash of those operators, for the last such step.
    closing_hash: Option<u64>,
    /// Not all of those steps closed with the same operators.
    closings_differ: bool,
}

/// What the probes know about the task queue at a segment's end.
pub struct QueueAtEnd {
    /// The queue had launched all of the segment's kernels by this time, as far as we can know.
    pub passed_by: Time,
    /// Each operator was followed through the queue.
    pub was_followed: bool,
    /// The thread that runs the queue, if there is only one.
    pub consumer: Option<u32>,
    pub passage: Option<QueuePassage>,
    /// When the next step ended.
    pub next_end: Time,
}

/// The kernel launches around a segment's end, in order: sealed ones, the segment's own by time, and late
/// ones.
struct LaunchSequence {
    fingerprints: Vec<Fingerprint>,
    /// The index of the segment's first launch.
    start: usize,
    /// The index at which the segment ends, if time alone decides.
    end_by_time: usize,
    /// The times of the launches from that index on. The queue may still have held them when the step ended.
    late_times: Vec<Time>,
    /// How many of the late launches come before the next step's end.
    late_before_next_end: usize,
}

impl LaunchSequence {
    fn length_by_time(&self) -> usize {
        self.end_by_time - self.start
    }
}

/// Whether a launch may have been asked for earlier than its time says.
fn may_have_been_queued(launch: &Launch, segment: &Segment) -> bool {
    Some(launch.record.tid) != segment.ended_by && launch.is_placed_by_time()
}

/// Moves into `segment` the late launches of the operators that no probe saw leave the queue. The launches of
/// the other operators are in the right steps already. Returns whether it is sure which launches these are.
fn move_unseen_launches(
    segment: &Segment,
    consumer: u32,
    passage: QueuePassage,
    launches: &mut LaunchTable,
) -> bool {
    let QueuePassage {
        at,
        since,
        unseen_before,
        unseen_after,
    } = passage;
    let is_unseen = |launch: &Launch| launch.record.tid == consumer && may_have_been_queued(launch, segment);
    let unseen_times: Vec<Time> = launches
        .kernel_launches(since, at)
        .filter(|launch| is_unseen(launch))
        .map(|launch| launch.issued)
        .collect();
    // With unseen operators on both sides of the end, each is assumed to have made one launch.
    let count_in_step = if unseen_before == 0 && unseen_after > 0 {
        0
    } else {
        unseen_times.len().saturating_sub(unseen_after)
    };
    let until = unseen_times.get(count_in_step).copied().unwrap_or(at);
    launches.move_back(segment.end, until, is_unseen);
    unseen_before == 0 || unseen_after == 0 || unseen_times.len() == unseen_before + unseen_after
}

/// The last kernel launches before a step's end by time.
fn tail_by_time(step: &Segment, launches: &LaunchTable) -> Vec<Fingerprint> {
    let backwards = launches
        .kernel_launches(Time::MIN, step.end)
        .rev()
        .take(MATCH_LENGTH);
    let mut tail: Vec<Fingerprint> = backwards.map(|launch| launches.fingerprint(launch)).collect();
    tail.reverse();
    tail
}

impl EndPlacer {
    /// A step has ended whose closing operators were all seen to be enqueued.
    pub fn on_followed_step(&mut self, closing_hash: u64) {
        self.closings_differ |= self.closing_hash.is_some_and(|previous| previous != closing_hash);
        self.closing_hash = Some(closing_hash);
        self.followed_steps += 1;
    }

    /// Whether enough steps have been followed, and all of them closed with the same operators.
    pub fn steps_close_alike(&self) -> bool {
        self.followed_steps >= MIN_ALIKE_STEPS && !self.closings_differ
    }

    /// Moves into `segment` the launches that the queue made for it after it had ended. Returns whether its
    /// end is sure.
    pub fn place(
        &mut self,
        segment: &Segment,
        queue: QueueAtEnd,
        later_segments: &VecDeque<Segment>,
        launches: &mut LaunchTable,
    ) -> bool {
        let mut is_placed_by_probes = false;
        let mut is_sure = true;
        if let (Some(consumer), Some(passage)) = (queue.consumer, queue.passage)
            && queue.was_followed
            && segment.ends_step()
        {
            is_placed_by_probes = true;
            is_sure = move_unseen_launches(segment, consumer, passage, launches);
        }
        let late_until = if is_placed_by_probes || self.are_steps_unlike {
            segment.end
        } else {
            queue.passed_by
        };
        let sequence = self.sequence_around(segment, late_until, queue.next_end, launches);
        let mut end = sequence.end_by_time;

        if segment.ends_step() && !self.are_steps_unlike {
            let last_launch = launches.kernel_launches(Time::MIN, segment.end).next_back();
            let may_have_late_launches = !sequence.late_times.is_empty()
                || last_launch.is_some_and(|last| may_have_been_queued(last, segment));
            let was_last_enqueue_seen = last_launch.is_some_and(|last| !last.is_placed_by_time());
            if !is_placed_by_probes && may_have_late_launches {
                let found = self
                    .recognise_end(&sequence, segment, launches)
                    .unwrap_or_else(|| self.guess_end(&sequence, later_segments, launches));
                end = found.index;
                is_sure = found.is_clear;
            } else if queue.was_followed && (is_placed_by_probes || was_last_enqueue_seen) {
                let length = sequence.length_by_time().clamp(MATCH_LENGTH, MAX_REFERENCE);
                self.reference = sequence.fingerprints[end.saturating_sub(length)..].to_vec();
            }
        }

        if let Some(last_late_time) = sequence.late_times[..end - sequence.end_by_time].last() {
            launches.move_back(segment.end, last_late_time + 1, |_| true);
        }
        self.remember(segment, sequence, end, is_sure);
        is_sure
    }

    /// Collects the launches up to `late_until`. It takes the history, which [`Self::remember`] puts back.
    fn sequence_around(
        &mut self,
        segment: &Segment,
        late_until: Time,
        next_end: Time,
        launches: &LaunchTable,
    ) -> LaunchSequence {
        let mut fingerprints = mem::take(&mut self.history);
        let start = fingerprints.len();
        // Some launches have the time of their enqueue and some their own, so only the ids give the order of
        // launch.
        let mut own: Vec<(u64, Fingerprint)> = launches
            .kernel_launches(Time::MIN, segment.end)
            .map(|launch| (launch.record.id, launches.fingerprint(launch)))
            .collect();
        own.sort_unstable();
        fingerprints.extend(own.into_iter().map(|(_, fingerprint)| fingerprint));
        let end_by_time = fingerprints.len();

        // A step that ends unlike the others must not seem to reach to the end of the next step.
        let furthest_end = start + self.previous_length + self.previous_length / 2;
        let mut late_times = Vec::new();
        for launch in launches.kernel_launches(segment.end, late_until) {
            let is_too_far = launch.issued >= next_end && fingerprints.len() >= furthest_end;
            if is_too_far || !may_have_been_queued(launch, segment) {
                break;
            }
            fingerprints.push(launches.fingerprint(launch));
            late_times.push(launch.issued);
        }
        let late_before_next_end = late_times.partition_point(|issued| *issued < next_end);
        LaunchSequence {
            fingerprints,
            start,
            end_by_time,
            late_times,
            late_before_next_end,
        }
    }

    /// Finds where the sequence ends like the reference, or else where it goes on like the start of a known
    /// step.
    fn recognise_end(
        &self,
        sequence: &LaunchSequence,
        segment: &Segment,
        launches: &LaunchTable,
    ) -> Option<EndMatch> {
        let half_a_step = self.previous_length.max(sequence.length_by_time()) / 2;
        let from = sequence.end_by_time.max(sequence.start + 1);
        let by_tail = sequence_match::find_end(&sequence.fingerprints, from, &self.reference, half_a_step);
        let is_tail_enough = !self.closings_differ && by_tail.is_some_and(|found| found.is_clear);
        if self.reference.is_empty() || is_tail_enough {
            return by_tail;
        }

        let late_count = sequence.late_times.len();
        let following: Vec<Fingerprint> = launches
            .kernel_launches(segment.end, Time::MAX)
            .take(late_count + MATCH_LENGTH)
            .map(|launch| launches.fingerprint(launch))
            .collect();
        match sequence_match::find_start(&following, 0..=late_count, &self.known_head) {
            Some(offset) => Some(EndMatch {
                index: sequence.end_by_time + offset,
                is_clear: true,
            }),
            None => by_tail.map(|found| EndMatch {
                is_clear: late_count == 0,
                ..found
            }),
        }
    }

    /// Finds where the sequence ends like the neighbouring step whose queue lagged least.
    fn guess_end(
        &self,
        sequence: &LaunchSequence,
        later_segments: &VecDeque<Segment>,
        launches: &LaunchTable,
    ) -> EndMatch {
        let later_steps = later_segments
            .iter()
            .filter(|segment| segment.ends_step())
            .take(LOOKAHEAD_STEPS);
        let mut tails: Vec<Vec<Fingerprint>> = later_steps.map(|step| tail_by_time(step, launches)).collect();
        tails.push(self.previous_tail.clone());
        // A segment before the window may be only a part of a step, so the next one can be the better
        // measure.
        let step_length = sequence
            .length_by_time()
            .max(sequence.late_before_next_end)
            .max(self.previous_length);
        let limit = sequence.late_before_next_end.min(step_length / 3);
        let late_count =
            sequence_match::late_launch_count(&sequence.fingerprints, sequence.end_by_time, limit, &tails);
        EndMatch {
            index: sequence.end_by_time + late_count,
            is_clear: sequence.late_times.is_empty() && self.reference.is_empty(),
        }
    }

    /// Keeps what later segments are compared with, now that this one is known to end at the index `end`.
    fn remember(&mut self, segment: &Segment, sequence: LaunchSequence, end: usize, is_sure: bool) {
        let LaunchSequence {
            mut fingerprints,
            start,
            ..
        } = sequence;
        if self.is_next_start_sure && end > start {
            self.known_head = fingerprints[start..end.min(start + MATCH_LENGTH)].to_vec();
        }
        self.is_next_start_sure = is_sure && segment.ends_step();
        if segment.ends_step() {
            self.previous_length = end - start;
            self.previous_tail = fingerprints[end.saturating_sub(MATCH_LENGTH)..end].to_vec();
        }
        let history_length = self.reference.len().max(MIN_HISTORY);
        fingerprints.truncate(end);
        fingerprints.drain(..end.saturating_sub(history_length));
        self.history = fingerprints;
    }
}
