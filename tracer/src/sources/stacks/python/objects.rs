//! The job's Python objects: variables, attributes and numbers. As with stacks, anything may change while it is read.

use tracer_analysis::model::Name;

use super::layout::{Attributes, Keys};
use super::{Activation, Python};

const TYPE: usize = 8;
const SIZE: usize = 16;
/// In a type.
const TYPE_NAME: usize = 24;
const TYPE_FLAGS: usize = 168;
const BASE: usize = 256;
const DICT_OFFSET: usize = 288;
const MANAGED_DICT: u64 = 1 << 4;
const INLINE_VALUES: u64 = 1 << 2;
const DICT_SUBCLASS: u64 = 1 << 29;
const MAX_ENTRIES: u64 = 4096;
const MAX_LOCALS: usize = 256;
const MAX_ITEMS: u64 = 16;
const MAX_BASES: usize = 16;

impl Python {
    /// Its class's name, and those of the first bases above that.
    pub fn classes(&self, object: u64) -> Vec<String> {
        let base = |class: &u64| self.memory.word(*class, BASE).filter(|it| *it != 0);
        let name = |class: u64| {
            let bytes = self.memory.up_to(self.memory.word(class, TYPE_NAME)?, 64).0;
            Some(String::from_utf8_lossy(bytes.split(|it| *it == 0).next()?).into_owned())
        };
        std::iter::successors(self.memory.word(object, TYPE), base)
            .take(MAX_BASES)
            .map_while(name)
            .collect()
    }

    pub fn is_a(&self, object: u64, class: &str) -> bool {
        self.classes(object).iter().any(|it| it == class)
    }

    /// The arguments come first. One that is not set is 0.
    pub fn locals(&self, call: &Activation) -> Vec<u64> {
        self.slots(call).into_iter().map(|it| self.content(it)).collect()
    }

    /// `self`, in a method.
    pub fn first_argument(&self, call: &Activation) -> Option<u64> {
        self.slots(call).first().map(|it| self.content(*it))
    }

    fn slots(&self, call: &Activation) -> Vec<u64> {
        let (memory, layout) = (self.memory, self.layout);
        let count = memory
            .bytes(call.code + layout.local_count as u64, 4)
            .and_then(|it| it.int(0));
        let count = usize::try_from(count.unwrap_or(0)).unwrap_or(0).min(MAX_LOCALS);
        let cells = layout
            .cells
            .and_then(|at| memory.word(memory.word(call.code, at)?, SIZE));
        let cells = (cells.unwrap_or(0) as usize).min(MAX_LOCALS);
        let bytes = memory.up_to(call.address + layout.locals as u64, 8 * (count + cells));
        let mut slots: Vec<u64> = bytes.words().map(|it| it.1).collect();
        let arguments = layout
            .cells
            .and_then(|at| memory.bytes(memory.word(call.code, at + 8)?, 8 * cells));
        for (cell, (_, argument)) in arguments.iter().flat_map(|it| it.words()).enumerate() {
            if argument < count as u64 && count + cell < slots.len() {
                slots[argument as usize] = slots[count + cell];
            }
        }
        slots
    }

    /// A variable that an inner function uses is in a cell.
    fn content(&self, variable: u64) -> u64 {
        if self.is_a(variable, "cell") {
            self.memory.word(variable, 16).unwrap_or(0)
        } else {
            variable
        }
    }

    /// The address of the dict of its module's variables.
    pub fn globals(&self, call: &Activation) -> Option<u64> {
        self.memory.word(call.address, self.layout.globals)
    }

