//! `npu-trace manifest`

use crate::fleet;

#[derive(clap::Args)]
pub struct Args {
    /// Its pods also run `monitor --all`, with the node's /usr/bin/npu-trace
    #[arg(long)]
    monitor: bool,
}

impl Args {
    pub fn manifest(&self) -> String {
        fleet::manifest(self.monitor)
    }
}
