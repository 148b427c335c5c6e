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
/// The most that is searched of glibc's data, or of a stack.
const MAX_SEARCHED: u64 = 1 << 20;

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
            .filter(|it| it.used <= it.handlers.len() as u64)
    };
    let has_agents_handler = |block: Block| {
        let used = &block.handlers[..block.used as usize];
        used.iter()
            .any(|it| it.flavor == OF_LIBRARY && it.argument == AGENT_MARK)
    };
    // Only the heap and glibc's own data can hold a block. A device's pages are never touched.
    let libc = c_library(maps).context("the job is not linked with glibc")?;
    let data = libc.mappings.last().context("the job is not linked with glibc")?;
    let may_be_block = |address: u64| {
        address.is_multiple_of(8)
            && maps
                .mapping_at(address)
                .is_some_and(|it| !it.is_file() || it.start == data.start)
    };
    let is_list = |first: u64| {
        let mut seen = BTreeSet::new();
        let mut follow =
            |address: u64| (may_be_block(address) && seen.insert(address)).then(|| block_at(address))?;
        iter::successors(follow(first), |block| follow(block.next))
            .take(MAX_BLOCKS)
            .any(has_agents_handler)
    };
    let words = memory.up_to(data.start, (data.end - data.start).min(MAX_SEARCHED) as usize);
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
    let memory = Memory::of(process);
    let holds = |stack: Range<u64>, return_addresses: Range<u64>| {
        let bytes = memory.up_to(stack.start, (stack.end - stack.start).min(MAX_SEARCHED) as usize);
        bytes.words().any(|(_, word)| return_addresses.contains(&word))
    };
    process
        .threads()
        .into_iter()
        .any(|tid| match SystemCall::of(process, tid) {
            // Its one call is its last instruction, so the address is that of its end.
            Some(call) => maps
                .mapping_at(call.sp)
                .is_some_and(|it| holds(call.sp..it.end, exit.start + 1..exit.end + 1)),
            // A running thread does not tell which part of its stack is in use. In the rest, that address may be a
            // left-over pointer to the next function, unless functions are aligned and there is padding in between.
            None if tid == process.pid() => {
                let stack = maps.mappings.iter().find(|it| it.file_name() == "[stack]");
                let end = exit.end + u64::from(!exit.end.is_multiple_of(16));
                stack
                    .is_some_and(|it| holds(it.start.max(it.end - MAX_SEARCHED)..it.end, exit.start + 1..end))
            }
            None => false,
        })
}

fn exit_function(maps: &Maps) -> Option<Range<u64>> {
    let libc = c_library(maps)?;
    let elf = libc.elf().ok()?;
    let start = libc.export_address(&elf, "exit")?;
    Some(start..start + elf.export("exit")?.size)
}
