//! The order of a stage's passes and transfers in Megatron's two pipeline schedules.

use crate::job::Job;

/// The direction of a pass, and of the tensors that it sends and receives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Forward,
    Backward,
}

/// One micro-batch's way through one chunk of the model, in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub direction: Direction,
    pub micro_batch: usize,
    /// The chunk is the model's first, which has the embedding.
    pub is_first_chunk: bool,
    /// The chunk is the model's last, which has the loss.
    pub is_last_chunk: bool,
}

/// The send of a pass's output, or the receive of its input.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub is_send: bool,
    pub pass: Pass,
}

/// One entry of a stage's schedule.
pub enum Item {
    Pass(Pass),
    /// The transfers that one call starts.
    Exchange(Vec<Transfer>),
}

struct Schedule<'a> {
    job: &'a Job,
    stage: usize,
    /// The number of passes in each direction.
    total: usize,
    items: Vec<Item>,
}

/// One step of a stage.
pub fn schedule(job: &Job, stage: usize) -> Vec<Item> {
    let mut schedule = Schedule {
        job,
        stage,
        total: job.model.micro_batches * job.model.chunks,
        items: Vec::new(),
    };
    match job.model.chunks {
        1 => schedule.one_forward_one_backward(),
        _ => schedule.interleaved(),
    }
    schedule.items
}

impl Schedule<'_> {
    fn one_forward_one_backward(&mut self) {
        use Direction::{Backward, Forward};

        let warm_up = self.job.layout.pipeline - 1 - self.stage;
        let steady = self.total - warm_up;
        for index in 0..warm_up {
            self.exchange(&[self.receive(Forward, index)]);
            self.run(Forward, index);
            self.exchange(&[self.send(Forward, index)]);
        }
        self.exchange(&[self.receive(Forward, warm_up)]);
        for index in 0..steady {
            self.run(Forward, warm_up + index);
            self.exchange(&[self.send(Forward, warm_up + index), self.receive(Backward, index)]);
            self.run(Backward, index);
            self.exchange(&[
                self.send(Backward, index),
                self.receive(Forward, warm_up + index + 1),
            ]);
        }
        for index in steady..self.total {
            self.exchange(&[self.receive(Backward, index)]);
            self.run(Backward, index);
            self.exchange(&[self.send(Backward, index)]);
        }
    }

    /// Needs at least two micro-batches for each stage, so that every stage has a steady part.
    fn interleaved(&mut self) {
        use Direction::{Backward, Forward};

        let stages = self.job.layout.pipeline;
        let warm_up = 2 * (stages - 1 - self.stage) + (self.job.model.chunks - 1) * stages;
        let steady = self.total - warm_up;
        self.exchange(&[self.receive(Forward, 0)]);
        for index in 0..warm_up {
            self.run(Forward, index);
            let first_gradient = self.receive(Backward, 0).filter(|_| index + 1 == warm_up);
            let [send, receive] = self.hand_over(Forward, index);
            self.exchange(&[send, receive, first_gradient]);
        }
        for index in 0..steady {
            let forward = self.hand_over(Forward, warm_up + index);
            let backward = self.hand_over(Backward, index);
            self.run(Forward, warm_up + index);
            if self.job.habits.overlaps_transfers {
                self.exchange(&forward);
                self.run(Backward, index);
                self.exchange(&backward);
            } else {
                self.run(Backward, index);
                self.exchange(&[forward, backward].concat());
            }
        }
        for index in steady..self.total {
            self.run(Backward, index);
            self.exchange(&self.hand_over(Backward, index));
        }
    }

    /// The pass with this index among those of its direction. Micro-batches go through a chunk in rounds.
    fn pass(&self, direction: Direction, index: usize) -> Pass {
        let stages = self.job.layout.pipeline;
        let chunks = self.job.model.chunks;
        let turn = index / stages % chunks;
        let chunk = match direction {
            Direction::Forward => turn,
            Direction::Backward => chunks - 1 - turn,
        };
        Pass {
            direction,
            micro_batch: index / (stages * chunks) * stages + index % stages,
            is_first_chunk: self.stage == 0 && chunk == 0,
            is_last_chunk: self.stage + 1 == stages && chunk + 1 == chunks,
        }
    }

    fn run(&mut self, direction: Direction, index: usize) {
        self.items.push(Item::Pass(self.pass(direction, index)));
    }

    fn send(&self, direction: Direction, index: usize) -> Option<Transfer> {
        let pass = self.pass(direction, index);
        let is_end = match direction {
            Direction::Forward => pass.is_last_chunk,
            Direction::Backward => pass.is_first_chunk,
        };
        (!is_end).then_some(Transfer { is_send: true, pass })
    }

    fn receive(&self, direction: Direction, index: usize) -> Option<Transfer> {
        let pass = self.pass(direction, index);
        (index < self.total && pass.has_input()).then_some(Transfer { is_send: false, pass })
    }

    /// Sends a pass's output, and receives the input of the next pass in the same direction.
    fn hand_over(&self, direction: Direction, index: usize) -> [Option<Transfer>; 2] {
        [self.send(direction, index), self.receive(direction, index + 1)]
    }

    fn exchange(&mut self, transfers: &[Option<Transfer>]) {
        let mut transfers: Vec<Transfer> = transfers.iter().flatten().copied().collect();
        // Even stages send first and odd ones receive first, so that single transfers do not wait in a circle.
        let sends_first = self.stage.is_multiple_of(2);
        transfers.sort_by_key(|transfer| (transfer.pass.direction as u8, transfer.is_send != sends_first));
        if !transfers.is_empty() {
            self.items.push(Item::Exchange(transfers));
        }
    }
}

impl Pass {
    /// Whether another stage sends this pass its input.
    pub fn has_input(&self) -> bool {
        match self.direction {
            Direction::Forward => !self.is_first_chunk,
            Direction::Backward => !self.is_last_chunk,
        }
    }
}

impl Transfer {
    /// How many stages after this one the other end is.
    pub fn distance(&self) -> isize {
        if self.is_send == (self.pass.direction == Direction::Forward) {
            1
        } else {
            -1
        }
    }
}
