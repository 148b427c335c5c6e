//! The device side: the agent in the job, and the MSPTI records that it passes on.

mod channel;
mod client;
mod decode;
mod exit;
mod handshake;
mod image;
mod inject;
mod packing;
mod records;
mod replies;
mod ring;

pub use self::client::{Activities, Agent, start_python};
pub use self::decode::Decoder;
pub use self::inject::check_can_load_agent;
pub use self::packing::RecordPacker;
pub use self::records::{RawRecord, Records};
pub use self::replies::{AgentEvent, CHECK_INSTALL, GIL_ADVICE};
