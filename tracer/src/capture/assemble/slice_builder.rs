//! Turns one segment's calls, launches and device work into slices and arrows.
//!
//! An arrow leads from an enqueue to its operator, and from a launch to its work. An arrow that is a guess is
//! marked as inferred. A launch whose work never came is marked and counted, so that nobody takes the gap for
//! an idle device.

use foldhash::HashMap;
use tracer_analysis::model::event::{CollectiveDetails, ProbeRole, Work, WorkKind};
use tracer_analysis::model::{Category, Name, Slice, Time, Track, Value, key, vocabulary};

use super::call_tracker::CallTracker;
use super::enclosing_calls::launches_collectives;
use super::kernel_names::{KernelNamer, KernelOrigin, UNIDENTIFIED, mark_fused_servers};
use super::launch::{Launch, LaunchWithWork, MAX_KERNEL_LEAD, StreamId, UnlinkedWork};
use super::thread_calls::HostCall;

/// How many of a capture's launches and kernels lack something.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MissingCounts {
    /// All launches, whether or not they lack anything.
    pub launches: u64,
    /// Launches whose kernel has no device record.
    pub missing_kernels: u64,
    /// Launches whose collective has no device record.
    pub missing_collectives: u64,
    /// Graph replays that showed no kernel.
    pub empty_replays: u64,
    /// Kernels that MSPTI gave the name and id of a launch from an earlier capture.
    pub mislabelled: u64,
    /// Kernels for which neither MSPTI nor the launch has a name.
    pub unnamed: u64,
    /// Work with no arrow, which was put in a step by its own time.
    pub unlinked: u64,
    /// Work that seems to start before its launch.
    pub early: u64,
}

/// The finished slices of one segment.
pub struct SegmentSlices {
    pub slices: Vec<Slice>,
    /// How many launches and replays have no device record.
    pub missing_records: u64,
}

/// A launch whose work has not come.
struct LaunchWithoutWork {
    slice_index: u32,
    id: u64,
    is_collective: bool,
}

/// Work whose launch is known.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct LinkedWork {
    start: Time,
    id: u64,
}

/// A call that replays a graph.
struct Replay {
    slice_index: u32,
    has_kernel: bool,
}

/// Builds the slices of one segment. Add the launches first, and then the unlinked work.
pub struct SliceBuilder<'a> {
    calls: &'a CallTracker,
    counts: &'a mut MissingCounts,
    /// The ids are not MSPTI's, but stand for a pairing by order.
    is_paired_by_order: bool,
    slices: Vec<Slice>,
    /// From a host call's serial number to the index of its slice.
    index_by_serial: HashMap<u64, u32>,
    namer: &'a mut KernelNamer,
    unnamed_count: u64,
    without_work: Vec<LaunchWithoutWork>,
    linked_by_stream: HashMap<StreamId, Vec<LinkedWork>>,
    /// In order of issue.
    replays: Vec<Replay>,
}

impl<'a> SliceBuilder<'a> {
    /// Starts with the slices of the host's calls.
    pub fn new(
        calls: &'a CallTracker,
        counts: &'a mut MissingCounts,
        namer: &'a mut KernelNamer,
        host_calls: Vec<HostCall>,
        is_paired_by_order: bool,
    ) -> Self {
        let indexed_calls = || host_calls.iter().zip(0..);
        let replays = indexed_calls()
            .filter(|(call, _)| call.is_replay)
            .map(|(_, slice_index)| Replay {
                slice_index,
                has_kernel: false,
            })
            .collect();
        let index_by_serial: HashMap<u64, u32> = indexed_calls()
            .map(|(call, index)| (call.serial, index))
            .collect();
        let link_to_enqueue = |call: HostCall| {
            let mut slice = call.slice;
            slice.cause = call
                .enqueue_serial
                .and_then(|serial| index_by_serial.get(&serial).copied());
            slice.inferred.link &= slice.cause.is_some();
            slice
        };
        let slices = host_calls.into_iter().map(link_to_enqueue).collect();
        Self {
            calls,
            counts,
            is_paired_by_order,
            slices,
            index_by_serial,
            namer,
            unnamed_count: 0,
            without_work: Vec::new(),
            linked_by_stream: HashMap::default(),
            replays,
        }
    }

    pub fn add_launches(&mut self, launches: Vec<LaunchWithWork>) {
        // Most launches give one slice on the host and one on the device.
        self.slices.reserve_exact(2 * launches.len());
        for launch in launches {
            self.add_launch(launch);
        }
    }

