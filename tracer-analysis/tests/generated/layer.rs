//! One pass through one layer of a transformer, with its tensor, context and expert parallelism.

use crate::conditions::{Batch, Conditions};
use crate::job::{Job, TensorStyle};
use crate::kernels::{self, ACTIVATION_BYTES, Kernel};
use crate::launcher::{Call, Launcher, Message};
use crate::layout::Role;
use crate::schedule::Direction;

/// A layer, and the micro-batch that goes through it.
pub struct Layer<'a> {
    pub job: &'a Job,
    pub conditions: &'a Conditions,
    pub rank: usize,
    pub direction: Direction,
    pub batch: Batch,
    /// The factor on the usual number of tokens that come to this rank's experts.
    pub expert_tokens: f64,
}

impl Layer<'_> {
    pub fn run(&self, launcher: &mut Launcher) {
        let norm = self.call(kernels::NORM, self.batch.tokens);
        match self.direction {
            Direction::Forward => {
                launcher.compute(norm);
                self.attention_block(launcher);
                self.feed_forward_block(launcher);
            }
            Direction::Backward => {
                self.feed_forward_block(launcher);
                self.attention_block(launcher);
                launcher.compute(norm);
            }
        }
    }

    fn attention_block(&self, launcher: &mut Launcher) {
        let [first, last] = self.in_order(kernels::QUERY_KEY_VALUE, kernels::PROJECTION);
        self.open_block(first, launcher);
        self.ring_attention(launcher);
        self.close_block(last, launcher);
    }

    fn feed_forward_block(&self, launcher: &mut Launcher) {
        if self.job.layout.expert > 1 {
            return self.experts(launcher);
        }
        let [first, last] = self.in_order(kernels::UP, kernels::DOWN);
        self.open_block(first, launcher);
        launcher.compute(self.call(kernels::ACTIVATION, self.batch.tokens));
        self.close_block(last, launcher);
    }

    fn open_block(&self, product: Kernel, launcher: &mut Launcher) {
        if self.job.habits.tensor_style == TensorStyle::SequenceParallel {
            launcher.collective("allGather", Role::Tensor, self.bytes(self.batch.tokens));
        }
        launcher.compute(self.call(product, self.batch.tokens));
    }

    fn close_block(&self, product: Kernel, launcher: &mut Launcher) {
        let tokens = self.batch.tokens;
        let bytes = self.bytes(tokens);
        match self.job.habits.tensor_style {
            _ if self.job.layout.tensor == 1 => launcher.compute(self.call(product, tokens)),
            TensorStyle::AllReduce => {
                launcher.compute(self.call(product, tokens));
                launcher.collective("allReduce", Role::Tensor, bytes);
            }
            TensorStyle::SequenceParallel => {
                launcher.compute(self.call(product, tokens));
                launcher.collective("reduceScatter", Role::Tensor, bytes);
            }
            // A fused kernel sends most of its result while it still computes.
            style @ (TensorStyle::KnownFused | TensorStyle::UnknownFused) => {
                let fused = product.fused(style == TensorStyle::KnownFused);
                launcher.compute_and_reduce(self.call(fused, tokens), bytes / 4.0);
            }
            TensorStyle::UnknownKernel => {
                launcher.compute(self.call(product, tokens));
                launcher.compute_and_reduce(self.call(kernels::UNKNOWN_EXCHANGE, tokens), bytes);
            }
        }
    }

    /// Keys and values go round the context-parallel ring, while attention works on those that have come.
    fn ring_attention(&self, launcher: &mut Launcher) {
        let size = self.job.layout.context;
        let part = Call {
            tokens: self.batch.tokens,
            ..self.call(kernels::ATTENTION, self.batch.attention / size as f64)
        };
        if let Some(id) = self.job.communicators.id(Role::Context, self.rank) {
            let ring = &self.job.communicators.all[id];
            let sends_first = ring.number_of(self.rank).is_multiple_of(2);
            let messages = [sends_first, !sends_first].map(|is_send| Message {
                is_send,
                peer: ring.neighbour(self.rank, if is_send { 1 } else { -1 }),
                bytes: self.bytes(self.batch.tokens) / (2 * self.job.layout.tensor) as f64,
            });
            for _ in 1..size {
                let tasks = launcher.start_messages(Role::Context, &messages);
                launcher.compute(part);
                launcher.wait_for(tasks);
            }
        }
        launcher.compute(part);
    }

    /// An all-to-all lasts as long as its busiest member needs, to send or to receive.
    fn experts(&self, launcher: &mut Launcher) {
        let routing = 1.0 + self.job.machine.noise.routing * launcher.random().normal();
        let tokens = self.expert_tokens * routing;
        let bytes = self.bytes(tokens.max(self.batch.tokens)) / self.job.layout.tensor as f64;
        let router = self.call(kernels::ROUTER, self.batch.tokens);
        let [first, last] = self.in_order(kernels::EXPERT_UP, kernels::EXPERT_DOWN);
        if self.direction == Direction::Forward {
            launcher.compute(router);
        }
        launcher.collective("alltoallv", Role::Expert, bytes);
        for kernel in [first, kernels::ACTIVATION, last] {
            launcher.compute(self.call(kernel, tokens));
        }
        launcher.collective("alltoallv", Role::Expert, bytes);
        if self.direction == Direction::Backward {
            launcher.compute(router);
        }
    }

    fn in_order(&self, earlier: Kernel, later: Kernel) -> [Kernel; 2] {
        match self.direction {
            Direction::Forward => [earlier, later],
            Direction::Backward => [later, earlier],
        }
    }

    fn call(&self, kernel: Kernel, tokens: f64) -> Call {
        Call {
            kernel,
            direction: self.direction,
            work: tokens * (1.0 + self.conditions.extra_computing),
            tokens,
        }
    }

    fn bytes(&self, tokens: f64) -> f64 {
        ACTIVATION_BYTES * tokens * (1.0 + self.conditions.extra_traffic)
    }
}
