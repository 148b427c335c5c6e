//! Megatron's training loop on one rank: the schedule's passes, the gradients and the update.

use std::collections::VecDeque;

use crate::conditions::{Activity, Batch, Conditions};
use crate::job::Job;
use crate::kernels::{self, ACTIVATION_BYTES, Kernel, TOKENS};
use crate::launcher::{Call, Launcher, Message};
use crate::layer::Layer;
use crate::layout::{Place, Role};
use crate::program::Program;
use crate::schedule::{Direction, Item, Pass, Transfer, schedule};

const SCALAR_BYTES: f64 = 4.0;

struct Trainer<'a> {
    job: &'a Job,
    conditions: &'a Conditions,
    rank: usize,
    place: Place,
    launcher: Launcher<'a>,
    step: usize,
    forward_count: usize,
    /// By direction, the receives that no pass has yet waited for.
    inputs: [VecDeque<usize>; 2],
    /// The sends and the gradient buckets that only the update waits for.
    unfinished: Vec<usize>,
}

/// The program of a rank. Step 0 is not recorded.
pub fn program(job: &Job, conditions: &Conditions, rank: usize) -> Program {
    let mut trainer = Trainer {
        job,
        conditions,
        rank,
        place: job.layout.place(rank),
        launcher: Launcher::new(job, conditions, rank),
        step: 0,
        forward_count: 0,
        inputs: Default::default(),
        unfinished: Vec::new(),
    };
    let items = schedule(job, trainer.place.stage);
    for step in 0..=job.steps {
        trainer.run_step(step, &items);
    }
    trainer.launcher.finish()
}

/// Whether a rank fetches batches from a data loader. The first stage needs tokens, and the last one labels.
pub fn loads_data(job: &Job, place: Place) -> bool {
    let is_end = place.stage == 0 || place.stage + 1 == job.layout.pipeline;
    is_end && (place.tensor == 0 || !job.habits.broadcasts_data)
}

