//! Unwinds native stacks by `.eh_frame`.
//!
//! Of a waiting thread only the stack pointer and the program counter are known. Where the tables need another
//! register that no inner frame has saved, or there are none, the next return address on the stack is taken.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use gimli::{CfaRule, Register, RegisterRule};
use tracer_analysis::model::Frame;

use super::images::Image;
use super::snapshot::{Registers, StackSnapshot};
use crate::target::{Maps, Memory, Process};

const IS_ARM: bool = cfg!(target_arch = "aarch64");
/// DWARF's numbers for the frame pointer, the stack pointer and the return address.
const FP: Register = Register(if IS_ARM { 29 } else { 6 });
const SP: Register = Register(if IS_ARM { 31 } else { 7 });
const RETURN: Register = Register(if IS_ARM { 30 } else { 16 });
/// aarch64 may sign a return address in the bits above these.
const ADDRESS_BITS: u64 = (1 << 48) - 1;
const MAX_FRAMES: usize = 256;
const MAX_CACHED_FRAMES: usize = 1 << 16;
/// How much of the stack is searched for a return address, where there are no rules.
const MAX_SEARCH_BYTES: u64 = 4096;
/// How many return addresses a search tries, and how many of its callers confirm one.
const MAX_CANDIDATES: usize = 8;
const CONFIRMING_FRAMES: usize = 4;
/// A saved frame pointer is taken for one only if it points at most this far up the stack.
const MAX_FRAME_BYTES: u64 = 1 << 20;
const MIN_MAPS_INTERVAL: Duration = Duration::from_secs(1);
/// The function in which CPython runs bytecode.
const INTERPRETER: &str = "_PyEval_EvalFrameDefault";

/// The reader of one process's native stacks.
pub struct NativeStackReader {
    process: Process,
    memory: Memory,
    maps: Maps,
    reread_at: Option<Instant>,
    /// The frames that have been named, by address.
    frames: HashMap<u64, Frame>,
}

/// The result of unwinding one frame.
enum Unwound {
    /// The caller's registers.
    Found(Registers),
    /// There is no caller: the thread started in this frame.
    None,
    /// The caller lies beyond the part of the stack that was read.
    Unread,
}

impl NativeStackReader {
    pub fn new(process: &Process, maps: Maps) -> Self {
        Self {
            process: process.clone(),
            memory: Memory::of(process),
            maps,
            reread_at: None,
            frames: HashMap::default(),
        }
    }

    pub fn maps(&self) -> &Maps {
        &self.maps
    }

    /// Reads the framework's tables now. During sampling, that would take long enough to leave a gap.
    pub fn prepare(&self) {
        for file in &self.maps.files {
            if (file.is_named("libtorch*") || file.is_named("libmindspore*"))
                && let Some(image) = Image::of(file)
                && let Some(code) = image.elf.code_segment()
            {
                // Looking up any address makes the symbolizer read the file's symbols.
                image.function(code.address);
            }
        }
    }

    /// The frames from the innermost up to the innermost Python frame. The Python stack describes the rest better.
    pub fn stack(&mut self, snapshot: &StackSnapshot) -> Vec<Frame> {
        let mut registers = snapshot.registers;
        let mut frames = Vec::new();
        while frames.len() < MAX_FRAMES {
            self.learn_mapping_of(registers.pc);
            // Another capture's return probe has put its own address in the caller's place. That capture may be of
            // any job with the same library, as the kernel applies it to every process that traps at the site.
            if self.is_return_probe(registers.pc) {
                // With no frame inside this one, the thread is only passing through a probe.
                if !frames.is_empty() {
                    frames.push(placeholder("(hidden by a return probe)"));
                }
                let Some(caller) = self.caller_beyond_probe(registers.sp, snapshot) else {
                    break;
                };
                registers = caller;
            }
            // A return address is just past its call, which may be a function's last instruction.
            let is_return_address = !frames.is_empty() || snapshot.call.is_some();
            let inside = registers.pc.wrapping_sub(u64::from(is_return_address));
            let Some(frame) = self.frame(inside).filter(|frame| &*frame.function != INTERPRETER) else {
                break;
            };
            frames.push(frame);
            match self.unwind_by_rules(inside, registers, snapshot).or_else(|| {
                self.possible_callers(registers.sp, snapshot)
                    .next()
                    .map(Unwound::Found)
            }) {
                Some(Unwound::Found(caller)) => registers = caller,
                Some(Unwound::Unread) => {
                    frames.push(placeholder("(further frames)"));
                    break;
                }
                _ => break,
            }
        }
        frames
    }

    /// The job may load a library at any time, and the kernel maps its page for probes at the first hit.
    fn learn_mapping_of(&mut self, address: u64) {
        if self.maps.mapping_at(address).is_none()
            && self
                .reread_at
                .is_none_or(|time| time.elapsed() > MIN_MAPS_INTERVAL)
        {
            self.reread_at = Some(Instant::now());
            if let Ok(maps) = Maps::read(&self.process) {
                self.maps = maps;
            }
        }
    }

    /// The file whose code is at an address of the process, and the same address as it is in that file.
    fn locate(&self, address: u64) -> Option<(Arc<Image>, u64)> {
        let (file, offset) = self.maps.code_at(address)?;
        let image = Image::of(file)?;
        image.elf.code_address(offset).map(|address| (image, address))
    }

    fn frame(&mut self, address: u64) -> Option<Frame> {
        if let Some(known) = self.frames.get(&address) {
            return Some(known.clone());
        }
        let file = self.maps.mapping_at(address)?.file_name().into();
        let function = self
            .locate(address)
            .and_then(|(image, address)| image.function(address))
            .unwrap_or("?".into());
        if self.frames.len() == MAX_CACHED_FRAMES {
            self.frames.clear();
        }
        let frame = Frame {
            function,
            file,
            line: None,
        };
        self.frames.insert(address, frame.clone());
        Some(frame)
    }