    fn add_launch(&mut self, joined: LaunchWithWork) {
        let LaunchWithWork {
            launch,
            own_work,
            extra_work,
            lost_ids,
        } = joined;
        self.counts.launches += 1 + (extra_work.len() + lost_ids.len()) as u64;
        let slice_index = self.launch_slice(&launch);
        for id in lost_ids {
            self.without_work.push(LaunchWithoutWork {
                slice_index,
                id,
                is_collective: false,
            });
        }
        if own_work.is_empty() {
            self.without_work.push(LaunchWithoutWork {
                slice_index,
                id: launch.record.id,
                is_collective: launch.is_collective,
            });
        }

        let origin = self.namer.origin_of(&launch);
        for work in extra_work {
            let slice = self.add_linked_work(work, slice_index, &origin.for_extra_kernel());
            slice.inferred.link = true;
            slice.inferred.step = launch.was_moved;
        }
        let is_link_inferred = launch.is_call_inferred || (self.is_paired_by_order && !launch.is_collective);
        for work in own_work {
            let slice = self.add_linked_work(work, slice_index, &origin);
            slice.inferred.link = is_link_inferred;
            slice.inferred.step = launch.was_moved;
        }
    }

    /// Returns the index of the slice that stands for a launch.
    ///
    /// That is the probed call that made the launch, since it has the arguments. If there is none, a slice is
    /// added for MSPTI's record.
    fn launch_slice(&mut self, launch: &Launch) -> u32 {
        let record = &launch.record;
        let index = match self.probed_call_of(launch) {
            Some(index) => index,
            None => {
                let track = self.calls.track(record.tid);
                self.slices.push(Slice::new(
                    Category::Api,
                    record.name.clone(),
                    track,
                    record.start,
                    record.end,
                ));
                self.slices.len() as u32 - 1
            }
        };
        let slice = &mut self.slices[index as usize];
        if !self.is_paired_by_order {
            slice.set(key::CORRELATION_ID, record.id);
        }
        slice.inferred.step = launch.was_moved;
        index
    }

    fn probed_call_of(&self, launch: &Launch) -> Option<u32> {
        let call = launch.enclosing_call.as_ref()?;
        let is_the_launch = if launch.is_collective {
            launches_collectives(call.role)
        } else {
            call.role == ProbeRole::Launch
        };
        if !is_the_launch {
            return None;
        }
        self.index_by_serial.get(&call.serial).copied()
    }

    fn add_linked_work(&mut self, work: Work, launch_index: u32, origin: &KernelOrigin) -> &mut Slice {
        let linked = self.linked_by_stream.entry(StreamId::of(&work)).or_default();
        linked.push(LinkedWork {
            start: work.start,
            id: work.id,
        });
        self.add_work(work, Some(launch_index), origin)
    }

    /// Adds the slice of a kernel or a collective, with an arrow from the slice at the index `cause`.
    fn add_work(&mut self, work: Work, cause: Option<u32>, origin: &KernelOrigin) -> &mut Slice {
        let Work {
            name,
            device,
            stream,
            start,
            end,
            id,
            kind,
        } = work;
        let mut slice = match kind {
            WorkKind::Kernel { kernel_type } => {
                let track = Track::Stream { device, id: stream };
                let mut slice = Slice::new(Category::Kernel, name, track, start, end);
                slice.args.push((key::KERNEL_TYPE, kernel_type.into()));
                if !self.namer.describe(&mut slice, origin) {
                    self.unnamed_count += 1;
                }
                slice
            }
            WorkKind::Collective(details) => {
                let CollectiveDetails {
                    communicator,
                    algorithm,
                    data_type,
                    count,
                } = *details;
                let track = Track::Communicator(communicator.clone());
                let mut slice = Slice::new(Category::Collective, name, track, start, end);
                slice.set(key::COMMUNICATOR, communicator.clone());
                if let Some(index) = cause {
                    let call = &mut self.slices[index as usize];
                    call.set(key::COMMUNICATOR, communicator);
                    let shared_args = call.args.iter().filter(|(name, _)| describes_collective(name));
                    slice.args.extend(shared_args.cloned());
                }
                slice.set(key::COUNT, count);
                slice.set(key::DATA_TYPE, vocabulary::data_type(data_type));
                if let Some(bytes) = vocabulary::data_bytes(data_type, count) {
                    slice.set(key::BYTES, bytes);
                }
                slice.set(key::ALGORITHM, algorithm);
                slice.set(key::DEVICE, device);
                slice.set(key::STREAM, stream);
                slice
            }
        };
        if id != 0 && !self.is_paired_by_order {
            slice.set(key::CORRELATION_ID, id);
        }
        slice.cause = cause;
        if cause.is_some_and(|index| start < self.slices[index as usize].start) {
            self.counts.early += 1;
        }
        self.slices.push_mut(slice)
    }

