//! Where each CPython keeps what a stack is made of. The offsets are the same on x86-64 and aarch64.

use super::lines::Table;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// In `_PyRuntime`: the first interpreter. In that: its first thread.
    pub interpreters: usize,
    pub threads: usize,
    /// In a thread's state: its `pthread_t`, and the way to its innermost frame.
    pub thread_id: usize,
    pub frame: &'static [usize],
    /// In a frame.
    pub back: usize,
    pub code: usize,
    pub instruction: usize,
    /// The byte that says that it only stands for a call from C.
    pub owner: Option<usize>,
    /// In a code object.
    pub file: usize,
    pub name: usize,
    pub first_line: usize,
    pub lines: usize,
    /// Where frames point at their instruction, in place of counting it.
    pub bytecode: Option<usize>,
    pub table: Table,
    /// Where the characters start in a string that is ASCII, and in any other.
    pub characters: [usize; 2],
    /// In a frame: its variables, and the dict of its module's. In its code: the number of the first.
    pub locals: usize,
    pub globals: usize,
    pub local_count: usize,
    /// In code whose cells follow its variables: the names of those, and then which argument each of them holds.
    pub cells: Option<usize>,
    pub attributes: Attributes,
    pub keys: Keys,
    /// In a class: the keys that its objects share.
    pub shared_keys: usize,
    /// An `int` has its sign in the low bits of its size.
    pub has_tagged_ints: bool,
}

/// Where an object has them. All but the first are before its start, or for `Inline`, after its head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attributes {
    InDict,
    DictAndValues,
    DictOrValues,
    Inline,
}

/// How a dict's keys say the size of the index before their entries.
#[derive(Clone, Copy, Debug)]
pub enum Keys {
    Sized,
    Logarithmic,
}

pub const NEXT_THREAD: usize = 8;
pub const OWNED_BY_C: u8 = 3;

const V8: Layout = Layout {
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
    table: Table::Starts,
    characters: [48, 72],
    locals: 360,
    globals: 48,
    local_count: 28,
    cells: Some(88),
    attributes: Attributes::InDict,
    keys: Keys::Sized,
    shared_keys: 0,
    has_tagged_ints: false,
};

const V11: Layout = Layout {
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
    table: Table::Locations,
    locals: 72,
    globals: 8,
    local_count: 76,
    cells: None,
    attributes: Attributes::DictAndValues,
    keys: Keys::Logarithmic,
    shared_keys: 872,
    ..V8
};

const V12: Layout = Layout {
    threads: 72,
    thread_id: 136,
    frame: &[56, 0],
    back: 8,
    code: 0,
    owner: Some(70),
    first_line: 68,
    bytecode: Some(192),
    characters: [40, 56],
    globals: 24,
    local_count: 72,
    attributes: Attributes::DictOrValues,
    shared_keys: 880,
    has_tagged_ints: true,
    ..V11
};

impl Layout {
    /// `published` gives a word of the table of offsets with which `_PyRuntime` starts from 3.13 on.
    pub fn of(minor: u8, published: impl Fn(usize) -> Option<u64>) -> Option<Self> {
        const FREE_THREADED: usize = 16;
        Some(match minor {
            8 | 9 => V8,
            10 => Self {
                instruction: 96,
                table: Table::Ranges,
                locals: 352,
                ..V8
            },
            11 => V11,
            12 => V12,
            13 if published(FREE_THREADED)? == 0 => Self {
                interpreters: published(40)? as usize,
                threads: published(72)? as usize,
                thread_id: 152,
                frame: &[72],
                bytecode: Some(200),
                attributes: Attributes::Inline,
                ..V12
            },
            _ => return None,
        })
    }
}
