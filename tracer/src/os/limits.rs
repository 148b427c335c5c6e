//! The soft limits on open files and threads.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A descriptor for each probe, or for each of a thousand ranks, is more than a process may have by default.
pub fn allow_many_files() {
    raise(Resource::RLIMIT_NOFILE);
}

/// Login nodes often allow a user 4,096 threads and processes by default.
pub fn allow_many_threads() {
    raise(Resource::RLIMIT_NPROC);
}

fn raise(resource: Resource) {
    let _ = getrlimit(resource).and_then(|(_, most)| setrlimit(resource, most, most));
}
