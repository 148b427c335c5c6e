//! The types that cross a boundary: kernel to tracer ([`probe`]), and tracer to agent ([`control`], [`ring`]).
//!
//! Every type is plain data with no padding, so bytes become values only through `zerocopy`'s checked reads.

#![no_std]

pub mod control;
pub mod exit_handlers;
pub mod gate;
pub mod operator;
pub mod probe;
pub mod ring;
