//! The soft limits on open files and threads.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// A descriptor for each probe, or for each of a thousand ranks, is more than a process may have by default.
pub fn allow_many_files() {
    raise(Resource::RLIMIT_NOFILE);
}

/// How many files may be open now.
pub fn open_files() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(limit, _)| limit.try_into().unwrap_or(usize::MAX))
}

/// Login nodes often allow a user 4,096 threads and processes by default.
pub fn allow_many_threads() {
    raise(Resource::RLIMIT_NPROC);
}

/// Raises the soft limit to the hard one. A failure shows later, when the limit is reached.
fn raise(resource: Resource) {
    if let Ok((_, hard_limit)) = getrlimit(resource) {
        let _ = setrlimit(resource, hard_limit, hard_limit);
    }
}
