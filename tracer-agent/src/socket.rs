//! The control socket to one tracer. Sending never blocks and never raises a signal.

use core::ffi::c_int;
use core::mem;
use core::sync::atomic::{AtomicI32, Ordering};

use tracer_common::control::{SOCKET_NAME_BYTES, socket_name};

use crate::sys;

/// For [`Socket::wait`].
pub const NO_TIMEOUT: c_int = -1;
/// How long a tracer may take to send the secret.
const SECRET_TIMEOUT_MS: c_int = 10_000;
const NO_DESCRIPTOR: c_int = -1;

/// Every open control socket, so that a forked child can close its copies.
static OPEN_SOCKETS: [AtomicI32; 16] = [const { AtomicI32::new(NO_DESCRIPTOR) }; 16];

/// A connection to one tracer. Dropping this closes it.
pub struct Socket(c_int);

/// An open file descriptor. Dropping this closes it.
pub struct Descriptor(c_int);

/// What came with a message, besides its bytes.
pub struct Received {
    pub descriptor: Option<Descriptor>,
}

/// A control message with room for one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: c_int,
}

impl Socket {
    pub fn adopt(descriptor: c_int) -> Self {
        for slot in &OPEN_SOCKETS {
            if slot
                .compare_exchange(NO_DESCRIPTOR, descriptor, Ordering::AcqRel, Ordering::Acquire)
                .is_ok()
            {
                break;
            }
        }
        Self(descriptor)
    }

    /// Connects to the listener `name`, if it knows `secret`. Anyone can bind the name of a tracer that died.
    pub fn connect(name: u64, secret: u64) -> Option<Self> {
        // SAFETY: no pointer is involved.
        let descriptor = unsafe { libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC, 0) };
        if descriptor < 0 {
            return None;
        }
        let socket = Self::adopt(descriptor);
        let mut address = libc::sockaddr_un {
            sun_family: libc::AF_UNIX as _,
            sun_path: [0; 108],
        };
        // The name of an abstract socket starts with a NUL.
        for (to, from) in address.sun_path.iter_mut().skip(1).zip(socket_name(name)) {
            *to = from as _;
        }
        let length = size_of::<libc::sa_family_t>() + 1 + SOCKET_NAME_BYTES;
        // SAFETY: `address` is longer than `length`.
        let result = unsafe { libc::connect(descriptor, (&raw const address).cast(), length as _) };
        if result != 0 || !socket.wait(SECRET_TIMEOUT_MS) {
            return None;
        }
        let mut proof = [0; 8];
        socket.receive(&mut proof)?;
        (u64::from_ne_bytes(proof) == secret).then_some(socket)
    }

    /// Whether a message or the end has arrived within the time, which may be [`NO_TIMEOUT`].
    pub fn wait(&self, milliseconds: c_int) -> bool {
        let mut entry = libc::pollfd {
            fd: self.0,
            events: libc::POLLIN,
            revents: 0,
        };
        // The job's `setuid` interrupts every thread, and `poll` is never restarted.
        let deadline = sys::now() + milliseconds.max(0) as u64 * sys::MILLISECOND;
        loop {
            let remaining_ms = if milliseconds < 0 {
                NO_TIMEOUT
            } else {
                deadline.saturating_sub(sys::now()).div_ceil(sys::MILLISECOND) as c_int
            };
            // SAFETY: one valid entry.
            let ready = unsafe { libc::poll(&raw mut entry, 1, remaining_ms) };
            if ready >= 0 || remaining_ms == 0 {
                return ready > 0;
            }
            sys::sleep_ms(1);
        }
    }

    /// Takes a message of exactly this size, and the descriptor sent with it. After `None`, the socket is of no use.
    pub fn receive(&self, message: &mut [u8]) -> Option<Received> {
        let mut data = libc::iovec {
            iov_base: message.as_mut_ptr().cast(),
            iov_len: message.len(),
        };
        // SAFETY: the structure is valid as zeros.
        let mut rights: Rights = unsafe { mem::zeroed() };
        // SAFETY: the header is valid as zeros, and it points to live buffers of the stated sizes.
        let length = unsafe {
            let mut header: libc::msghdr = mem::zeroed();
            header.msg_iov = &raw mut data;
            header.msg_iovlen = 1;
            header.msg_control = (&raw mut rights).cast();
            header.msg_controllen = size_of::<libc::cmsghdr>() + size_of::<c_int>();
            let flags = libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT | libc::MSG_TRUNC;
            libc::recvmsg(self.0, &raw mut header, flags)
        };
        let descriptor = if rights.header.cmsg_type == libc::SCM_RIGHTS {
            Some(Descriptor(rights.descriptor))
        } else {
            None
        };
        (length == message.len() as isize).then_some(Received { descriptor })
    }

    pub fn sender(&self) -> Sender {
        Sender(self.0)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        for slot in &OPEN_SOCKETS {
            let _ = slot.compare_exchange(self.0, NO_DESCRIPTOR, Ordering::AcqRel, Ordering::Acquire);
        }
        drop(Descriptor(self.0));
    }
}

impl Descriptor {
    pub fn as_raw(&self) -> c_int {
        self.0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this value owns the descriptor.
        unsafe { libc::close(self.0) };
    }
}

/// The sending side of a [`Socket`], for use while that socket lives.
#[derive(Clone, Copy, PartialEq)]
pub struct Sender(c_int);

impl Sender {
    /// A failure needs no handling: the tracer is gone, and the next receive says so.
    pub fn send(self, message: &[u8]) {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the pointer and length are the slice's.
        unsafe { libc::send(self.0, message.as_ptr().cast(), message.len(), flags) };
    }
}

/// Called in a forked child, where the threads that owned the sockets do not exist. Returns whether there were any.
pub fn close_inherited() -> bool {
    let mut had_sockets = false;
    for slot in &OPEN_SOCKETS {
        let descriptor = slot.swap(NO_DESCRIPTOR, Ordering::AcqRel);
        if descriptor >= 0 {
            drop(Descriptor(descriptor));
            had_sockets = true;
        }
    }
    had_sockets
}
