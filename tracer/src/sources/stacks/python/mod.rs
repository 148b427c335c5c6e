//! The stacks of CPython 3.8 to 3.13, in the program or in libpython.
//!
//! The interpreter runs on while it is read, so every pointer may be stale. A stack that does not hold together is
//! given up. py-spy does the same job, but reads each frame's names anew and the state of every thread of the
//! process for each sample, and it cannot tell threads apart before 3.11 without stopping them.

mod collector;
mod layout;
mod lines;
mod objects;

use anyhow::{Context, Result};
use foldhash::HashMap;
use tracer_analysis::model::{Frame, Name, Names};

pub use self::collector::{Collector, State};
use self::layout::{Layout, NEXT_THREAD, OWNED_BY_C};
use crate::target::{Maps, Memory, Process};

const MAX_THREADS: usize = 256;
const MAX_FRAMES: usize = 1024;
const MAX_CODES: usize = 1 << 15;
const LONGEST_TEXT: u64 = 4096;
const LONGEST_TABLE: u64 = 1 << 20;
/// In glibc's description of a thread, to which a `pthread_t` points.
const TID: usize = if cfg!(target_arch = "aarch64") { 208 } else { 720 };
/// What each version before 3.11, which says its own, was the first to export.
const NEW_IN: [(u8, &str); 3] = [
    (10, "Py_NewRef"),
    (9, "PyFrame_GetCode"),
    (8, "PyConfig_InitPythonConfig"),
];

pub struct Python {
    memory: Memory,
    layout: Layout,
    runtime: u64,
    code_type: u64,
    codes: HashMap<u64, Code>,
    names: Names,
    /// The addresses of attributes' names.
    interned: HashMap<&'static str, u64>,
}

/// A call that is under way.
pub struct Activation {
    pub frame: Frame,
    address: u64,
    code: u64,
}

struct Code {
    /// Tells it from a later one at its address.
    parts: [u64; 4],
    function: Name,
    file: Name,
    lines: Vec<(u32, u32)>,
}

impl Python {
    pub fn open(process: &Process, maps: &Maps) -> Result<Self> {
        let holders = maps
            .files
            .iter()
            .filter(|file| file.is_named("libpython3*"))
            .chain(maps.program(process));
        let mut holders = holders.filter_map(|file| Some((file, file.elf().ok()?)));
        let (file, elf) = holders
            .find(|(_, elf)| elf.export("Py_IsInitialized").is_some())
            .context("the process runs no CPython")?;
        let (memory, address) = (Memory::of(process), |name| file.export_address(&elf, name));
        let stated = address("Py_Version")
            .and_then(|it| memory.word(it, 0))
            .map(|it| (it >> 16) as u8);
        let minor = stated.or_else(|| NEW_IN.iter().find(|it| elf.export(it.1).is_some()).map(|it| it.0));
        let open = || {
            let (runtime, code_type) = (address("_PyRuntime")?, address("PyCode_Type")?);
            let layout = Layout::of(minor?, |offset| memory.word(runtime, offset))?;
            Some(Self {
                memory,
                layout,
                runtime,
                code_type,
                codes: HashMap::default(),
                names: Names::default(),
                interned: HashMap::default(),
            })
        };
        open().with_context(|| {
            let version = minor.map_or("older than 3.8".into(), |minor| format!("3.{minor}"));
            format!("its Python is {version}, and only 3.8 to 3.13, with the GIL, can be read")
        })
    }

    pub fn is_in(process: &Process, maps: &Maps) -> bool {
        let program = maps.program(process).and_then(|file| file.elf().ok());
        maps.find("libpython*").is_some()
            || program.is_some_and(|elf| elf.export("Py_IsInitialized").is_some())
    }

    /// The main one follows the first in the runtime.
    fn interpreter(&self) -> Option<u64> {
        self.memory
            .word(self.runtime, self.layout.interpreters.checked_add(8)?)
    }

    pub fn collector(&self) -> Option<Collector> {
        // Up to 3.8 there is one for all interpreters.
        Collector::find(self.memory, self.runtime)
            .or_else(|| Collector::find(self.memory, self.interpreter()?))
    }

