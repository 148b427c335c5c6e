//! Turns one span's calls, launches and device work into slices and arrows.

use foldhash::HashMap;
use tracer_analysis::model::event::{Role, Work, WorkKind};
use tracer_analysis::model::{Category, MICROSECOND, Name, Slice, Time, Track, Value, key, vocabulary};

use super::calls::{Call, Calls};
use super::launches::{Launch, Launched, Unlinked};
use super::naming::{self, Naming, Origin, UNIDENTIFIED};

/// How long before its launch a kernel can seem to start.
pub const EARLIEST_KERNEL: Time = 50 * MICROSECOND;

/// What was found wanting, in counts of launches or kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MissingCounts {
    pub launches: u64,
    pub missing_kernels: u64,
    pub missing_collectives: u64,
    /// Graph replays that showed no kernel.
    pub empty_replays: u64,
    /// Kernels that MSPTI gave the name and id of a launch from an earlier capture.
    pub mislabelled: u64,
    /// Kernels that neither MSPTI nor their launch has a name for.
    pub unnamed: u64,
    /// Work with no arrow, which was put in a step by its own time.
    pub unlinked: u64,
    /// Work that seems to start before its launch.
    pub early: u64,
}

pub struct Sealer<'a> {
    calls: &'a Calls,
    doubts: &'a mut MissingCounts,
    slices: Vec<Slice>,
    naming: Naming,
    unnamed: u64,
    by_serial: HashMap<u64, u32>,
    /// Launch slices whose work has not come, with their correlation ids and whether they are collectives.
    unanswered: Vec<(u32, u64, bool)>,
    /// Per stream, the start and id of each linked kernel.
    linked: HashMap<(u32, u32), Vec<(Time, u64)>>,
    /// The calls that replay a graph, in order, and whether a kernel has been found for each.
    replays: Vec<(u32, bool)>,
    /// The ids are not MSPTI's but stand for a pairing by order.
    is_paired_by_order: bool,
}

impl<'a> Sealer<'a> {
    pub fn new(
        calls: &'a Calls,
        doubts: &'a mut MissingCounts,
        host_calls: Vec<Call>,
        is_paired_by_order: bool,
    ) -> Self {
        let replays = host_calls
            .iter()
            .zip(0..)
            .filter(|(call, _)| call.is_replay)
            .map(|(_, at)| (at, false))
            .collect();
        let by_serial: HashMap<u64, u32> = host_calls
            .iter()
            .zip(0..)
            .map(|(call, at)| (call.serial, at))
            .collect();
        let link = |Call { mut slice, cause, .. }| {
            slice.cause = cause.and_then(|serial| by_serial.get(&serial).copied());
            slice.inferred.link &= slice.cause.is_some();
            slice
        };
        let slices = host_calls.into_iter().map(link).collect();
        Self {
            calls,
            doubts,
            slices,
            naming: Naming::default(),
            unnamed: 0,
            by_serial,
            unanswered: Vec::new(),
            linked: HashMap::default(),
            replays,
            is_paired_by_order,
        }
    }

    pub fn add_launches(&mut self, launched: Vec<Launched>) {
        self.slices.reserve_exact(2 * launched.len());
        launched
            .into_iter()
            .for_each(|launched| self.add_launch(launched));
    }

    fn add_launch(
        &mut self,
        Launched {
            launch,
            own,
            companions,
            lost,
        }: Launched,
    ) {
        self.doubts.launches += 1 + (companions.len() + lost.len()) as u64;
        let source = self.launch_slice(&launch);
        self.unanswered
            .extend(lost.into_iter().map(|id| (source, id, false)));
        if own.is_empty() {
            self.unanswered
                .push((source, launch.record.id, launch.is_collective));
        }
        let origin = self.naming.origin_of(&launch);
        let companions_origin = origin.of_companion();
        let is_inferred = launch.host_is_inferred || (self.is_paired_by_order && !launch.is_collective);
        let companions = companions
            .into_iter()
            .map(|work| (work, true, &companions_origin));
        for (work, link_is_inferred, origin) in
            companions.chain(own.into_iter().map(|work| (work, is_inferred, &origin)))
        {
            self.linked
                .entry((work.device, work.stream))
                .or_default()
                .push((work.start, work.id));
            let slice = self.add_work(work, Some(source), origin);
            (slice.inferred.link, slice.inferred.step) = (link_is_inferred, launch.was_moved);
        }
    }

    /// The probed call that made the launch where there is one, as it has the arguments; else MSPTI's record.
    fn launch_slice(&mut self, launch: &Launch) -> u32 {
        let wanted: &[Role] = if launch.is_collective {
            &[Role::Collective, Role::GroupEnd]
        } else {
            &[Role::Launch]
        };
        let probed = launch.host.as_ref().filter(|host| wanted.contains(&host.role));
        let probed = probed.and_then(|host| self.by_serial.get(&host.serial));
        let index = probed.copied().unwrap_or_else(|| {
            let record = &launch.record;
            let track = self.calls.track(record.tid);
            self.slices.push(Slice::new(
                Category::Api,
                record.name.clone(),
                track,
                record.start,
                record.end,
            ));
            self.slices.len() as u32 - 1
        });
        let slice = &mut self.slices[index as usize];
        if !self.is_paired_by_order {
            slice.set(key::CORRELATION_ID, launch.record.id);
        }
        slice.inferred.step = launch.was_moved;
        index
    }

