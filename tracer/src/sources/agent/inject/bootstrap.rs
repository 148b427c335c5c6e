//! The few hundred bytes of code that load the agent, and their parameters.
//!
//! The borrowed thread only starts a thread, keeping `errno`. The new thread connects to the tracer, receives the
//! agent's file, holds off forks while it calls `dlopen`, and hands the socket to the agent. On any failure it closes
//! what it opened and ends. The mapping is never removed, because the fork handlers live in it.

use std::mem::offset_of;

use anyhow::{Context, Result};
use tracer_common::control::{SERVE_SYMBOL, SOCKET_NAME_BYTES, socket_name};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::sources::agent::image;
use crate::target::Maps;

/// The code has the first page and the parameters the second, at the largest page size in use.
pub const PAGE: u64 = 64 << 10;
/// The arguments of the `mmap` that makes room for both pages.
pub const MMAP_ARGS: [u64; 6] = [
    0,
    2 * PAGE,
    (libc::PROT_READ | libc::PROT_EXEC) as u64,
    (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64,
    u64::MAX,
    0,
];
/// A `sockaddr_un` starts with two bytes for its family, and an abstract name starts with a NUL.
const SOCKET_NAME_OFFSET: usize = 2 + 1;
pub const ADDRESS_BYTES: usize = SOCKET_NAME_OFFSET + SOCKET_NAME_BYTES;
/// A library constructor that forks holds the lock that our `dlopen` waits for, so the hold must be bounded.
pub const FORK_HOLD_MS: u32 = 500;
const PATH_BYTES: usize = 256;
/// The offset of the path's final NUL. The descriptor's digits are written backwards from there.
pub const PATH_DIGITS_END: usize = offset_of!(Parameters, path) + PATH_BYTES - 1;
/// `CMSG_LEN(sizeof(int))`: a `cmsghdr` and one descriptor.
const RIGHTS_BYTES: u64 = 20;

/// glibc before 2.34 keeps the thread and loader functions in libraries of their own.
const C_LIBRARIES: [&str; 6] = [
    "libpthread.so",
    "libpthread-2*",
    "libdl.so",
    "libdl-2*",
    "libc.so",
    "libc-2*",
];

/// The data page of the bootstrap. The first fields are the addresses of the job's own C functions.
#[derive(Clone, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Parameters {
    pub errno_location: u64,
    pub pthread_create: u64,
    pub pthread_self: u64,
    pub pthread_detach: u64,
    pub register_atfork: u64,
    pub dlopen: u64,
    pub dlsym: u64,
    pub dlerror: u64,
    /// A random number that the tracer must send back, to prove that the socket is the tracer's.
    pub secret: u64,
    /// Where the tracer's copy of the secret arrives.
    pub proof: u64,
    /// Set while forks must wait.
    pub is_loading: u64,
    /// A `timespec`.
    pub millisecond: [u64; 2],
    /// A `msghdr` and its one `iovec`.
    pub message: [u64; 7],
    pub data: [u64; 2],
    /// A `cmsghdr`, and the descriptor that follows it.
    pub rights: [u64; 2],
    pub descriptor: i64,
    /// A `sockaddr_un`.
    pub address: [u8; 32],
    pub entry_name: [u8; 32],
    /// The descriptor's number is written over the slashes at its end.
    pub path: [u8; PATH_BYTES],
}

/// Bytes to write at an address in the job.
pub struct Patch {
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// The bootstrap for one job, before it is known where it will be mapped.
pub struct Bootstrap {
    /// The address of the job's `mmap`.
    pub mmap: u64,
    parameters: Box<Parameters>,
}

unsafe extern "C" {
    static npu_trace_bootstrap_start: u8;
    static npu_trace_bootstrap_end: u8;
}

impl Bootstrap {
    pub fn prepare(maps: &Maps, name: u64, secret: u64) -> Result<Self> {
        let files = C_LIBRARIES.iter().filter_map(|name| maps.find(name));
        let libraries = files
            .map(|file| Ok((file, file.elf()?)))
            .collect::<Result<Vec<_>>>()?;
        let function = |name: &str| {
            let address = libraries
                .iter()
                .find_map(|(file, elf)| file.export_address(elf, name));
            address.with_context(|| {
                format!(
                    "the job has no {name}: it must be linked dynamically with glibc, libdl and libpthread"
                )
            })
        };
        let mut parameters = Box::new(Parameters {
            errno_location: function("__errno_location")?,
            pthread_create: function("pthread_create")?,
            pthread_self: function("pthread_self")?,
            pthread_detach: function("pthread_detach")?,
            register_atfork: function("__register_atfork")?,
            dlopen: function("dlopen")?,
            dlsym: function("dlsym")?,
            dlerror: function("dlerror")?,
            secret,
            millisecond: [0, 1_000_000],
            descriptor: -1,
            path: descriptor_path(),
            ..Parameters::new_zeroed()
        });
        parameters.address[..2].copy_from_slice(&(libc::AF_UNIX as u16).to_ne_bytes());
        parameters.address[SOCKET_NAME_OFFSET..ADDRESS_BYTES].copy_from_slice(&socket_name(name));
        parameters.entry_name[..SERVE_SYMBOL.len()].copy_from_slice(SERVE_SYMBOL.as_bytes());
        Ok(Self {
            mmap: function("mmap")?,
            parameters,
        })
    }

