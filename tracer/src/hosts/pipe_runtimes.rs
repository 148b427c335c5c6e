//! Spreads the pipes to many hosts over several tables of open files, where one table may not hold them all.

use std::io;

use tokio::runtime::Handle;

use crate::os::{limits, runtime};

/// A child has three pipes. The coordinator may have a temporary file for its host too.
const PIPES_PER_HOST: usize = 3;
/// What a table needs apart from those: the program's own files, and the other ends of the pipes while a child starts.
const SPARE_FILES: usize = 64;
/// Each runtime adds this many files to its own table and to those that are made after it.
const FILES_PER_RUNTIME: usize = 4;

/// The runtimes that own the pipes. Hosts take them in turn.
pub fn for_hosts(count: usize) -> io::Result<Vec<Handle>> {
    let main = runtime::handle()?;
    let room = limits::open_files().saturating_sub(SPARE_FILES);
    let needed = count * PIPES_PER_HOST;
    let fits = |tables: &usize| needed.div_ceil(*tables) + tables * FILES_PER_RUNTIME <= room;
    let Some(tables) = (1..=count).find(fits).filter(|_| needed + count > room) else {
        return Ok(vec![main]);
    };
    // A container may forbid a table of its own. The hosts that do not fit are then named, with the limit to raise.
    let own: io::Result<Vec<Handle>> = (0..tables).map(|_| runtime::with_own_files()).collect();
    Ok(own.unwrap_or(vec![main]))
}