    /// Of a small list or tuple, or of a dict.
    pub fn items(&self, object: u64) -> Vec<u64> {
        let first = match self
            .classes(object)
            .iter()
            .find(|it| ["list", "tuple", "dict"].contains(&it.as_str()))
        {
            Some(class) if class == "dict" => return values(self.entries(object)),
            Some(class) if class == "list" => self.memory.word(object, 24),
            Some(_) => Some(object + 24),
            None => None,
        };
        let count = self.memory.word(object, SIZE).filter(|it| *it <= MAX_ITEMS);
        let bytes = first
            .zip(count)
            .map(|(first, count)| self.memory.up_to(first, 8 * count as usize));
        bytes
            .iter()
            .flat_map(|it| it.words().map(|(_, word)| word))
            .collect()
    }

    /// The values in its own `__dict__`.
    pub fn attributes(&self, object: u64) -> Vec<u64> {
        values(self.own_entries(object))
    }

    /// One that is in its own `__dict__`.
    pub fn attribute(&mut self, object: u64, name: &'static str) -> Option<u64> {
        let entries = self.own_entries(object)?;
        // The names of attributes are interned, so the address is all that has to be compared from then on.
        let known = self
            .interned
            .get(name)
            .and_then(|known| entries.iter().find(|it| it.0 == *known));
        let (key, value) = *known.or_else(|| {
            entries
                .iter()
                .find(|it| self.text(it.0).is_some_and(|it: Name| &*it == name))
        })?;
        self.interned.insert(name, key);
        Some(value)
    }

    /// An `int` or a `bool` from 0 to 2^30.
    pub fn number(&self, object: u64) -> Option<u64> {
        self.is_a(object, "int").then_some(())?;
        let (size, digit) = (
            self.memory.word(object, SIZE)?,
            self.memory.word(object, 24)? as u32,
        );
        let digits = if self.layout.has_tagged_ints {
            size >> 3 | (size & 2) << 32
        } else {
            size
        };
        [Some(0), Some(digit.into())]
            .get(digits as usize)
            .copied()
            .flatten()
    }

    fn own_entries(&self, object: u64) -> Option<Vec<(u64, u64)>> {
        let (memory, class) = (self.memory, self.memory.word(object, TYPE)?);
        let flags = memory.word(class, TYPE_FLAGS)?;
        let shared = |values: u64| self.read_entries(memory.word(class, self.layout.shared_keys)?, values);
        let before = |bytes: u64| memory.word(object.checked_sub(bytes)?, 0);
        match self.layout.attributes {
            Attributes::InDict => self.entries(self.dict_at_offset(object, class)?),
            _ if flags & MANAGED_DICT == 0 => self.entries(self.dict_at_offset(object, class)?),
            Attributes::DictAndValues => match before(24)? {
                0 => shared(before(32)?),
                dict => self.entries(dict),
            },
            Attributes::DictOrValues => match before(24)? {
                values if values & 1 == 1 => shared(values + 1),
                dict => self.entries(dict),
            },
            Attributes::Inline => match before(24)? {
                0 => shared(Some(object + 16).filter(|_| flags & INLINE_VALUES != 0)?),
                dict => self.entries(dict),
            },
        }
    }

    fn dict_at_offset(&self, object: u64, class: u64) -> Option<u64> {
        self.memory.word(
            object,
            self.memory
                .word(class, DICT_OFFSET)
                .filter(|it| (1..4096).contains(it))? as usize,
        )
    }

    fn entries(&self, dict: u64) -> Option<Vec<(u64, u64)>> {
        let flags = self.memory.word(self.memory.word(dict, TYPE)?, TYPE_FLAGS)?;
        (flags & DICT_SUBCLASS != 0).then_some(())?;
        self.read_entries(self.memory.word(dict, 32)?, self.memory.word(dict, 40)?)
    }

