//! The control socket to one tracer. Sending never blocks and never raises a signal.

use core::ffi::c_int;
use core::mem;
use core::sync::atomic::{AtomicI32, Ordering};

use tracer_common::control::{SOCKET_NAME_BYTES, socket_name};

use crate::sys;

/// Every open control socket, so that a forked child can close its copies.
static OPEN: [AtomicI32; 16] = [const { AtomicI32::new(-1) }; 16];

/// How long a tracer may take to prove itself.
const GREETING_MS: c_int = 10_000;

pub struct Socket(c_int);

/// A descriptor that came with a message.
pub struct Descriptor(pub c_int);

/// A control message with room for one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: c_int,
}

impl Socket {
    pub fn adopt(descriptor: c_int) -> Self {
        for slot in &OPEN {
            if slot
                .compare_exchange(-1, descriptor, Ordering::AcqRel, Ordering::Acquire)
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
        for (to, from) in address.sun_path.iter_mut().skip(1).zip(socket_name(name)) {
            *to = from as _;
        }
        let length = size_of::<libc::sa_family_t>() + 1 + SOCKET_NAME_BYTES;
        // SAFETY: `address` is longer than `length`.
        let failed = unsafe { libc::connect(descriptor, (&raw const address).cast(), length as _) };
        let mut proof = [0; 8];
        let proven = failed == 0
            && socket.wait(GREETING_MS)
            && socket.receive(&mut proof).is_some()
            && u64::from_ne_bytes(proof) == secret;
        proven.then_some(socket)
    }

    /// Whether a message or the end has arrived within the time. A negative time waits for ever.
    pub fn wait(&self, milliseconds: c_int) -> bool {
        let mut entry = libc::pollfd {
            fd: self.0,
            events: libc::POLLIN,
            revents: 0,
        };
        // The job's `setuid` interrupts every thread, and `poll` is never restarted.
        let deadline = sys::now() + milliseconds.max(0) as u64 * sys::MILLISECOND;
        loop {
            let left = if milliseconds < 0 {
                -1
            } else {
                deadline.saturating_sub(sys::now()).div_ceil(sys::MILLISECOND) as c_int
            };
            // SAFETY: one valid entry.
            match unsafe { libc::poll(&raw mut entry, 1, left) } {
                ..0 if left != 0 => sys::sleep_a_millisecond(),
                ready => return ready > 0,
            }
        }
    }

    /// Takes a message of exactly this size, and the descriptor sent with it. `None` ends the conversation.
    pub fn receive(&self, message: &mut [u8]) -> Option<Option<Descriptor>> {
        let mut data = libc::iovec {
            iov_base: message.as_mut_ptr().cast(),
            iov_len: message.len(),
        };
        // SAFETY: both structures are valid as zeros, and the header points to live buffers of the stated sizes.
        let (length, rights) = unsafe {
            let mut rights: Rights = mem::zeroed();
            let mut header: libc::msghdr = mem::zeroed();
            header.msg_iov = &raw mut data;
            header.msg_iovlen = 1;
            header.msg_control = (&raw mut rights).cast();
            header.msg_controllen = size_of::<libc::cmsghdr>() + size_of::<c_int>();
            let flags = libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT | libc::MSG_TRUNC;
            (libc::recvmsg(self.0, &raw mut header, flags), rights)
        };
        let descriptor = (rights.header.cmsg_type == libc::SCM_RIGHTS).then(|| Descriptor(rights.descriptor));
        (length == message.len() as isize).then_some(descriptor)
    }

    pub fn sender(&self) -> Sender {
        Sender(self.0)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        for slot in &OPEN {
            let _ = slot.compare_exchange(self.0, -1, Ordering::AcqRel, Ordering::Acquire);
        }
        drop(Descriptor(self.0));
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
    let open = OPEN
        .iter()
        .map(|slot| slot.swap(-1, Ordering::AcqRel))
        .filter(|descriptor| *descriptor >= 0);
    open.map(Descriptor).count() > 0
}
