//! Turns the calls of a framework into a rank's program: it chooses streams, adds events, and gives each task its time.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::conditions::{Activity, Conditions, SlowTransfers};
use crate::job::{Job, TransferStyle};
use crate::kernels::{Kernel, TOKENS};
use crate::layout::{Role, spans_hosts};
use crate::program::{Action, COMPUTING_STREAM, Channel, Meeting, MeetingId, Program, Task, Work};
use crate::random::Random;
use crate::schedule::Direction;

/// One run of a kernel.
#[derive(Clone, Copy)]
pub struct Call {
    pub kernel: Kernel,
    pub direction: Direction,
    /// The factor on the kernel's usual time.
    pub work: f64,
    /// The factor on the usual number of tokens in its shapes.
    pub tokens: f64,
}

/// A send or a receive.
#[derive(Clone, Copy)]
pub struct Message {
    pub is_send: bool,
    pub peer: usize,
    pub bytes: f64,
}

/// Writes the program of one rank.
pub struct Launcher<'a> {
    job: &'a Job,
    conditions: &'a Conditions,
    rank: usize,
    program: Program,
    step: usize,
    /// The noise of this rank in this step.
    random: Random,
    /// The factor on the time of this step's kernels.
    slowness: f64,
    launch_time: f64,
    /// The communicator of each stream but the first.
    stream_owners: Vec<usize>,
    /// The tasks that must have ended before the computing stream goes on.
    awaited: SmallVec<[usize; 3]>,
    meeting_counts: HashMap<Channel, usize>,
}

impl<'a> Launcher<'a> {
    pub fn new(job: &'a Job, conditions: &'a Conditions, rank: usize) -> Self {
        let slow_launch_time = conditions.launch_times.get(&rank).copied();
        Self {
            job,
            conditions,
            rank,
            program: Program {
                streams: vec![Vec::new()],
                ..Program::default()
            },
            step: 0,
            random: job.random,
            slowness: 1.0,
            launch_time: slow_launch_time.unwrap_or(job.machine.launch_time),
            stream_owners: Vec::new(),
            awaited: SmallVec::new(),
            meeting_counts: HashMap::default(),
        }
    }

    pub fn begin_step(&mut self, step: usize) {
        let noise = self.job.machine.noise;
        let mut of_rank = self.job.random.keyed(self.rank);
        self.step = step;
        self.random = of_rank.keyed(step);
        self.slowness = self.conditions.device_factors.get(&self.rank).unwrap_or(&1.0)
            * (1.0 + of_rank.uniform(-noise.rank..noise.rank))
            * (1.0 + self.random.uniform(-noise.step..noise.step));
        self.meeting_counts.clear();
    }

    pub fn end_step(&mut self) {
        self.synchronise();
        self.program.actions.push(Action::EndStep);
    }

    pub fn finish(self) -> Program {
        self.program
    }

    /// The noise of this rank in this step.
    pub fn random(&mut self) -> &mut Random {
        &mut self.random
    }

    pub fn pause(&mut self, activity: Activity, time: f64) {
        self.program.actions.push(Action::Pause(activity, time));
    }

    pub fn synchronise(&mut self) {
        self.program.actions.push(Action::Synchronise);
    }

    /// Makes the computing stream wait for tasks. The host goes on.
    pub fn wait_for(&mut self, tasks: impl IntoIterator<Item = usize>) {
        self.awaited.extend(tasks);
    }

    pub fn compute(&mut self, call: Call) {
        self.launch_kernel(call, Vec::new());
    }

    /// Runs a kernel that ends with an all-reduce in the tensor-parallel group.
    pub fn compute_and_reduce(&mut self, call: Call, bytes: f64) {
        let communicator = self.job.communicators.id(Role::Tensor, self.rank);
        let meeting = communicator.map(|id| self.collective_meeting("allReduce", id, bytes));
        self.launch_kernel(call, meeting.into_iter().collect());
    }

    /// Starts a collective and returns its task, unless the rank would be its only member.
    pub fn start_collective(&mut self, operation: &'static str, role: Role, bytes: f64) -> Option<usize> {
        let communicator = self.job.communicators.id(role, self.rank)?;
        let meeting = self.collective_meeting(operation, communicator, bytes);
        let work = Work::Communication {
            operation,
            communicator,
            bytes: Some(bytes as u64),
            peer: None,
        };
        Some(self.launch(work, 0.0, vec![meeting]))
    }

    /// Runs a collective that later kernels wait for.
    pub fn collective(&mut self, operation: &'static str, role: Role, bytes: f64) {
        let task = self.start_collective(operation, role, bytes);
        self.wait_for(task);
    }