impl Trainer<'_> {
    fn run_step(&mut self, step: usize, items: &[Item]) {
        self.step = step;
        self.forward_count = 0;
        self.launcher.begin_step(step);
        for item in items {
            match item {
                Item::Pass(pass) => self.run_pass(pass),
                Item::Exchange(transfers) => self.exchange(transfers),
            }
        }
        self.finish_gradients();
        self.update();
        self.launcher.end_step();
    }

    fn run_pass(&mut self, pass: &Pass) {
        if pass.has_input() {
            self.launcher
                .wait_for(self.inputs[pass.direction as usize].pop_front());
        }
        let layer = Layer {
            job: self.job,
            conditions: self.conditions,
            rank: self.rank,
            direction: pass.direction,
            batch: self.batch(pass),
            expert_tokens: self.expert_tokens(pass),
        };
        let layer_count = self.layers_per_chunk() - usize::from(self.loses_layer(pass));
        match pass.direction {
            Direction::Forward => {
                self.prepare_forward(pass);
                self.embedding(pass);
                for _ in 0..layer_count {
                    layer.run(&mut self.launcher);
                }
                self.loss(pass, [kernels::LOGITS, kernels::CROSS_ENTROPY]);
            }
            Direction::Backward => {
                self.loss(pass, [kernels::CROSS_ENTROPY, kernels::LOGITS]);
                if self.loses_layer(pass) {
                    self.start_buckets(pass);
                }
                for _ in 0..layer_count {
                    layer.run(&mut self.launcher);
                    self.start_buckets(pass);
                }
                self.embedding(pass);
            }
        }
    }

    /// What the host does before a forward pass.
    fn prepare_forward(&mut self, pass: &Pass) {
        let machine = &self.job.machine;
        let needs_batch = pass.is_first_chunk || pass.is_last_chunk;
        let mut loading = machine.loading_time;
        for stall in &self.conditions.stalls {
            let is_due = stall.rank == self.rank
                && stall.step.is_none_or(|step| step == self.step)
                && stall
                    .pass
                    .map_or(needs_batch, |index| index == self.forward_count);
            match stall.activity {
                _ if !is_due => {}
                Activity::Loading => loading += stall.time,
                activity => self.launcher.pause(activity, stall.time),
            }
        }
        if self.launcher.random().chance(0.02) {
            self.launcher.pause(Activity::Collecting, machine.collection_time);
        }
        if needs_batch && loads_data(self.job, self.place) {
            self.launcher.pause(Activity::Loading, loading);
        }
        if needs_batch && self.job.habits.broadcasts_data {
            self.launcher.collective("broadcast", Role::Tensor, 8.0 * TOKENS);
        }
        self.forward_count += 1;
    }

    fn embedding(&mut self, pass: &Pass) {
        if pass.is_first_chunk {
            self.compute_on_batch(kernels::EMBEDDING, pass, 1.0);
        }
    }

    fn loss(&mut self, pass: &Pass, kernels: [Kernel; 2]) {
        if !pass.is_last_chunk {
            return;
        }
        let model = &self.job.model;
        let layers_worth = if model.loss_replaces_layer {
            1.0
        } else {
            model.loss_share * (model.layers * model.chunks) as f64
        };
        for kernel in kernels {
            self.compute_on_batch(kernel, pass, layers_worth + self.conditions.extra_loss);
        }
    }

    fn compute_on_batch(&mut self, kernel: Kernel, pass: &Pass, work: f64) {
        let tokens = self.batch(pass).tokens;
        self.launcher.compute(Call {
            kernel,
            direction: pass.direction,
            work: work * tokens,
            tokens,
        });
    }

    fn exchange(&mut self, transfers: &[Transfer]) {
        let communicators = &self.job.communicators;
        let id = communicators
            .id(Role::Pipeline, self.rank)
            .expect("there are stages");
        let message = |transfer: &Transfer| Message {
            is_send: transfer.is_send,
            peer: communicators.all[id].neighbour(self.rank, transfer.distance()),
            bytes: ACTIVATION_BYTES * self.batch(&transfer.pass).tokens / self.job.layout.tensor as f64,
        };
        let messages: Vec<Message> = transfers.iter().map(message).collect();
        let tasks = self.launcher.start_messages(Role::Pipeline, &messages);
        for (transfer, task) in transfers.iter().zip(tasks) {
            if !self.job.habits.overlaps_transfers {
                self.launcher.wait_for([task]);
            } else if transfer.is_send {
                self.unfinished.push(task);
            } else {
                self.inputs[transfer.pass.direction as usize].push_back(task);
            }
        }
        if self.job.habits.synchronises_batches {
            self.launcher.synchronise();
        }
    }

    /// A layer's gradients are complete after its backward pass of the last micro-batch.
    fn start_buckets(&mut self, pass: &Pass) {
        if self.job.habits.overlaps_gradients && pass.micro_batch + 1 == self.job.model.micro_batches {
            self.start_reducing(1);
        }
    }

    fn start_reducing(&mut self, layers: usize) {
        let operation = if self.job.habits.shards_optimizer {
            "reduceScatter"
        } else {
            "allReduce"
        };
        for role in [Role::Data, Role::ExpertData] {
            let task = self
                .launcher
                .start_collective(operation, role, self.parameter_bytes(layers));
            self.unfinished.extend(task);
        }
    }

    fn finish_gradients(&mut self) {
        if !self.job.habits.overlaps_gradients {
            self.start_reducing(self.layers_per_stage());
        }
        self.launcher.wait_for(self.unfinished.drain(..));
        if self.job.habits.ties_embeddings {
            self.launcher
                .collective("allReduce", Role::Embedding, 1.5 * ACTIVATION_BYTES);
        }
    }

    fn update(&mut self) {
        let is_sharded = self.job.habits.shards_optimizer;
        let layers = self.layers_per_stage();
        let work = layers as f64 * (1.0 + self.conditions.extra_traffic);
        let on_parameters = |kernel| Call {
            kernel,
            direction: Direction::Forward,
            work,
            tokens: layers as f64,
        };
        self.launcher.compute(on_parameters(kernels::GRADIENT_NORM));
        let holds_whole_model = self.job.communicators.id(Role::Model, self.rank).is_none();
        let norm_group = if is_sharded || holds_whole_model {
            Role::World
        } else {
            Role::Model
        };
        self.launcher.collective("allReduce", norm_group, SCALAR_BYTES);
        // The host reads the norm, to clip the gradients.
        self.launcher.synchronise();
        self.launcher.compute(on_parameters(kernels::OPTIMIZER));
        if is_sharded {
            for role in [Role::Data, Role::ExpertData] {
                self.launcher
                    .collective("allGather", role, self.parameter_bytes(layers));
            }
        }
        if self.place.stage + 1 == self.job.layout.pipeline {
            // The loss is averaged for the log.
            self.launcher
                .collective("allReduce", Role::Data, 2.0 * SCALAR_BYTES);
        }
    }

    fn layers_per_chunk(&self) -> usize {
        self.job.model.layers + self.conditions.extra_layers.get(&self.place.stage).unwrap_or(&0)
    }

    fn layers_per_stage(&self) -> usize {
        self.layers_per_chunk() * self.job.model.chunks
    }

    fn loses_layer(&self, pass: &Pass) -> bool {
        pass.is_last_chunk && self.job.model.loss_replaces_layer
    }

    fn parameter_bytes(&self, layers: usize) -> f64 {
        self.job.model.gradient_bytes_per_layer * layers as f64 * (1.0 + self.conditions.extra_traffic)
    }

    fn batch(&self, pass: &Pass) -> Batch {
        self.conditions
            .batch(self.step, self.place.replica, pass.micro_batch)
    }

    /// The members of an expert group share out the tokens of all their micro-batches.
    fn expert_tokens(&self, pass: &Pass) -> f64 {
        let members = self.job.communicators.members(Role::Expert, self.rank);
        let tokens_of = |&member: &usize| {
            let replica = self.job.layout.place(member).replica;
            self.conditions.batch(self.step, replica, pass.micro_batch).tokens
        };
        let mean = members.iter().map(tokens_of).sum::<f64>() / members.len().max(1) as f64;
        mean * self.conditions.expert_loads.get(&self.rank).unwrap_or(&1.0)
    }
}
