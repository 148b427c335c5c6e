//! The worker: all that one host does on request.
//!
//! Each kind of work is a [`Request`]. On this host it runs in this process. On another host it runs in
//! `npu-trace serve`, which [`server`] implements and which speaks the [`protocol`].

pub mod capture;
mod chunks;
pub mod discover;
pub mod doctor;
pub mod hang;
pub mod kept_trace;
pub mod logs;
mod memory_watcher;
pub mod monitor;
pub mod protocol;
mod rank_captures;
mod request;
pub mod server;
mod shared_streams;
pub mod tensors;
pub mod watch;

pub use self::request::{ForRank, NoCommand, Replies, Request};