    /// The id that the job sees, and the address of its state, for each thread that has one.
    pub fn threads(&self) -> Vec<(u32, u64)> {
        let (memory, layout) = (self.memory, self.layout);
        let first = self.interpreter().and_then(|it| memory.word(it, layout.threads));
        let states = std::iter::successors(first, |state| memory.word(*state, NEXT_THREAD));
        let identify = |state| {
            Some((
                memory.word(memory.word(state, layout.thread_id)?, TID)? as u32,
                state,
            ))
        };
        states
            .take_while(|state| *state != 0)
            .take(MAX_THREADS)
            .filter_map(identify)
            .collect()
    }

    /// The innermost first. `None` if it kept changing while it was read.
    pub fn stack(&mut self, state: u64) -> Option<Vec<Frame>> {
        Some(self.calls(state)?.into_iter().map(|it| it.frame).collect())
    }

    /// The same, with the way to each frame's variables.
    pub fn calls(&mut self, state: u64) -> Option<Vec<Activation>> {
        (0..3).find_map(|_| {
            let frames = self.walk(state)?.into_iter();
            frames
                .map(|(address, code, at)| {
                    Some(Activation {
                        frame: self.frame(code, at)?,
                        address,
                        code,
                    })
                })
                .collect()
        })
    }

    /// Each frame's address, code and instruction. This is the part that must be quick.
    fn walk(&self, state: u64) -> Option<Vec<(u64, u64, u64)>> {
        let layout = self.layout;
        let mut next = layout
            .frame
            .iter()
            .try_fold(state, |at, offset| self.memory.word(at, *offset))?;
        let mut frames = Vec::new();
        for _ in 0..MAX_FRAMES {
            if next == 0 {
                break;
            }
            let frame = self.memory.bytes(next, (layout.instruction + 8).max(72))?;
            if layout.owner.is_none_or(|at| frame.0[at] != OWNED_BY_C) {
                frames.push((next, frame.word(layout.code)?, frame.word(layout.instruction)?));
            }
            next = frame.word(layout.back)?;
        }
        Some(frames)
    }

    fn frame(&mut self, address: u64, instruction: u64) -> Option<Frame> {
        let layout = self.layout;
        let object = self
            .memory
            .bytes(address, layout.lines + 8)
            .filter(|it| it.word(8) == Some(self.code_type))?;
        let first_line = object.int(layout.first_line)?;
        let parts @ [name, file, table, _] = [
            object.word(layout.name)?,
            object.word(layout.file)?,
            object.word(layout.lines)?,
            first_line as u64,
        ];
        if self.codes.get(&address).is_none_or(|code| code.parts != parts) {
            let length = self.memory.word(table, 16).filter(|it| *it <= LONGEST_TABLE)?;
            let lines = lines::decode(
                layout.table,
                &self.memory.bytes(table + 32, length as usize)?.0,
                first_line,
            );
            let code = Code {
                parts,
                function: self.text(name)?,
                file: self.text(file)?,
                lines,
            };
            if self.codes.len() == MAX_CODES {
                self.codes.clear();
            }
            self.codes.insert(address, code);
        }
        let offset = match (layout.bytecode, layout.table) {
            (Some(start), _) => instruction.wrapping_sub(address + start as u64) as i64,
            (None, lines::Table::Ranges) => 2 * i64::from(instruction as i32),
            (None, _) => i64::from(instruction as i32),
        };
        let Code {
            function,
            file,
            lines,
            ..
        } = &self.codes[&address];
        let range = lines.get(lines.partition_point(|(end, _)| i64::from(*end) <= offset));
        Some(Frame {
            function: function.clone(),
            file: file.clone(),
            line: Some(range.map_or(0, |it| it.1)),
        })
    }

    fn text(&mut self, address: u64) -> Option<Name> {
        let head = self.memory.bytes(address, 40)?;
        let (length, state) = (
            head.word(16).filter(|it| *it <= LONGEST_TEXT)? as usize,
            head.int(32)?,
        );
        let (width, is_compact, is_ascii) = (state as usize >> 2 & 7, state & 32 != 0, state & 64 != 0);
        if !is_compact || ![1, 2, 4].contains(&width) {
            return Some(self.names.get("?"));
        }
        let start = address + self.layout.characters[usize::from(!is_ascii)] as u64;
        let bytes = self.memory.bytes(start, length * width)?.0;
        let character = |bytes: &[u8]| {
            let number = bytes
                .iter()
                .rev()
                .fold(0, |number, byte| number << 8 | u32::from(*byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(
            self.names
                .get(bytes.chunks(width).map(character).collect::<String>()),
        )
    }
}