    /// Adds work whose id leads to no launch, and guesses its cause where possible.
    ///
    /// A graph's kernels run on streams of their own, and are assumed to come from the last replay before
    /// them. A mislabelled kernel's true launch has no work, and is found by the order on the stream.
    pub fn add_unlinked(&mut self, unlinked: Vec<UnlinkedWork>) {
        for linked in self.linked_by_stream.values_mut() {
            linked.sort_unstable();
        }
        for UnlinkedWork {
            mut work,
            is_mislabelled,
        } in unlinked
        {
            let is_on_graph_stream = !self.linked_by_stream.contains_key(&StreamId::of(&work));
            let mut cause = if is_on_graph_stream {
                self.claim_replay_before(work.start)
            } else {
                None
            };
            if cause.is_none() && is_mislabelled {
                self.counts.mislabelled += 1;
                let true_launch = self.claim_launch_without_work(&work);
                cause = true_launch.as_ref().map(|launch| launch.slice_index);
                work.id = true_launch.map_or(0, |launch| launch.id);
                work.name = UNIDENTIFIED;
            }
            if cause.is_none() {
                self.counts.unlinked += 1;
            }
            let slice = self.add_work(work, cause, &KernelOrigin::default());
            slice.inferred.link = cause.is_some();
            slice.inferred.step = cause.is_none();
        }
    }

    /// Whether the slice at `index` began early enough to have launched work that starts at `time`.
    fn could_have_launched(&self, index: u32, time: Time) -> bool {
        self.slices[index as usize].start <= time + MAX_KERNEL_LEAD
    }

    /// Notes that the last replay before `time` has a kernel, and returns the index of that replay's slice.
    fn claim_replay_before(&mut self, time: Time) -> Option<u32> {
        let started = self
            .replays
            .partition_point(|replay| self.could_have_launched(replay.slice_index, time));
        let replay = self.replays[..started].last_mut()?;
        replay.has_kernel = true;
        Some(replay.slice_index)
    }

    /// Takes the first launch without work that came before `work`, and whose id lies between those of the
    /// linked work before and after it on the stream.
    fn claim_launch_without_work(&mut self, work: &Work) -> Option<LaunchWithoutWork> {
        let linked = self
            .linked_by_stream
            .get(&StreamId::of(work))
            .map_or(&[][..], Vec::as_slice);
        let (before, after) = linked.split_at(linked.partition_point(|other| other.start < work.start));
        let id_before = before.last().map_or(0, |other| other.id);
        let id_after = after.first().map_or(u64::MAX, |other| other.id);
        let index = self.without_work.iter().position(|launch| {
            !launch.is_collective
                && (id_before..id_after).contains(&launch.id)
                && self.could_have_launched(launch.slice_index, work.start)
        })?;
        Some(self.without_work.remove(index))
    }

    /// Counts and marks what is missing. `expects_kernels` says that the device was recorded throughout the
    /// segment.
    pub fn finish(mut self, expects_kernels: bool) -> SegmentSlices {
        if self.unnamed_count > 0 {
            let servers = mark_fused_servers(&mut self.slices);
            self.counts.unnamed += self.unnamed_count.saturating_sub(servers);
        }
        for launch in &self.without_work {
            if launch.is_collective {
                self.counts.missing_collectives += 1;
            } else {
                self.counts.missing_kernels += 1;
            }
        }
        let mut missing: Vec<u32> = self
            .without_work
            .iter()
            .map(|launch| launch.slice_index)
            .collect();
        // Replays that were queued together give all their kernels to the last one. So only no kernel at all
        // is a gap.
        if expects_kernels && !self.replays.iter().any(|replay| replay.has_kernel) {
            self.counts.empty_replays += self.replays.len() as u64;
            missing.extend(self.replays.iter().map(|replay| replay.slice_index));
        }
        if !missing.is_empty() {
            mark_missing_records(&mut self.slices, &missing);
        }
        SegmentSlices {
            slices: self.slices,
            missing_records: missing.len() as u64,
        }
    }
}

/// Marks the launches at these indices as having no device record, and adds one slice that spans them all.
fn mark_missing_records(slices: &mut Vec<Slice>, launch_indices: &[u32]) {
    let mut start = Time::MAX;
    let mut end = Time::MIN;
    for index in launch_indices {
        let launch = &mut slices[*index as usize];
        launch.set("device_record".into(), Value::Text("missing".into()));
        start = start.min(launch.start);
        end = end.max(launch.end);
    }
    let count = launch_indices.len() as u64;
    let noun = if count == 1 { "launch" } else { "launches" };
    let name = format!("no device record for {count} {noun}: missing data, not idle time");
    let mut slice = Slice::new(Category::Health, Name::from(name), Track::Health, start, end);
    slice.set(key::COUNT, count);
    slices.push(slice);
}

/// Whether an argument of a collective's host call should be copied to the collective on the device.
fn describes_collective(name: &Name) -> bool {
    let not_copied = [
        key::COMMUNICATOR,
        key::COMMUNICATOR_HANDLE,
        key::STREAM_HANDLE,
        key::QUEUE_DELAY,
        key::STATUS,
    ];
    !not_copied.contains(name)
}