    /// `inside` is an address within the function's current instruction, and `own` are its registers.
    fn unwind_by_rules(&self, inside: u64, own: Registers, snapshot: &StackSnapshot) -> Option<Unwound> {
        let (image, address) = self.locate(inside)?;
        let rules = image.rules(address)?;
        let sp = match *rules.cfa() {
            CfaRule::RegisterAndOffset { register: SP, offset } => own.sp.checked_add_signed(offset)?,
            CfaRule::RegisterAndOffset { register: FP, offset } => own.fp?.checked_add_signed(offset)?,
            _ => return None,
        };
        let restored = |register, current: Option<u64>| match rules.register(register) {
            Some(RegisterRule::Offset(offset)) => snapshot.word_at(sp.checked_add_signed(offset)?),
            None | Some(RegisterRule::SameValue) => current,
            _ => None,
        };
        let is_beyond = sp.saturating_sub(snapshot.registers.sp) > snapshot.stack.0.len() as u64;
        let pc = restored(RETURN, own.link).map(|pc| pc & ADDRESS_BITS);
        if pc == Some(0) || matches!(rules.register(RETURN), Some(RegisterRule::Undefined)) {
            return Some(Unwound::None);
        } else if is_beyond {
            return Some(Unwound::Unread);
        }
        (sp >= own.sp).then_some(Unwound::Found(Registers {
            pc: pc?,
            sp,
            fp: restored(FP, own.fp),
            link: None,
        }))
    }

    /// The words from `from` up that look like return addresses.
    fn possible_callers(&self, from: u64, snapshot: &StackSnapshot) -> impl Iterator<Item = Registers> {
        let slots = (from..from.saturating_add(MAX_SEARCH_BYTES)).step_by(8);
        slots.filter_map(move |slot| self.caller_at(slot, snapshot))
    }

    /// Finds the caller of the function that a return probe hides.
    ///
    /// Its frame may hold stale return addresses from earlier calls, so the first that can be followed is preferred.
    fn caller_beyond_probe(&self, from: u64, snapshot: &StackSnapshot) -> Option<Registers> {
        let mut candidates = self.possible_callers(from, snapshot).take(MAX_CANDIDATES);
        let confirmed = candidates.find(|&caller| self.has_callers(caller, snapshot));
        confirmed.or_else(|| self.possible_callers(from, snapshot).next())
    }

    /// The caller's registers, if the word at `slot` looks like a return address.
    ///
    /// Both architectures save the frame pointer just below the return address, if at all.
    fn caller_at(&self, slot: u64, snapshot: &StackSnapshot) -> Option<Registers> {
        let pc = snapshot.word_at(slot)? & ADDRESS_BITS;
        let fp = snapshot
            .word_at(slot.wrapping_sub(8))
            .filter(|fp| *fp > slot && *fp - slot < MAX_FRAME_BYTES);
        let sp = if IS_ARM { fp? } else { slot + 8 };
        self.follows_a_call(pc).then_some(Registers {
            pc,
            sp,
            fp,
            link: None,
        })
    }

    /// Whether the next few frames lead to code, or end before that in a way that a true stack can.
    fn has_callers(&self, mut registers: Registers, snapshot: &StackSnapshot) -> bool {
        for _ in 0..CONFIRMING_FRAMES {
            match self.unwind_by_rules(registers.pc.wrapping_sub(1), registers, snapshot) {
                Some(Unwound::Found(caller)) if self.maps.code_at(caller.pc).is_some() => registers = caller,
                Some(Unwound::Found(caller)) => return self.is_return_probe(caller.pc),
                Some(Unwound::None) => return self.is_outermost(registers),
                Some(Unwound::Unread) | None => return true,
            }
        }
        true
    }

    fn is_return_probe(&self, address: u64) -> bool {
        self.maps
            .mapping_at(address)
            .is_some_and(|mapping| mapping.path == Path::new("[uprobes]"))
    }

    /// Whether the rules of a frame say that it has no caller.
    fn is_outermost(&self, registers: Registers) -> bool {
        let rules = self
            .locate(registers.pc.wrapping_sub(1))
            .and_then(|(image, address)| image.rules(address));
        rules.is_some_and(|rules| matches!(rules.register(RETURN), Some(RegisterRule::Undefined)))
    }

    fn follows_a_call(&self, address: u64) -> bool {
        let code = self
            .maps
            .code_at(address)
            .and_then(|_| self.memory.word(address - 8, 0));
        let ends_with_call = if IS_ARM {
            ends_with_aarch64_call
        } else {
            ends_with_x86_call
        };
        code.map(u64::to_le_bytes).is_some_and(ends_with_call)
    }
}

fn ends_with_aarch64_call(code: [u8; 8]) -> bool {
    let is_bl = code[7] & 0xfc == 0x94;
    let is_blr = code[7] & 0xfe == 0xd6 && code[6] == 0x3f;
    is_bl || is_blr
}

fn ends_with_x86_call(code: [u8; 8]) -> bool {
    let is_relative = code[3] == 0xe8;
    // An indirect call is 7, 6, 4, 3 or 2 bytes long.
    let is_indirect_from = |start: usize| code[start] == 0xff && code[start + 1] >> 3 & 7 == 2;
    is_relative || [1, 2, 4, 5, 6].into_iter().any(is_indirect_from)
}

fn placeholder(text: &str) -> Frame {
    Frame {
        function: text.into(),
        file: "".into(),
        line: None,
    }
}
