//! The limit on open files.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A descriptor for each probe, or for each of a thousand ranks, is more than a process may have by default.
pub fn allow_many_files() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}
