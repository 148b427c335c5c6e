//! Runs the programs of all ranks: hosts launch ahead, streams work in order, and meetings end when all have come.
//!
//! Nothing competes for a resource, so each time follows from earlier ones, and the ranks need no common event queue.
//! A rank runs until it needs a meeting that is not over, and goes on when that is.

use foldhash::HashMap;

use crate::conditions::Activity;
use crate::job::Machine;
use crate::program::{Action, MeetingId, Program};

/// A start and an end.
#[derive(Clone, Copy, Default)]
pub struct Interval {
    pub start: f64,
    pub end: f64,
}

/// When one rank did what.
pub struct Timeline {
    pub program: Program,
    /// The host's call for each task.
    pub launches: Vec<Interval>,
    /// Each task on the device.
    pub runs: Vec<Interval>,
    pub steps: Vec<Step>,
}

/// One step on a host.
#[derive(Default)]
pub struct Step {
    pub interval: Interval,
    /// The indices of the tasks that it launched.
    pub tasks: std::ops::Range<usize>,
    pub pauses: Vec<Pause>,
}

/// A time in which the host launched nothing.
pub struct Pause {
    pub activity: Activity,
    pub interval: Interval,
}

struct RankState {
    timeline: Timeline,
    host_time: f64,
    next_action: usize,
    step: Step,
    streams: Vec<StreamState>,
    has_ended: Vec<bool>,
    ended_count: usize,
    latest_end: f64,
}

#[derive(Clone, Default)]
struct StreamState {
    launched_count: usize,
    ended_count: usize,
    /// How many meetings the running task still waits for. It is 0 if no task runs.
    open_meetings: usize,
    free_at: f64,
}

/// A meeting to which not all members have come.
#[derive(Default)]
struct OpenMeeting {
    members: Vec<Member>,
    last_arrival: f64,
    transfer: f64,
}

#[derive(Clone, Copy)]
struct Member {
    rank: usize,
    task: usize,
}

struct Simulation<'a> {
    machine: &'a Machine,
    ranks: Vec<RankState>,
    meetings: HashMap<MeetingId, OpenMeeting>,
    runnable: Vec<usize>,
}

/// Returns the timeline of each rank. Panics if the ranks wait for each other for ever.
pub fn simulate(programs: Vec<Program>, machine: &Machine) -> Vec<Timeline> {
    let mut simulation = Simulation {
        machine,
        runnable: (0..programs.len()).collect(),
        ranks: programs.into_iter().map(RankState::new).collect(),
        meetings: HashMap::default(),
    };
    while let Some(rank) = simulation.runnable.pop() {
        simulation.advance(rank);
    }
    for (rank, state) in simulation.ranks.iter().enumerate() {
        let action_count = state.timeline.program.actions.len();
        assert_eq!(state.next_action, action_count, "rank {rank} waits for ever");
    }
    simulation.ranks.into_iter().map(|state| state.timeline).collect()
}

impl Simulation<'_> {
    fn advance(&mut self, rank: usize) {
        let mut has_moved = true;
        while has_moved {
            has_moved = false;
            while self.ranks[rank].try_action(self.machine).is_some() {}
            for stream in 0..self.ranks[rank].streams.len() {
                while let Some(task) = self.ranks[rank].try_start(stream, self.machine) {
                    self.join_meetings(Member { rank, task });
                    has_moved = true;
                }
            }
        }
    }

    fn join_meetings(&mut self, member: Member) {
        let arrival = self.ranks[member.rank].timeline.runs[member.task].end;
        let count = self.ranks[member.rank].timeline.program.tasks[member.task]
            .meetings
            .len();
        if count == 0 {
            self.ranks[member.rank].end_task(member.task);
        }
        for index in 0..count {
            let meeting = self.ranks[member.rank].timeline.program.tasks[member.task].meetings[index];
            let open = self.meetings.entry(meeting.id).or_default();
            open.members.push(member);
            open.last_arrival = open.last_arrival.max(arrival);
            open.transfer = open.transfer.max(meeting.transfer);
            if open.members.len() == meeting.member_count {
                let end = open.last_arrival + open.transfer;
                for Member { rank, task } in std::mem::take(&mut open.members) {
                    self.ranks[rank].leave_meeting(task, end);
                    if rank != member.rank {
                        self.runnable.push(rank);
                    }
                }
                self.meetings.remove(&meeting.id);
            }
        }
    }
}

