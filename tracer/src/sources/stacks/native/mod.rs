//! Native stacks, unwound by `.eh_frame`.
//!
//! Of a waiting thread only the stack pointer and the program counter are known. Where the tables need another
//! register that no inner frame has saved, or there are none, the next return address on the stack is taken.

mod images;
mod snapshot;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use gimli::{CfaRule, Register, RegisterRule};
use tracer_analysis::model::Frame;

use self::images::Image;
use self::snapshot::Registers;
pub use self::snapshot::Snapshot;
use crate::target::{Maps, Memory, Process};

const IS_ARM: bool = cfg!(target_arch = "aarch64");
/// DWARF's numbers for the frame pointer, the stack pointer and the return address.
const FP: Register = Register(if IS_ARM { 29 } else { 6 });
const SP: Register = Register(if IS_ARM { 31 } else { 7 });
const RETURN: Register = Register(if IS_ARM { 30 } else { 16 });
/// aarch64 may sign a return address in the bits above these.
const ADDRESS_BITS: u64 = (1 << 48) - 1;
const MAX_FRAMES: usize = 256;
const MAX_REMEMBERED: usize = 1 << 16;
const LONGEST_SEARCH: u64 = 4096;
const LEAST_MAPS_INTERVAL: Duration = Duration::from_secs(1);
const INTERPRETER: &str = "_PyEval_EvalFrameDefault";

pub struct Native {
    process: Process,
    memory: Memory,
    maps: Maps,
    reread_at: Option<Instant>,
    frames: HashMap<u64, Frame>,
}

enum Caller {
    Found(Registers),
    /// The thread started here.
    None,
    /// It lies beyond the part of the stack that was read.
    Unread,
}

impl Native {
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

    /// Reads the framework's tables, which takes long enough to leave a hole among samples.
    pub fn prepare(&self) {
        for file in self
            .maps
            .files
            .iter()
            .filter(|it| it.is_named("libtorch*") || it.is_named("libmindspore*"))
        {
            Image::of(file).and_then(|image| image.function(image.elf.code_segment()?.address));
        }
    }

    /// The innermost first, up to the innermost Python frame, whose own stack says the rest better.
    pub fn stack(&mut self, snapshot: &Snapshot) -> Vec<Frame> {
        let (mut registers, mut frames) = (snapshot.registers, Vec::new());
        while frames.len() < MAX_FRAMES {
            self.learn_mapping_of(registers.pc);
            // Another capture's return probe has put its own address in the caller's place. That capture may be of
            // any job with the same library, as the kernel applies it to every process that traps at the site.
            if self
                .maps
                .mapping_at(registers.pc)
                .is_some_and(|it| it.path == Path::new("[uprobes]"))
            {
                // With no frame inside it, the thread is merely passing through a probe.
                frames.extend((!frames.is_empty()).then(|| placeholder("(hidden by a return probe)")));
                let Some(Caller::Found(caller)) = self.by_search(registers.sp, snapshot) else {
                    break;
                };
                registers = caller;
            }
            // A return address is just past its call, which may be a function's last instruction.
            let inside = registers
                .pc
                .wrapping_sub(u64::from(!frames.is_empty() || snapshot.call.is_some()));
            let Some(frame) = self.frame(inside).filter(|it| &*it.function != INTERPRETER) else {
                break;
            };
            frames.push(frame);
            match self
                .by_rules(inside, registers, snapshot)
                .or_else(|| self.by_search(registers.sp, snapshot))
            {
                Some(Caller::Found(caller)) => registers = caller,
                Some(Caller::Unread) => {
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
            && self.reread_at.is_none_or(|at| at.elapsed() > LEAST_MAPS_INTERVAL)
        {
            self.reread_at = Some(Instant::now());
            if let Ok(maps) = Maps::read(&self.process) {
                self.maps = maps;
            }
        }
    }

    fn locate(&self, address: u64) -> Option<(Arc<Image>, u64)> {
        let (file, offset) = self.maps.code_at(address)?;
        let image = Image::of(file)?;
        image.elf.code_address(offset).map(|address| (image, address))
    }

    fn frame(&mut self, address: u64) -> Option<Frame> {
        if let Some(known) = self.frames.get(&address) {
            return Some(known.clone());
        }
        let (file, located) = (
            self.maps.mapping_at(address)?.file_name().into(),
            self.locate(address),
        );
        let function = located
            .and_then(|(image, address)| image.function(address))
            .unwrap_or("?".into());
        if self.frames.len() == MAX_REMEMBERED {
            self.frames.clear();
        }
        Some(
            self.frames
                .entry(address)
                .or_insert(Frame {
                    function,
                    file,
                    line: None,
                })
                .clone(),
        )
    }

    fn by_rules(&self, inside: u64, own: Registers, snapshot: &Snapshot) -> Option<Caller> {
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
            return Some(Caller::None);
        } else if is_beyond {
            return Some(Caller::Unread);
        }
        (sp >= own.sp).then_some(Caller::Found(Registers {
            pc: pc?,
            sp,
            fp: restored(FP, own.fp),
            link: None,
        }))
    }

    /// Both architectures save the frame pointer just below the return address, if at all.
    fn by_search(&self, from: u64, snapshot: &Snapshot) -> Option<Caller> {
        (from..from.checked_add(LONGEST_SEARCH)?)
            .step_by(8)
            .find_map(|slot| {
                let pc = snapshot.word_at(slot)? & ADDRESS_BITS;
                let fp = snapshot
                    .word_at(slot.wrapping_sub(8))
                    .filter(|fp| *fp > slot && *fp - slot < 1 << 20);
                let sp = if IS_ARM { fp? } else { slot + 8 };
                self.follows_a_call(pc).then_some(Caller::Found(Registers {
                    pc,
                    sp,
                    fp,
                    link: None,
                }))
            })
    }

    fn follows_a_call(&self, address: u64) -> bool {
        let code = self
            .maps
            .code_at(address)
            .and_then(|_| self.memory.word(address - 8, 0));
        code.map(u64::to_le_bytes).is_some_and(|code| match IS_ARM {
            // bl, and blr in its forms.
            true => code[7] & 0xfc == 0x94 || (code[7] & 0xfe == 0xd6 && code[6] == 0x3f),
            // Relative, and indirect in each of its lengths.
            false => {
                code[3] == 0xe8
                    || [1, 2, 4, 5, 6]
                        .iter()
                        .any(|at| code[*at] == 0xff && code[at + 1] >> 3 & 7 == 2)
            }
        })
    }
}

fn placeholder(text: &str) -> Frame {
    Frame {
        function: text.into(),
        file: "".into(),
        line: None,
    }
}

impl Snapshot {
    fn word_at(&self, address: u64) -> Option<u64> {
        self.stack.word(address.checked_sub(self.registers.sp)? as usize)
    }
}
