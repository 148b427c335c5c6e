//! The job's exit handlers: libmspti's are taken out, and every other one stays as it is.
//!
//! libmspti's static destructors join its threads. That hangs or crashes while it is in use, and for ever after in a
//! forked child, which has none of those threads. The library is never unloaded, so it needs no destructor at all.

use core::ffi::{c_int, c_void};
use core::ptr;

use tracer_common::exit_handlers::{Block, FREE, HANDLERS_PER_BLOCK, Handler, OF_LIBRARY};

use crate::image::Image;

/// The address of glibc's pointer to the newest block.
#[derive(Clone, Copy)]
pub struct ExitList(usize);

impl ExitList {
    /// # Safety
    /// The tracer has found the agent's own handler in the list that `head` points to.
    pub unsafe fn at(head: u64) -> Self {
        Self(head as usize)
    }

    /// The places that are in use, in the order in which `exit` takes them.
    fn handlers(self) -> impl Iterator<Item = *mut Handler> {
        // SAFETY: glibc frees a block only in `exit`, once it has run all of that block's handlers.
        let follow = |link: *const u64| ptr::NonNull::new(unsafe { link.read_volatile() } as *mut Block);
        let blocks = core::iter::successors(follow(self.0 as _), move |block| follow(block.as_ptr().cast()));
        let in_use = blocks.map_while(|block| {
            let block = block.as_ptr();
            // SAFETY: as above.
            let (used, first) = unsafe {
                (
                    (&raw const (*block).used).read_volatile(),
                    &raw mut (*block).handlers,
                )
            };
            let places = (0..used as usize)
                .rev()
                .map(move |index| first.cast::<Handler>().wrapping_add(index));
            (used as usize <= HANDLERS_PER_BLOCK).then_some(places)
        });
        in_use.flatten()
    }

    /// The library whose handler would run first.
    pub fn first_library(self) -> Option<u64> {
        // SAFETY: the place is inside a block.
        self.handlers()
            .next()
            .map(|handler| unsafe { handler.read_volatile() }.library)
    }

    /// Drops the destructors that `library` has registered, and those that it will register as it builds more objects.
    /// Returns false if it cannot be kept from that.
    pub fn drop_destructors_of(self, library: &Image) -> bool {
        extern "C" fn ignore(
            _destructor: *const c_void,
            _object: *mut c_void,
            _library: *mut c_void,
        ) -> c_int {
            0
        }
        // SAFETY: `ignore` has the type of that function.
        let is_redirected = unsafe { library.redirect_import(c"__cxa_atexit", ignore as *const ()) };
        for handler in self.handlers() {
            // SAFETY: the place is inside a block. One store frees it, just as glibc does when a library is unloaded.
            unsafe {
                let Handler {
                    flavor,
                    library: owner,
                    ..
                } = handler.read_volatile();
                if flavor == OF_LIBRARY && library.contains(owner as usize) {
                    (&raw mut (*handler).flavor).write_volatile(FREE);
                }
            }
        }
        is_redirected
    }
}