impl RankState {
    fn new(program: Program) -> Self {
        Self {
            host_time: 0.0,
            next_action: 0,
            step: Step::default(),
            streams: vec![StreamState::default(); program.streams.len()],
            has_ended: vec![false; program.tasks.len()],
            ended_count: 0,
            latest_end: 0.0,
            timeline: Timeline {
                launches: Vec::with_capacity(program.tasks.len()),
                runs: vec![Interval::default(); program.tasks.len()],
                steps: Vec::new(),
                program,
            },
        }
    }

    /// Does the host's next action. Returns `None` if there is none, or if it waits for a task that has not ended.
    fn try_action(&mut self, machine: &Machine) -> Option<()> {
        let launched_count = self.timeline.launches.len();
        match *self.timeline.program.actions.get(self.next_action)? {
            Action::Launch => self.try_launch(machine)?,
            Action::Pause(activity, time) => self.pause_until(activity, self.host_time + time),
            Action::Synchronise if self.ended_count < launched_count => return None,
            Action::Synchronise => {
                let end = self.host_time.max(self.latest_end) + machine.start_delay;
                self.pause_until(Activity::Synchronising, end);
            }
            Action::EndStep => {
                self.step.interval.end = self.host_time;
                self.step.tasks.end = launched_count;
                self.timeline.steps.push(std::mem::take(&mut self.step));
                self.step.interval.start = self.host_time;
                self.step.tasks.start = launched_count;
            }
        }
        self.next_action += 1;
        Some(())
    }

    fn try_launch(&mut self, machine: &Machine) -> Option<()> {
        let program = &self.timeline.program;
        let task = &program.tasks[self.timeline.launches.len()];
        let stream = &mut self.streams[task.stream];
        let mut end = self.host_time + task.launch_time;
        if let Some(position) = stream.launched_count.checked_sub(machine.queue_depth) {
            if position >= stream.ended_count {
                return None;
            }
            end = end.max(self.timeline.runs[program.streams[task.stream][position]].end);
        }
        stream.launched_count += 1;
        self.timeline.launches.push(Interval {
            start: self.host_time,
            end,
        });
        self.host_time = end;
        Some(())
    }

    fn pause_until(&mut self, activity: Activity, end: f64) {
        let interval = Interval {
            start: self.host_time,
            end,
        };
        self.step.pauses.push(Pause { activity, interval });
        self.host_time = end;
    }

    /// Starts a stream's next task if it can, and returns it. Until the task ends, its end is that of its computing.
    fn try_start(&mut self, stream_index: usize, machine: &Machine) -> Option<usize> {
        let stream = &mut self.streams[stream_index];
        if stream.open_meetings > 0 || stream.ended_count == stream.launched_count {
            return None;
        }
        let index = self.timeline.program.streams[stream_index][stream.ended_count];
        let task = &self.timeline.program.tasks[index];
        let mut ready = stream.free_at.max(self.timeline.launches[index].end);
        for &earlier in &task.after {
            if !self.has_ended[earlier] {
                return None;
            }
            ready = ready.max(self.timeline.runs[earlier].end);
        }
        let start = ready + machine.start_delay;
        stream.open_meetings = task.meetings.len();
        self.timeline.runs[index] = Interval {
            start,
            end: start + task.computing,
        };
        Some(index)
    }

    fn leave_meeting(&mut self, task: usize, end: f64) {
        let run = &mut self.timeline.runs[task];
        run.end = run.end.max(end);
        let stream = &mut self.streams[self.timeline.program.tasks[task].stream];
        stream.open_meetings -= 1;
        if stream.open_meetings == 0 {
            self.end_task(task);
        }
    }

    fn end_task(&mut self, index: usize) {
        let task = &self.timeline.program.tasks[index];
        let run = &mut self.timeline.runs[index];
        run.end += task.lag;
        let stream = &mut self.streams[task.stream];
        stream.ended_count += 1;
        stream.free_at = run.end;
        self.has_ended[index] = true;
        self.ended_count += 1;
        self.latest_end = self.latest_end.max(run.end);
    }
}
