//! The job's `exit`, seen from outside: where its handlers are listed, and whether it has been called.

use std::collections::BTreeSet;
use std::iter;
use std::ops::Range;

use anyhow::{Context, Result};
use tracer_analysis::model::{Diagnose, Diagnostic};
use tracer_common::exit_handlers::{AGENT_MARK, Block, OF_LIBRARY};
use zerocopy::FromBytes;

use crate::sources::system_call::SystemCall;
use crate::target::{MappedFile, Maps, Memory, Process};

/// A job with torch has a few thousand blocks.
const MAX_BLOCKS: usize = 1 << 16;
/// How much of glibc's data, or of a stack, is searched.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;
/// Compilers start functions at multiples of this many bytes, and pad the space between them.
const FUNCTION_ALIGNMENT: u64 = 16;

fn c_library(maps: &Maps) -> Option<&MappedFile> {
    maps.find("libc.so").or_else(|| maps.find("libc-2*"))
}

/// The address of glibc's pointer to its list of exit handlers: the one that leads to the agent's handler.
pub fn handler_list(process: &Process, maps: &Maps) -> Result<u64> {
    let memory = Memory::of(process);
    let block_at = |address: u64| {
        let bytes = memory.bytes(address, size_of::<Block>())?;
        Block::read_from_bytes(&bytes.0)
            .ok()
            .filter(|block| block.used <= block.handlers.len() as u64)
    };
    let has_agents_handler = |block: Block| {
        let used = &block.handlers[..block.used as usize];
        used.iter()
            .any(|handler| handler.flavor == OF_LIBRARY && handler.argument == AGENT_MARK)
    };
    // Only the heap and glibc's own data can hold a block. A device's pages are never touched.
    let libc = c_library(maps).context("the job is not linked with glibc")?;
    let data = libc.mappings.last().context("the job is not linked with glibc")?;
    let may_be_block = |address: u64| {
        address.is_multiple_of(8)
            && maps
                .mapping_at(address)
                .is_some_and(|mapping| !mapping.is_file() || mapping.start == data.start)
    };
    let is_list = |first: u64| {
        let mut seen = BTreeSet::new();
        let mut follow = |address: u64| {
            if !may_be_block(address) || !seen.insert(address) {
                return None;
            }
            block_at(address)
        };
        iter::successors(follow(first), |block| follow(block.next))
            .take(MAX_BLOCKS)
            .any(has_agents_handler)
    };
    let words = memory.up_to(
        data.start,
        (data.end - data.start).min(MAX_SEARCHED_BYTES) as usize,
    );
    let found = words.words().find(|(_, word)| is_list(*word));
    found.map(|(offset, _)| data.start + offset as u64).diagnose(|| {
        Diagnostic::new(
            "its C library keeps its exit handlers in an unknown way, so MSPTI could ruin the job's exit",
        )
        .with_advice("Use --no-agent, and please report the release of glibc.")
    })
}

/// Whether a thread is inside `exit`, which shows as a return address on its stack.
pub fn is_under_way(process: &Process, maps: &Maps) -> bool {
    let Some(exit) = exit_function(maps) else {
        return false;
    };
    let mut threads = process.threads().into_iter();
    threads.any(|tid| thread_is_in_exit(process, maps, tid, &exit))
}

fn thread_is_in_exit(process: &Process, maps: &Maps, tid: u32, exit: &Range<u64>) -> bool {
    if let Some(call) = SystemCall::of(process, tid) {
        let Some(stack) = maps.mapping_at(call.sp) else {
            return false;
        };
        // The only call in `exit` is its last instruction, so the return address is that of its end.
        return stack_holds(process, call.sp..stack.end, exit.start + 1..exit.end + 1);
    }
    if tid != process.pid() {
        return false;
    }
    // A running thread does not show which part of its stack is in use. In the unused part, the address of the end of
    // `exit` may be an old pointer to the next function, unless there is padding between the two functions.
    let Some(stack) = maps
        .mappings
        .iter()
        .find(|mapping| mapping.file_name() == "[stack]")
    else {
        return false;
    };
    let is_padded = !exit.end.is_multiple_of(FUNCTION_ALIGNMENT);
    let top_of_stack = stack.start.max(stack.end - MAX_SEARCHED_BYTES)..stack.end;
    stack_holds(
        process,
        top_of_stack,
        exit.start + 1..exit.end + u64::from(is_padded),
    )
}

fn stack_holds(process: &Process, stack: Range<u64>, return_addresses: Range<u64>) -> bool {
    let length = (stack.end - stack.start).min(MAX_SEARCHED_BYTES);
    let bytes = Memory::of(process).up_to(stack.start, length as usize);
    bytes.words().any(|(_, word)| return_addresses.contains(&word))
}

fn exit_function(maps: &Maps) -> Option<Range<u64>> {
    let libc = c_library(maps)?;
    let elf = libc.elf().ok()?;
    let start = libc.export_address(&elf, "exit")?;
    Some(start..start + elf.export("exit")?.size)
}