    /// Each key with its value. Where objects of one class share the keys, the values are apart.
    fn read_entries(&self, keys: u64, values: u64) -> Option<Vec<(u64, u64)>> {
        let head = self.memory.bytes(keys, 40)?;
        let (count, start, words) = match self.layout.keys {
            Keys::Sized => {
                let size = head.word(8).filter(|it| *it <= 4 * MAX_ENTRIES)?;
                (head.word(32)?, 40 + size * if size > 0xff { 2 } else { 1 }, 3)
            }
            Keys::Logarithmic => {
                let (index_bytes, has_hashes) = (1u64.checked_shl(head.0[9].into())?, head.0[10] == 0);
                (
                    head.word(24)?,
                    32u64.checked_add(index_bytes)?,
                    if has_hashes { 3 } else { 2 },
                )
            }
        };
        let count = Some(count).filter(|it| *it <= MAX_ENTRIES)? as usize;
        let table = self.memory.bytes(keys.checked_add(start)?, 8 * words * count)?;
        let header = if self.layout.attributes == Attributes::Inline {
            8
        } else {
            0
        };
        let apart = (values != 0).then(|| self.memory.up_to(values.wrapping_add(header), 8 * count));
        let entry = |nth: usize| {
            let key = 8 * (words * nth + words - 2);
            let value = apart
                .as_ref()
                .map_or(table.word(key + 8), |it| it.word(8 * nth))?;
            Some((table.word(key)?, value)).filter(|_| value != 0)
        };
        Some((0..count).filter_map(entry).collect())
    }
}

fn values(entries: Option<Vec<(u64, u64)>>) -> Vec<u64> {
    entries.into_iter().flatten().map(|it| it.1).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::path::{Path, PathBuf};
    use std::process::{Command, Stdio};

    use super::*;
    use crate::target::{Maps, Process};

    const SCRIPT: &str = "
import sys
class State:
    def __init__(self): self.done, self.count = False, 514
class Base: pass
class Engine(Base):
    def __init__(self):
        self.state, self.seen = State(), State()
        vars(self.seen)
        for number in range(300): setattr(self, f'n{number}', number)
    def wait(self, members):
        print(flush=True); sys.stdin.read(); return lambda: self
marker = 70000
Engine().wait([State(), -1])
";

    #[test]
    fn variables_and_attributes_are_read_in_every_python() {
        let tools = std::env::var_os("NPU_TRACE_TOOLS").map_or("target/tools".into(), PathBuf::from);
        let pythons = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("..")
            .join(tools)
            .join("pythons");
        if !pythons.exists() {
            assert_ne!(
                std::env::var("CI").as_deref(),
                Ok("true"),
                "`cargo xtask setup` installs the Pythons"
            );
            return eprintln!("SKIPPED: it needs the Pythons");
        }
        for minor in 8..=13 {
            let mut command = Command::new(pythons.join(format!("3.{minor}/bin/python")));
            let mut child = command
                .args(["-c", SCRIPT])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            BufReader::new(child.stdout.as_mut().unwrap())
                .read_line(&mut String::new())
                .unwrap();
            let process = Process::open(child.id()).unwrap();
            let mut python = Python::open(&process, &Maps::read(&process).unwrap()).unwrap();
            let call = python.calls(python.threads()[0].1).unwrap().remove(0);

            let engine = python.first_argument(&call).unwrap();
            assert_eq!(python.classes(engine), ["Engine", "Base", "object"], "3.{minor}");
            let members = python.items(python.locals(&call)[1]);
            let [state, seen] = ["state", "seen"].map(|it| python.attribute(engine, it).unwrap());
            let wanted = [
                (engine, "n299"),
                (state, "count"),
                (seen, "count"),
                (members[0], "done"),
                (state, "n1"),
            ];
            let found =
                wanted.map(|(object, name)| python.attribute(object, name).and_then(|it| python.number(it)));
            assert_eq!(
                found,
                [Some(299), Some(514), Some(514), Some(0), None],
                "3.{minor}"
            );
            assert_eq!((members.len(), python.number(members[1])), (2, None));
            let globals = python.items(python.globals(&call).unwrap());
            assert!(
                globals.iter().any(|it| python.number(*it) == Some(70000)),
                "3.{minor}"
            );
            drop(child.stdin.take());
            child.wait().unwrap();
        }
    }
}
