//! What the two ends of a connection say to each other: a line of JSON each time, as srun passes output on by lines.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::capture::{Options, Order, Report};
use crate::doctor::Check;
use crate::hang::Look;
use crate::monitor::{Command, Settings};
use crate::target::{Scope, Trainer};
use crate::tensors::relay;
use crate::timeline::{Provenance, Time};

/// Raised with any change to the types below, or to those in them.
const VERSION: u32 = 3;

/// Each end says something this often, and takes the other for gone when it has heard nothing for the longer time.
pub const BEAT: Duration = Duration::from_secs(2);
pub const SILENCE: Duration = Duration::from_secs(20);

/// Two binaries can work together if this is the same for both.
pub fn identity() -> String {
    format!("npu-trace {} protocol {VERSION}", env!("CARGO_PKG_VERSION"))
}

#[derive(Deserialize, Serialize)]
pub enum Request {
    Beat,
    Time,
    Survey {
        scope: Scope,
        host_name: Option<String>,
    },
    Examine {
        trainers: Vec<Trainer>,
        options: Options,
        capture: bool,
    },
    Look(Vec<Trainer>),
    /// Reports and orders name a trainer by its place in this list.
    Capture {
        trainers: Vec<Trainer>,
        options: Options,
        provenance: Provenance,
        max_bytes: u64,
    },
    Order(usize, Order),
    Monitor(Box<Settings>),
    Steer(Command),
    /// Orders and words name a trainer by its place in this list.
    Tensors(Vec<Trainer>),
    TensorOrder(usize, relay::Order),
}

#[derive(Deserialize, Serialize)]
pub enum Reply {
    Beat,
    Time(Time),
    Trainers {
        identity: (String, String),
        trainers: Vec<Trainer>,
    },
    Checks(Vec<Check>),
    Look(Look),
    Report(usize, Report),
    /// The next bytes of the host's trace, in Base64.
    Data(String),
    Word(usize, relay::Word),
    /// A monitor's message, as its own JSON.
    Message(Box<RawValue>),
    /// The trace is whole, or the monitor has ended.
    Done,
    /// The cause, and on further lines the remedy.
    Error(String),
}

pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}