    /// Starts sends and receives among the members of a group, and returns the task of each.
    pub fn start_messages(&mut self, role: Role, messages: &[Message]) -> Vec<usize> {
        let communicators = &self.job.communicators;
        let group = communicators
            .id(role, self.rank)
            .expect("the rank has neighbours");
        let style = self.job.habits.transfer_style;
        if style == TransferStyle::Batched {
            let meetings = messages
                .iter()
                .map(|message| self.message_meeting(message))
                .collect();
            let work = Work::Communication {
                operation: "batchSendRecv",
                communicator: group,
                bytes: None,
                peer: None,
            };
            return vec![self.launch(work, 0.0, meetings); messages.len()];
        }
        let start = |message: &Message| {
            let work = Work::Communication {
                operation: if message.is_send { "send" } else { "receive" },
                communicator: match style {
                    TransferStyle::SingleInPairs => communicators.pair(self.rank, message.peer),
                    _ => group,
                },
                bytes: Some(message.bytes as u64),
                peer: Some(message.peer),
            };
            let meeting = self.message_meeting(message);
            self.launch(work, 0.0, vec![meeting])
        };
        messages.iter().map(start).collect()
    }

    fn launch_kernel(&mut self, call: Call, meetings: Vec<Meeting>) {
        let noise = 1.0 + self.job.machine.noise.kernel * self.random.normal();
        let usual_time = self.job.model.layer_time * call.kernel.cost(call.direction);
        let work = Work::Kernel {
            kernel: call.kernel,
            direction: call.direction,
            tokens: (TOKENS * call.tokens).round() as u32,
        };
        let task = self.launch(work, usual_time * call.work * self.slowness * noise, meetings);
        self.awaited.clear();
        self.awaited.push(task);
    }

    /// As in torch, a communicator's stream first waits for all that the computing stream was given so far.
    fn launch(&mut self, work: Work, computing: f64, meetings: Vec<Meeting>) -> usize {
        let stream = match work {
            Work::Kernel { .. } => COMPUTING_STREAM,
            Work::Communication { communicator, .. } => self.stream_of(communicator),
        };
        let lag = match meetings.len() {
            0 => 0.0,
            _ => self.random.uniform(0.0..self.job.machine.noise.end_spread),
        };
        let index = self.program.tasks.len();
        self.program.tasks.push(Task {
            work,
            stream,
            launch_time: self.launch_time * self.random.uniform(0.85..1.15),
            after: self.awaited.clone(),
            computing,
            meetings,
            lag,
        });
        self.program.streams[stream].push(index);
        self.program.actions.push(Action::Launch);
        index
    }

    fn stream_of(&mut self, communicator: usize) -> usize {
        if let Some(index) = self.stream_owners.iter().position(|&owner| owner == communicator) {
            return index + 1;
        }
        self.stream_owners.push(communicator);
        self.program.streams.push(Vec::new());
        self.stream_owners.len()
    }

    fn collective_meeting(&mut self, operation: &str, id: usize, bytes: f64) -> Meeting {
        let members = &self.job.communicators.all[id].members;
        let rounds = if operation == "allReduce" { 2.0 } else { 1.0 };
        let sent = rounds * bytes * (1.0 - 1.0 / members.len() as f64);
        let mut meeting = self.meeting(Channel::Communicator(id), members, sent);
        match self.conditions.slow_transfers {
            Some(SlowTransfers::Collective {
                communicator,
                index,
                extra_time,
            }) if communicator == id && index == meeting.id.index => meeting.transfer += extra_time,
            Some(SlowTransfers::Communicator { communicator, factor }) if communicator == id => {
                meeting.transfer *= factor;
            }
            _ => {}
        }
        meeting
    }

    fn message_meeting(&mut self, message: &Message) -> Meeting {
        let members = [self.rank.min(message.peer), self.rank.max(message.peer)];
        let (sender, receiver) = if message.is_send {
            (self.rank, message.peer)
        } else {
            (message.peer, self.rank)
        };
        let mut meeting = self.meeting(Channel::Route { sender, receiver }, &members, message.bytes);
        if let Some(SlowTransfers::Link { ends, factor }) = self.conditions.slow_transfers
            && ends == members
        {
            meeting.transfer *= factor;
        }
        meeting
    }

    fn meeting(&mut self, channel: Channel, members: &[usize], sent_bytes: f64) -> Meeting {
        let machine = &self.job.machine;
        let count = self.meeting_counts.entry(channel).or_default();
        let id = MeetingId {
            channel,
            step: self.step,
            index: *count,
        };
        *count += 1;

        let rate = if spans_hosts(members) {
            machine.bytes_per_us_between_hosts
        } else {
            machine.bytes_per_us_in_host
        };
        // All members draw the same noise. Keys below the world size are those of the ranks.
        let world = self.job.layout.world();
        let of_channel = match channel {
            Channel::Communicator(communicator) => self.job.random.keyed(world).keyed(communicator),
            Channel::Route { sender, receiver } => self.job.random.keyed(world + 1 + sender).keyed(receiver),
        };
        let noise = 1.0 + machine.noise.transfer * of_channel.keyed(id.step).keyed(id.index).normal();
        Meeting {
            id,
            member_count: members.len(),
            transfer: (machine.latency + sent_bytes / rate) * noise,
        }
    }
}
