//! Finds CPython in a process, and reads its threads and their stacks.

use anyhow::{Context, Result};
use foldhash::HashMap;
use tracer_analysis::model::{Frame, Name, Names};

use super::garbage_collector::Collector;
use super::layout::{Layout, NEXT_THREAD, OWNED_BY_C, SIZE, TYPE};
use super::lines::{self, LineEncoding, LineRange};
use crate::target::elf::Elf;
use crate::target::{Maps, Memory, Process};

const MAX_THREADS: usize = 256;
const MAX_FRAMES: usize = 1024;
const MAX_CODES: usize = 1 << 15;
const MAX_TEXT_CHARS: u64 = 4096;
const MAX_LINE_TABLE_BYTES: u64 = 1 << 20;
/// How often a stack that changed while it was read is tried.
const STACK_ATTEMPTS: usize = 3;
/// This much of a frame holds its caller, its code and its owner, in every version.
const FRAME_HEAD_BYTES: usize = 72;
/// In a `bytes` object: its content.
const BYTES_CONTENT: usize = 32;
/// In a string: its flags.
const STRING_STATE: usize = 32;
/// The offset of the thread's id in glibc's description of a thread, to which a `pthread_t` points.
const TID: usize = if cfg!(target_arch = "aarch64") { 208 } else { 720 };
/// Versions before 3.11 do not export their number. Each is known by a function that it was the first to export.
const NEW_IN: [(u8, &str); 3] = [
    (10, "Py_NewRef"),
    (9, "PyFrame_GetCode"),
    (8, "PyConfig_InitPythonConfig"),
];

/// The reader of one process's Python interpreter.
pub struct PythonReader {
    pub(super) memory: Memory,
    pub(super) layout: Layout,
    /// The address of `_PyRuntime`.
    runtime: u64,
    /// The address of `PyCode_Type`.
    code_type: u64,
    /// The code objects that have been read, by address.
    codes: HashMap<u64, CodeObject>,
    names: Names,
    /// The addresses of attributes' names.
    pub(super) interned: HashMap<&'static str, u64>,
}

/// A Python call that is under way, with the addresses that lead to its variables.
pub struct PythonFrame {
    pub frame: Frame,
    pub(super) address: u64,
    /// The address of its code object.
    pub(super) code: u64,
}

/// The fields of a frame that must be read before the thread moves on.
struct RawFrame {
    address: u64,
    code: u64,
    instruction: u64,
}

/// What has been read of a code object.
struct CodeObject {
    fields: CodeFields,
    function: Name,
    file: Name,
    lines: Vec<LineRange>,
}

/// The addresses and the number in a code object that tell it from a later one at the same address.
#[derive(Clone, Copy, PartialEq)]
struct CodeFields {
    name: u64,
    file: u64,
    line_table: u64,
    first_line: i32,
}

fn is_cpython(elf: &Elf) -> bool {
    elf.export("Py_IsInitialized").is_some()
}

/// The minor number of a version before 3.11.
fn minor_by_exports(elf: &Elf) -> Option<u8> {
    let (minor, _) = NEW_IN
        .iter()
        .find(|(_, function)| elf.export(function).is_some())?;
    Some(*minor)
}

