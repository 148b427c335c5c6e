//! The agent's library, which is embedded in this binary, and the sealed memory files that go to the job.

use std::fs::File;
use std::io::{self, Write};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
// nix's `memfd_create` calls a function that glibc has only since 2.27.
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent.so"));

/// Tells this build of the agent from any other: FNV-1a of the library.
pub fn build_id() -> u64 {
    LIBRARY.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}

fn file_name() -> String {
    format!("npu-trace-agent-{:016x}", build_id())
}

/// How this build shows in the maps of a job in which it is resident.
pub fn mapped_name() -> String {
    format!("memfd:{}", file_name())
}

/// A new, read-only memory file that holds the agent's library.
pub fn library() -> io::Result<File> {
    let mut file = memory_file(&file_name())?;
    file.write_all(LIBRARY)?;
    seal(&file, SealFlag::F_SEAL_WRITE)?;
    Ok(file)
}

/// A new, empty memory file that can be sealed.
pub fn memory_file(name: &str) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Hosts can demand this flag, which forbids `exec` but not `dlopen`. Kernels before 6.3 do not know it.
    match memfd_create(name, flags | MemfdFlags::NOEXEC_SEAL) {
        Err(Errno::INVAL) => memfd_create(name, flags),
        file => file,
    }
    .map(File::from)
    .map_err(io::Error::from)
}

/// Fixes the file's size permanently, so that neither side can take away pages that the other has mapped.
pub fn seal(file: &File, further: SealFlag) -> io::Result<()> {
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL | further;
    fcntl(file, FcntlArg::F_ADD_SEALS(seals))
        .map(drop)
        .map_err(io::Error::from)
}
