//! Draws a job without a fault.

use crate::job::{Habits, Job, Machine, Model, Noise, Recording, TensorStyle, TransferStyle};
use crate::layout::{Communicators, Layout};
use crate::random::Random;

impl Job {
    /// Draws a job of `world` ranks whose capture has about `max_slices` slices at most.
    pub fn draw(world: usize, max_slices: usize, random: &mut Random) -> Self {
        loop {
            let layout = draw_layout(world, random);
            let mut job = Self {
                layout,
                communicators: Communicators::of(&layout),
                model: draw_model(&layout, random),
                habits: draw_habits(random),
                machine: draw_machine(random),
                recording: draw_recording(random),
                steps: random.among(3..=8),
                random: random.fork(),
            };
            if job.shrink_to(max_slices, random) {
                let is_plain = layout.expert == 1 && layout.context == 1;
                job.model.loss_replaces_layer &= is_plain && layout.pipeline > 1 && job.model.layers > 1;
                return job;
            }
        }
    }

    /// Leaves the layout and the habits alone, so that large jobs are as varied as small ones. Returns whether it fits.
    fn shrink_to(&mut self, max_slices: usize, random: &mut Random) -> bool {
        let stages = self.layout.pipeline;
        let min_micro_batches = if self.model.chunks > 1 { 2 * stages } else { stages };
        for _ in 0..60 {
            let per_launch =
                1 + usize::from(self.recording.has_host) + usize::from(self.recording.has_operators);
            if self.layout.world() * self.steps * self.launches_per_step() * per_launch <= max_slices {
                return true;
            }
            match random.below(8) {
                0..3 if self.model.layers > 1 => self.model.layers -= 1,
                3..5 if self.model.micro_batches >= min_micro_batches + stages => {
                    self.model.micro_batches -= stages;
                }
                5..7 if self.steps > 3 => self.steps -= 1,
                7 => self.recording.has_operators = false,
                _ => {}
            }
        }
        false
    }
}

fn draw_layout(world: usize, random: &mut Random) -> Layout {
    loop {
        let tensor = random.pick(&[1, 1, 2, 2, 4, 4, 8]);
        let context = random.pick(&[1, 1, 1, 1, 1, 1, 1, 2, 2, 4]);
        let pipeline = random.pick(&[1, 1, 1, 2, 2, 2, 3, 4, 4, 4, 4, 6, 8]);
        let expert = random.pick(&[1, 1, 1, 1, 1, 1, 1, 1, 2, 4, 8, 16]);
        if world.is_multiple_of(tensor * context * pipeline) && (world / pipeline).is_multiple_of(expert) {
            return Layout {
                tensor,
                context,
                data: world / (tensor * context * pipeline),
                pipeline,
                expert,
                is_data_outermost: random.chance(0.2),
            };
        }
    }
}

fn draw_model(layout: &Layout, random: &mut Random) -> Model {
    let stages = layout.pipeline;
    let chunks = if stages > 1 {
        random.pick(&[1, 1, 2, 2, 3])
    } else {
        1
    };
    Model {
        micro_batches: match chunks {
            1 => random.among(stages..=3 * stages),
            _ => stages * random.among(2..=3),
        },
        chunks,
        layers: random.among(2..=6usize).div_ceil(chunks),
        layer_time: random.uniform(3_000.0..12_000.0),
        loss_share: random.uniform(0.003..0.015),
        loss_replaces_layer: random.chance(0.25),
        gradient_bytes_per_layer: (random.among(4..=32) << 23) as f64,
    }
}

fn draw_habits(random: &mut Random) -> Habits {
    use TensorStyle::{AllReduce, KnownFused, SequenceParallel, UnknownFused, UnknownKernel};
    use TransferStyle::{Batched, Single, SingleInPairs};

    let transfer_style = random.pick(&[Batched, Batched, Single, SingleInPairs]);
    Habits {
        tensor_style: match random.below(10) {
            0..3 => AllReduce,
            3..6 => SequenceParallel,
            6..8 => KnownFused,
            8 => UnknownFused,
            _ => UnknownKernel,
        },
        transfer_style,
        overlaps_transfers: transfer_style != Batched && random.chance(0.5),
        synchronises_batches: transfer_style == Batched && random.chance(0.5),
        overlaps_gradients: random.chance(0.6),
        shards_optimizer: random.chance(0.5),
        ties_embeddings: random.chance(0.4),
        broadcasts_data: random.chance(0.5),
    }
}

fn draw_machine(random: &mut Random) -> Machine {
    let bytes_per_us_in_host = random.uniform(80e3..200e3);
    Machine {
        launch_time: random.uniform(12.0..50.0),
        loading_time: random.uniform(40.0..200.0),
        collection_time: random.uniform(100.0..400.0),
        queue_depth: random.pick(&[16, 64, 256, 1024]),
        start_delay: random.uniform(1.0..4.0),
        latency: random.uniform(10.0..40.0),
        bytes_per_us_in_host,
        bytes_per_us_between_hosts: bytes_per_us_in_host / random.uniform(2.0..6.0),
        noise: Noise {
            kernel: random.uniform(0.01..0.04),
            transfer: random.uniform(0.02..0.06),
            rank: random.uniform(0.002..0.012),
            step: random.uniform(0.002..0.01),
            routing: random.uniform(0.005..0.03),
            end_spread: random.uniform(3.0..40.0),
        },
    }
}

fn draw_recording(random: &mut Random) -> Recording {
    let has_host = random.chance(0.7);
    Recording {
        has_host,
        has_operators: has_host && random.chance(0.5),
        has_metadata: random.chance(0.5),
        has_shapes: random.chance(0.5),
        has_sizes: random.chance(0.85),
        has_sequence_numbers: random.chance(0.7),
        has_peers: random.chance(0.5),
    }
}