impl PythonReader {
    /// Fails if the process has no CPython, or one of a version that cannot be read.
    pub fn open(process: &Process, maps: &Maps) -> Result<Self> {
        let holders = maps
            .files
            .iter()
            .filter(|file| file.is_named("libpython3*"))
            .chain(maps.program(process));
        let mut holders = holders.filter_map(|file| Some((file, file.elf().ok()?)));
        let (file, elf) = holders
            .find(|(_, elf)| is_cpython(elf))
            .context("the process runs no CPython")?;
        let memory = Memory::of(process);
        let address = |name| file.export_address(&elf, name);
        let minor = address("Py_Version")
            .and_then(|variable| memory.word(variable, 0))
            .map(|version| (version >> 16) as u8)
            .or_else(|| minor_by_exports(&elf));
        let open = || {
            let runtime = address("_PyRuntime")?;
            let code_type = address("PyCode_Type")?;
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

    /// Whether the process has a CPython of any version.
    pub fn is_in(process: &Process, maps: &Maps) -> bool {
        let program = maps.program(process).and_then(|file| file.elf().ok());
        maps.find("libpython*").is_some() || program.is_some_and(|elf| is_cpython(&elf))
    }

    /// The address of the main interpreter. In the runtime, its pointer follows that of the first interpreter.
    fn interpreter(&self) -> Option<u64> {
        self.memory
            .word(self.runtime, self.layout.interpreters.checked_add(8)?)
    }

    pub fn collector(&self) -> Option<Collector> {
        // Up to 3.8 there is one for all interpreters.
        Collector::find(self.memory, self.runtime)
            .or_else(|| Collector::find(self.memory, self.interpreter()?))
    }

    /// Each thread that has a Python state: its id as the job sees it, and the address of that state.
    pub fn threads(&self) -> Vec<(u32, u64)> {
        let memory = self.memory;
        let first = self
            .interpreter()
            .and_then(|interpreter| memory.word(interpreter, self.layout.threads));
        let states = std::iter::successors(first, |state| memory.word(*state, NEXT_THREAD));
        let identify = |state| {
            let pthread = memory.word(state, self.layout.thread_id)?;
            Some((memory.word(pthread, TID)? as u32, state))
        };
        states
            .take_while(|state| *state != 0)
            .take(MAX_THREADS)
            .filter_map(identify)
            .collect()
    }

    /// A thread's frames, the innermost first. Returns `None` if the stack kept changing while it was read.
    pub fn stack(&mut self, state: u64) -> Option<Vec<Frame>> {
        Some(self.calls(state)?.into_iter().map(|call| call.frame).collect())
    }

    /// Like [`Self::stack`], with the means to read each frame's variables.
    pub fn calls(&mut self, state: u64) -> Option<Vec<PythonFrame>> {
        (0..STACK_ATTEMPTS).find_map(|_| self.try_calls(state))
    }

    fn try_calls(&mut self, state: u64) -> Option<Vec<PythonFrame>> {
        let raw_frames = self.walk(state)?;
        let describe = |raw: RawFrame| {
            Some(PythonFrame {
                frame: self.frame(&raw)?,
                address: raw.address,
                code: raw.code,
            })
        };
        raw_frames.into_iter().map(describe).collect()
    }

    /// Follows a thread's chain of frames. This is the part that must be quick.
    fn walk(&self, state: u64) -> Option<Vec<RawFrame>> {
        let layout = self.layout;
        let mut next = layout
            .frame
            .iter()
            .try_fold(state, |address, offset| self.memory.word(address, *offset))?;
        let mut frames = Vec::new();
        for _ in 0..MAX_FRAMES {
            if next == 0 {
                break;
            }
            let frame = self
                .memory
                .bytes(next, (layout.instruction + 8).max(FRAME_HEAD_BYTES))?;
            if layout.owner.is_none_or(|offset| frame.0[offset] != OWNED_BY_C) {
                frames.push(RawFrame {
                    address: next,
                    code: frame.word(layout.code)?,
                    instruction: frame.word(layout.instruction)?,
                });
            }
            next = frame.word(layout.back)?;
        }
        Some(frames)
    }

    /// Finds a frame's function, file and line.
    fn frame(&mut self, raw: &RawFrame) -> Option<Frame> {
        let offset = match (self.layout.bytecode, self.layout.table) {
            (Some(start), _) => raw.instruction.wrapping_sub(raw.code.wrapping_add(start as u64)) as i64,
            // 3.10 counts instructions of two bytes, and earlier versions count bytes.
            (None, LineEncoding::Ranges) => 2 * i64::from(raw.instruction as i32),
            (None, _) => i64::from(raw.instruction as i32),
        };
        let code = self.code_object(raw.code)?;
        let index = code.lines.partition_point(|range| i64::from(range.end) <= offset);
        Some(Frame {
            function: code.function.clone(),
            file: code.file.clone(),
            line: Some(code.lines.get(index).map_or(0, |range| range.line)),
        })
    }

    /// The code object at an address. Its names and lines are read only if it is new.
    fn code_object(&mut self, address: u64) -> Option<&CodeObject> {
        let layout = self.layout;
        let object = self
            .memory
            .bytes(address, layout.lines + 8)
            .filter(|object| object.word(TYPE) == Some(self.code_type))?;
        let fields = CodeFields {
            name: object.word(layout.name)?,
            file: object.word(layout.file)?,
            line_table: object.word(layout.lines)?,
            first_line: object.int(layout.first_line)?,
        };
        if self.codes.get(&address).is_none_or(|code| code.fields != fields) {
            let code = self.read_code_object(fields)?;
            if self.codes.len() == MAX_CODES {
                self.codes.clear();
            }
            self.codes.insert(address, code);
        }
        self.codes.get(&address)
    }

    fn read_code_object(&mut self, fields: CodeFields) -> Option<CodeObject> {
        let length = self
            .memory
            .word(fields.line_table, SIZE)
            .filter(|length| *length <= MAX_LINE_TABLE_BYTES)?;
        let table = self
            .memory
            .bytes(fields.line_table + BYTES_CONTENT as u64, length as usize)?;
        Some(CodeObject {
            fields,
            function: self.text(fields.name)?,
            file: self.text(fields.file)?,
            lines: lines::decode(self.layout.table, &table.0, fields.first_line),
        })
    }

    /// Reads a `str`. One of an unusual kind is read as `?`.
    pub(super) fn text(&mut self, address: u64) -> Option<Name> {
        const COMPACT: i32 = 1 << 5;
        const ASCII: i32 = 1 << 6;
        let head = self.memory.bytes(address, STRING_STATE + 8)?;
        let length = head.word(SIZE).filter(|length| *length <= MAX_TEXT_CHARS)? as usize;
        let state = head.int(STRING_STATE)?;
        // The bytes of each character.
        let width = state as usize >> 2 & 7;
        if state & COMPACT == 0 || ![1, 2, 4].contains(&width) {
            return Some(self.names.get("?"));
        }
        let offset = if state & ASCII != 0 {
            self.layout.ascii_characters
        } else {
            self.layout.other_characters
        };
        let bytes = self.memory.bytes(address + offset as u64, length * width)?.0;
        let character = |bytes: &[u8]| {
            let number = bytes
                .iter()
                .rev()
                .fold(0, |number, byte| number << 8 | u32::from(*byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        let text: String = bytes.chunks(width).map(character).collect();
        Some(self.names.get(text))
    }
}
