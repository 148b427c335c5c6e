//! The job's exit handlers: libmspti's are taken out, and every other one stays as it is.
//!
//! libmspti's static destructors join its threads. That hangs or crashes while it is in use, and for ever after in a
//! forked child, which has none of those threads. The library is never unloaded, so it needs no destructor at all.

use core::ffi::{c_int, c_void};
use core::iter;
use core::ptr::NonNull;

use tracer_common::exit_handlers::{Block, FREE, HANDLERS_PER_BLOCK, Handler, OF_LIBRARY};

use crate::image::Image;

/// glibc's list of exit handlers, which is a chain of blocks.
#[derive(Clone, Copy)]
pub struct ExitList {
    /// The address of glibc's pointer to the newest block.
    head: usize,
}

impl ExitList {
    /// # Safety
    /// The tracer has found the agent's own handler in the list that `head` points to.
    pub unsafe fn at(head: u64) -> Self {
        Self { head: head as usize }
    }

    /// The blocks, from the newest to the oldest.
    fn blocks(self) -> impl Iterator<Item = *mut Block> {
        // SAFETY: glibc frees a block only in `exit`, once it has run all of that block's handlers.
        let follow = |link: *const u64| NonNull::new(unsafe { link.read_volatile() } as *mut Block);
        let newest = follow(self.head as _);
        // A block starts with the link to the next.
        iter::successors(newest, move |block| follow(block.as_ptr().cast())).map(NonNull::as_ptr)
    }

    /// The entries that are in use, in the order in which `exit` takes them.
    fn handlers(self) -> impl Iterator<Item = *mut Handler> {
        let by_block = self.blocks().map_while(|block| {
            // SAFETY: the block is alive, as in `blocks`.
            let used = unsafe { (&raw const (*block).used).read_volatile() } as usize;
            // SAFETY: as above.
            let first = unsafe { &raw mut (*block).handlers }.cast::<Handler>();
            let handlers = (0..used).rev().map(move |index| first.wrapping_add(index));
            (used <= HANDLERS_PER_BLOCK).then_some(handlers)
        });
        by_block.flatten()
    }

    /// The library whose handler would run first.
    pub fn first_library(self) -> Option<u64> {
        let handler = self.handlers().next()?;
        // SAFETY: the entry is inside a block.
        Some(unsafe { handler.read_volatile() }.library)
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
            // SAFETY: the entry is inside a block. One store frees it, just as glibc does when a library is unloaded.
            unsafe {
                let entry = handler.read_volatile();
                if entry.flavor == OF_LIBRARY && library.contains(entry.library as usize) {
                    (&raw mut (*handler).flavor).write_volatile(FREE);
                }
            }
        }
        is_redirected
    }
}
