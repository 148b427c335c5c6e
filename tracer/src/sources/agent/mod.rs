//! The device side: the agent in the job, and the MSPTI records that it passes on.

mod channel;
mod client;
mod decode;
mod exit;
mod handshake;
mod image;
mod inject;
mod replies;
mod ring;

pub use self::client::{Activities, Agent, start_python};
pub use self::inject::check_circumstances;
pub use self::replies::{AgentEvent, CHECK_INSTALL, GIL_REMEDY};