    fn add_work(&mut self, work: Work, cause: Option<u32>, origin: &Origin) -> &mut Slice {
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
                let mut slice = Slice::new(
                    Category::Kernel,
                    name,
                    Track::Stream { device, id: stream },
                    start,
                    end,
                );
                slice.args.reserve_exact(4);
                slice.set(key::KERNEL_TYPE, kernel_type);
                self.unnamed += u64::from(!self.naming.describe(&mut slice, origin));
                slice
            }
            WorkKind::Collective {
                communicator,
                algorithm,
                data_type,
                count,
            } => {
                let track = Track::Communicator(communicator.clone());
                let mut slice = Slice::new(Category::Collective, name, track, start, end);
                slice.set(key::COMMUNICATOR, communicator.clone());
                if let Some(call) = cause.map(|index| &mut self.slices[index as usize]) {
                    call.set(key::COMMUNICATOR, communicator);
                    slice.args.extend(
                        call.args
                            .iter()
                            .filter(|(name, _)| describes_collective(name))
                            .cloned(),
                    );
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
        self.doubts.early += u64::from(cause.is_some_and(|index| start < self.slices[index as usize].start));
        self.slices.push_mut(slice)
    }

    /// Adds work whose id leads to no launch, after every launch has been added.
    ///
    /// A graph's kernels run on streams of their own, and are taken to come from the last replay before them.
    /// A mislabelled kernel's true launch is unanswered, and is found by order on the stream.
    pub fn add_unlinked(&mut self, unlinked: Vec<Unlinked>) {
        self.linked.values_mut().for_each(|linked| linked.sort_unstable());
        for Unlinked {
            mut work,
            is_mislabelled,
        } in unlinked
        {
            let is_on_graph_stream = !self.linked.contains_key(&(work.device, work.stream));
            let mut cause = is_on_graph_stream
                .then(|| self.replay_before(work.start))
                .flatten();
            if cause.is_none() && is_mislabelled {
                self.doubts.mislabelled += 1;
                let launch = self.unanswered_before(&work);
                (cause, work.id) = (launch.map(|(index, _)| index), launch.map_or(0, |(_, id)| id));
                work.name = UNIDENTIFIED;
            }
            self.doubts.unlinked += u64::from(cause.is_none());
            let slice = self.add_work(work, cause, &Origin::default());
            (slice.inferred.link, slice.inferred.step) = (cause.is_some(), cause.is_none());
        }
    }

    fn replay_before(&mut self, time: Time) -> Option<u32> {
        let started = self
            .replays
            .partition_point(|(index, _)| self.slices[*index as usize].start <= time + EARLIEST_KERNEL);
        let (index, has_kernel) = self.replays[..started].last_mut()?;
        *has_kernel = true;
        Some(*index)
    }

    /// Takes the first unanswered launch that came before the work, and lies between its linked neighbours on its stream.
    fn unanswered_before(&mut self, work: &Work) -> Option<(u32, u64)> {
        let linked = self
            .linked
            .get(&(work.device, work.stream))
            .map_or(&[][..], Vec::as_slice);
        let (before, after) = linked.split_at(linked.partition_point(|(start, _)| *start < work.start));
        let between = before.last().map_or(0, |(_, id)| *id)..after.first().map_or(u64::MAX, |(_, id)| *id);
        let position = self.unanswered.iter().position(|(index, id, is_collective)| {
            !is_collective
                && between.contains(id)
                && self.slices[*index as usize].start <= work.start + EARLIEST_KERNEL
        })?;
        let (index, id, _) = self.unanswered.remove(position);
        Some((index, id))
    }

    /// The slices, with one that shows the launches that have no work, and the number of those.
    pub fn finish(mut self, expects_kernels: bool) -> (Vec<Slice>, u64) {
        if self.unnamed > 0 {
            self.doubts.unnamed += self
                .unnamed
                .saturating_sub(naming::find_servers(&mut self.slices));
        }
        let collectives = self
            .unanswered
            .iter()
            .filter(|(_, _, is_collective)| *is_collective)
            .count() as u64;
        self.doubts.missing_collectives += collectives;
        self.doubts.missing_kernels += self.unanswered.len() as u64 - collectives;
        // Replays that were queued together give all their kernels to the last, so only none at all is a gap.
        if expects_kernels && self.replays.iter().all(|(_, has_kernel)| !has_kernel) {
            self.doubts.empty_replays += self.replays.len() as u64;
            self.unanswered
                .extend(self.replays.iter().map(|(index, _)| (*index, 0, false)));
        }

        let missing = self.unanswered.len() as u64;
        let (mut start, mut end) = (Time::MAX, Time::MIN);
        for (index, _, _) in &self.unanswered {
            let launch = &mut self.slices[*index as usize];
            launch.set("device_record".into(), Value::Text("missing".into()));
            (start, end) = (start.min(launch.start), end.max(launch.end));
        }
        if missing > 0 {
            let noun = if missing == 1 { "launch" } else { "launches" };
            let name = Name::from(format!(
                "no device record for {missing} {noun}: missing data, not idle time"
            ));
            let mut slice = Slice::new(Category::Health, name, Track::Health, start, end);
            slice.set(key::COUNT, missing);
            self.slices.push(slice);
        }
        (self.slices, missing)
    }
}

/// Whether an argument of a collective's host call says something of the collective itself.
fn describes_collective(name: &Name) -> bool {
    ![
        key::COMMUNICATOR,
        key::COMMUNICATOR_HANDLE,
        key::STREAM_HANDLE,
        key::QUEUE_DELAY,
        key::STATUS,
    ]
    .contains(name)
}