    /// The code and the parameters, for a mapping at `base`.
    pub fn image(&self, base: u64) -> [Patch; 2] {
        let address_of = |offset: usize| base + PAGE + offset as u64;
        let mut parameters = self.parameters.clone();
        parameters.data = [address_of(offset_of!(Parameters, proof)), size_of::<u64>() as u64];
        parameters.message = [
            0,                                          // msg_name
            0,                                          // msg_namelen
            address_of(offset_of!(Parameters, data)),   // msg_iov
            1,                                          // msg_iovlen
            address_of(offset_of!(Parameters, rights)), // msg_control
            RIGHTS_BYTES,                               // msg_controllen
            0,                                          // msg_flags
        ];
        let start = &raw const npu_trace_bootstrap_start;
        let end = &raw const npu_trace_bootstrap_end;
        // SAFETY: the two symbols enclose the read-only bytes that the architecture's module assembles.
        let code = unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) };
        [
            Patch {
                address: base,
                bytes: code.to_vec(),
            },
            Patch {
                address: address_of(0),
                bytes: parameters.as_bytes().to_vec(),
            },
        ]
    }
}

/// glibc knows a loaded library by the text of its path. If ours were plain `/proc/self/fd/7`, the job's own later
/// `dlopen` of that would get the agent. So the path spells out the agent's build id, in `./` and `//`.
fn descriptor_path() -> [u8; PATH_BYTES] {
    let id = image::build_id();
    let spelling: String = (0..64)
        .map(|bit| if id >> bit & 1 == 1 { "./" } else { "//" })
        .collect();
    let text = format!("/proc/self/./fd/{spelling}");
    let mut path = [b'/'; PATH_BYTES];
    path[..text.len()].copy_from_slice(text.as_bytes());
    path[PATH_BYTES - 1] = 0;
    path
}

/// Assembles an architecture's bootstrap as data, giving it the offsets and numbers that it needs by name.
macro_rules! assemble {
    ($code:literal) => {
        $crate::sources::agent::inject::bootstrap::assemble!(
            $code; errno_location pthread_create pthread_self pthread_detach register_atfork dlopen dlsym dlerror
            secret proof is_loading millisecond message descriptor address entry_name path
        );
    };
    ($code:literal; $($field:ident)*) => {
        std::arch::global_asm!(
            ".pushsection .rodata.npu_trace_bootstrap, \"a\"",
            ".balign 16",
            ".globl npu_trace_bootstrap_start",
            ".globl npu_trace_bootstrap_end",
            "npu_trace_bootstrap_start:",
            ".Lnpu_trace_start:",
            $code,
            "npu_trace_bootstrap_end:",
            ".popsection",
            $($field = const std::mem::offset_of!(super::bootstrap::Parameters, $field),)*
            PAGE = const super::bootstrap::PAGE,
            ADDRESS_BYTES = const super::bootstrap::ADDRESS_BYTES,
            FORK_HOLD_MS = const super::bootstrap::FORK_HOLD_MS,
            PATH_DIGITS_END = const super::bootstrap::PATH_DIGITS_END,
            READ_WRITE = const libc::PROT_READ | libc::PROT_WRITE,
            AF_UNIX = const libc::AF_UNIX,
            SOCKET_TYPE = const libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC,
            MSG_CMSG_CLOEXEC = const libc::MSG_CMSG_CLOEXEC,
            MSG_NOSIGNAL = const libc::MSG_NOSIGNAL,
            RTLD_NOW = const libc::RTLD_NOW,
            SYS_mprotect = const libc::SYS_mprotect,
            SYS_socket = const libc::SYS_socket,
            SYS_connect = const libc::SYS_connect,
            SYS_recvmsg = const libc::SYS_recvmsg,
            SYS_sendto = const libc::SYS_sendto,
            SYS_close = const libc::SYS_close,
            SYS_nanosleep = const libc::SYS_nanosleep,
        );
    };
}
pub(super) use assemble;
