//! What the job's training loop is doing, read from its Python's memory. The job runs no code of ours for it.
//!
//! Probes see torch's optimizers and backward passes. They cannot see that DeepSpeed has skipped a step, or that the
//! job is evaluating or saving, nor tell one optimizer from another.

mod evaluation_and_checkpoints;
mod optimizers;
mod reader;

pub use self::reader::TrainingLoop;
