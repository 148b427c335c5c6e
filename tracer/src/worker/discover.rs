//! The request that finds a host's trainers.

use std::sync::mpsc::Receiver;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{NoCommand, Replies, Request};
use crate::target::{Scope, Trainer, discovery, engines, identity};

/// Finds trainers, and touches none of them.
#[derive(Deserialize, Serialize)]
pub struct Discover {
    scope: Scope,
    /// The name to report, where the host's own is not the one that users know. A pod has its own name, for example.
    host_name: Option<String>,
    /// The texts of the user's files of engines. The worker keeps them for its later requests.
    engine_files: Vec<String>,
}

/// What a host has.
#[derive(Default, Deserialize, Serialize)]
pub struct Discovered {
    pub host_name: String,
    /// With the name, it tells two hosts apart.
    pub boot_id: String,
    pub trainers: Vec<Trainer>,
}

impl Discover {
    pub fn new(scope: Scope, host_name: Option<String>) -> Self {
        Self {
            scope,
            host_name,
            engine_files: engines::user_files(),
        }
    }

    pub fn find(self) -> Result<Discovered> {
        engines::use_files(&self.engine_files)?;
        let host_name = self.host_name.unwrap_or_else(identity::host_name);
        let mut trainers = discovery::find(&self.scope)?;
        for trainer in &mut trainers {
            trainer.rank.host.clone_from(&host_name);
        }
        Ok(Discovered {
            host_name,
            boot_id: identity::boot_id(),
            trainers,
        })
    }
}

impl Request for Discover {
    const NAME: &str = "discover";
    type Command = NoCommand;
    type Reply = Discovered;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<Discovered>) -> Result<()> {
        replies.send(self.find()?);
        Ok(())
    }
}
