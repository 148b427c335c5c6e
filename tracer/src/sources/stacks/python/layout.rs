//! The offsets of CPython's fields, for each version. They are the same on x86-64 and aarch64.
//!
//! Offsets that no supported version has changed are constants in the files that use them. For a new version, check
//! those too: `interpreter`, `objects`, `dicts` and `garbage_collector`.

use super::lines::LineEncoding;

/// The offsets of the fields that we read, in one version of CPython.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// In `_PyRuntime`: the pointer to the first interpreter.
    pub interpreters: usize,
    /// In an interpreter: the pointer to its first thread's state.
    pub threads: usize,
    /// In a thread's state: its `pthread_t`.
    pub thread_id: usize,
    /// The offsets of the pointers that lead from a thread's state to its innermost frame.
    pub frame: &'static [usize],
    /// In a frame: its caller's frame.
    pub back: usize,
    /// In a frame: its code object.
    pub code: usize,
    /// In a frame: its current instruction.
    pub instruction: usize,
    /// In a frame: the byte that is [`OWNED_BY_C`] if the frame only stands for a call from C.
    pub owner: Option<usize>,
    /// In a code object: its file's name, its function's name, its first line and its table of lines.
    pub file: usize,
    pub name: usize,
    pub first_line: usize,
    pub lines: usize,
    /// In a code object: its bytecode, in versions whose frames point at their instruction and do not count it.
    pub bytecode: Option<usize>,
    pub table: LineEncoding,
    /// In a string that is ASCII: its characters.
    pub ascii_characters: usize,
    /// In any other string: its characters.
    pub other_characters: usize,
    /// In a frame: its variables.
    pub locals: usize,
    /// In a frame: the dict of its module's variables.
    pub globals: usize,
    /// In a code object: how many variables its frames have.
    pub local_count: usize,
    /// In a code object, in versions whose cells follow the variables: the names of the cells. The next field says
    /// which argument each cell holds.
    pub cells: Option<usize>,
    pub attributes: AttributeStorage,
    pub keys: DictKeysFormat,
    /// In a class: the keys that its objects share.
    pub shared_keys: usize,
    /// An `int` has its sign in the low bits of its size.
    pub has_tagged_ints: bool,
}

/// Where an object keeps its attributes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttributeStorage {
    /// In a dict, at the offset that its class gives.
    InDict,
    /// Before the object's start are a pointer to a dict and a pointer to bare values.
    DictAndValues,
    /// Before the object's start is one pointer, whose lowest bit says which of the two it points to.
    DictOrValues,
    /// The values follow the object's head, unless there is a pointer to a dict before its start.
    Inline,
}

/// How a dict's keys say the size of the index before their entries.
#[derive(Clone, Copy, Debug)]
pub enum DictKeysFormat {
    /// As a number of slots.
    Sized,
    /// As the logarithm of a number of bytes.
    Logarithmic,
}

/// In a thread's state: the pointer to the next thread's state.
pub const NEXT_THREAD: usize = 8;
pub const OWNED_BY_C: u8 = 3;

/// In any object: its class.
pub const TYPE: usize = 8;
/// In an object of varying length: that length.
pub const SIZE: usize = 16;

const PYTHON_3_8: Layout = Layout {
    interpreters: 32,
    threads: 8,
    thread_id: 176,
    frame: &[24],
    back: 24,
    code: 32,
    instruction: 104,
    owner: None,
    file: 104,
    name: 112,
    first_line: 40,
    lines: 120,
    bytecode: None,
    table: LineEncoding::Starts,
    ascii_characters: 48,
    other_characters: 72,
    locals: 360,
    globals: 48,
    local_count: 28,
    cells: Some(88),
    attributes: AttributeStorage::InDict,
    keys: DictKeysFormat::Sized,
    shared_keys: 0,
    has_tagged_ints: false,
};

const PYTHON_3_11: Layout = Layout {
    interpreters: 40,
    threads: 16,
    thread_id: 152,
    frame: &[56, 8],
    back: 48,
    instruction: 56,
    file: 112,
    name: 128,
    first_line: 72,
    lines: 136,
    bytecode: Some(184),
    table: LineEncoding::Locations,
    locals: 72,
    globals: 8,
    local_count: 76,
    cells: None,
    attributes: AttributeStorage::DictAndValues,
    keys: DictKeysFormat::Logarithmic,
    shared_keys: 872,
    ..PYTHON_3_8
};

const PYTHON_3_12: Layout = Layout {
    threads: 72,
    thread_id: 136,
    frame: &[56, 0],
    back: 8,
    code: 0,
    owner: Some(70),
    first_line: 68,
    bytecode: Some(192),
    ascii_characters: 40,
    other_characters: 56,
    globals: 24,
    local_count: 72,
    attributes: AttributeStorage::DictOrValues,
    shared_keys: 880,
    has_tagged_ints: true,
    ..PYTHON_3_11
};

impl Layout {
    /// The layout of Python 3.`minor`, if it can be read.
    ///
    /// `published` gives a word of the table of offsets with which `_PyRuntime` starts from 3.13 on.
    pub fn of(minor: u8, published: impl Fn(usize) -> Option<u64>) -> Option<Self> {
        const FREE_THREADED: usize = 16;
        const INTERPRETERS_HEAD: usize = 40;
        const THREADS_HEAD: usize = 72;
        Some(match minor {
            8 | 9 => PYTHON_3_8,
            10 => Self {
                instruction: 96,
                table: LineEncoding::Ranges,
                locals: 352,
                ..PYTHON_3_8
            },
            11 => PYTHON_3_11,
            12 => PYTHON_3_12,
            13 if published(FREE_THREADED)? == 0 => Self {
                interpreters: published(INTERPRETERS_HEAD)? as usize,
                threads: published(THREADS_HEAD)? as usize,
                thread_id: 152,
                frame: &[72],
                bytecode: Some(200),
                attributes: AttributeStorage::Inline,
                ..PYTHON_3_12
            },
            _ => return None,
        })
    }
}
