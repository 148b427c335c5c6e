//! The job's Python objects: variables, attributes and numbers. As with stacks, anything may change while it is read.

use tracer_analysis::model::Name;

use super::dicts::{DictEntry, DictReader};
use super::interpreter::{PythonFrame, PythonReader};
use super::layout::{SIZE, TYPE};

/// In a class: its name.
const TYPE_NAME: usize = 24;
/// In a class: its first base.
const BASE: usize = 256;
/// In a class: its own `__dict__`.
const TYPE_DICT: usize = 264;
/// In a cell: the variable's value.
const CELL_CONTENT: usize = 16;
/// What follows the head of an object of varying length: a tuple's items, a list's pointer to its items, an int's
/// digits.
const BODY: usize = 24;
const MAX_CLASS_NAME_BYTES: usize = 64;
const MAX_LOCALS: usize = 256;
const MAX_ITEMS: u64 = 16;
const MAX_BASES: usize = 16;

impl PythonReader {
    /// The name of an object's class, then that of the class's first base, and so on.
    pub fn classes(&self, object: u64) -> Vec<String> {
        let name = |class: u64| {
            let bytes = self
                .memory
                .up_to(self.memory.word(class, TYPE_NAME)?, MAX_CLASS_NAME_BYTES)
                .0;
            Some(String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?).into_owned())
        };
        self.class_chain(object).map_while(name).collect()
    }

    fn class_chain(&self, object: u64) -> impl Iterator<Item = u64> {
        let base = |class: &u64| self.memory.word(*class, BASE).filter(|base| *base != 0);
        std::iter::successors(self.memory.word(object, TYPE), base).take(MAX_BASES)
    }

    /// The names of the methods and other attributes that an object has from its [classes](Self::classes).
    pub fn class_attribute_names(&mut self, object: u64) -> Vec<Name> {
        let entries: Vec<DictEntry> = self
            .class_chain(object)
            .filter_map(|class| self.dicts().entries(self.memory.word(class, TYPE_DICT)?))
            .flatten()
            .collect();
        entries.iter().filter_map(|entry| self.text(entry.key)).collect()
    }

    pub fn is_a(&self, object: u64, class: &str) -> bool {
        self.classes(object).iter().any(|name| name == class)
    }

    /// The addresses of a call's variables. The arguments come first, and a variable that is not set is 0.
    pub fn locals(&self, call: &PythonFrame) -> Vec<u64> {
        self.slots(call)
            .into_iter()
            .map(|slot| self.unwrap_cell(slot))
            .collect()
    }

    /// `self`, in a method.
    pub fn first_argument(&self, call: &PythonFrame) -> Option<u64> {
        self.slots(call).first().map(|slot| self.unwrap_cell(*slot))
    }

    /// A frame's variables and cells. An argument that has been moved to a cell is replaced by that cell.
    fn slots(&self, call: &PythonFrame) -> Vec<u64> {
        let memory = self.memory;
        let layout = self.layout;
        let count = memory
            .bytes(call.code + layout.local_count as u64, 4)
            .and_then(|bytes| bytes.int(0));
        let count = usize::try_from(count.unwrap_or(0)).unwrap_or(0).min(MAX_LOCALS);
        let cells = layout
            .cells
            .and_then(|offset| memory.word(memory.word(call.code, offset)?, SIZE));
        let cells = (cells.unwrap_or(0) as usize).min(MAX_LOCALS);
        let bytes = memory.up_to(call.address + layout.locals as u64, 8 * (count + cells));
        let mut slots: Vec<u64> = bytes.words().map(|(_, word)| word).collect();
        let cell_arguments = layout
            .cells
            .and_then(|offset| memory.bytes(memory.word(call.code, offset + 8)?, 8 * cells))
            .unwrap_or_default();
        for (cell, (_, argument)) in cell_arguments.words().enumerate() {
            if argument < count as u64 && count + cell < slots.len() {
                slots[argument as usize] = slots[count + cell];
            }
        }
        slots
    }

    /// A variable that an inner function uses is in a cell.
    fn unwrap_cell(&self, variable: u64) -> u64 {
        if self.is_a(variable, "cell") {
            self.memory.word(variable, CELL_CONTENT).unwrap_or(0)
        } else {
            variable
        }
    }

    /// The address of the dict that holds the variables of a call's module.
    pub fn globals(&self, call: &PythonFrame) -> Option<u64> {
        self.memory.word(call.address, self.layout.globals)
    }

    /// The items of a small list or tuple, or the values of a dict. Any other object has none.
    pub fn items(&self, object: u64) -> Vec<u64> {
        let classes = self.classes(object);
        let container = classes
            .iter()
            .map(String::as_str)
            .find(|class| ["list", "tuple", "dict"].contains(class));
        let first = match container {
            Some("dict") => return values(self.dicts().entries(object)),
            Some("list") => self.memory.word(object, BODY),
            Some(_) => Some(object + BODY as u64),
            None => None,
        };
        let count = self.memory.word(object, SIZE).filter(|count| *count <= MAX_ITEMS);
        let Some((first, count)) = first.zip(count) else {
            return Vec::new();
        };
        let bytes = self.memory.up_to(first, 8 * count as usize);
        bytes.words().map(|(_, word)| word).collect()
    }

    /// The values in an object's own `__dict__`.
    pub fn attributes(&self, object: u64) -> Vec<u64> {
        values(self.dicts().attributes(object))
    }

    /// The value of an attribute that is in an object's own `__dict__`.
    pub fn attribute(&mut self, object: u64, name: &'static str) -> Option<u64> {
        let entries = self.dicts().attributes(object)?;
        // The names of attributes are interned, so the address is all that has to be compared from then on.
        if let Some(key) = self.interned.get(name)
            && let Some(entry) = entries.iter().find(|entry| entry.key == *key)
        {
            return Some(entry.value);
        }
        let entry = entries
            .iter()
            .find(|entry| self.text(entry.key).is_some_and(|key| &*key == name))?;
        self.interned.insert(name, entry.key);
        Some(entry.value)
    }

    /// The value of an `int` or a `bool`, if it is from 0 to 2^30.
    pub fn number(&self, object: u64) -> Option<u64> {
        const NEGATIVE_TAG: u64 = 2;
        if !self.is_a(object, "int") {
            return None;
        }
        let size = self.memory.word(object, SIZE)?;
        let first_digit = self.memory.word(object, BODY)? as u32;
        // Without tags, a negative number has a negative size.
        let digits = if !self.layout.has_tagged_ints {
            size
        } else if size & NEGATIVE_TAG == 0 {
            size >> 3
        } else {
            return None;
        };
        match digits {
            0 => Some(0),
            1 => Some(first_digit.into()),
            _ => None,
        }
    }

    /// The value of an attribute that is a small number.
    pub fn number_attribute(&mut self, object: u64, name: &'static str) -> Option<u64> {
        let value = self.attribute(object, name)?;
        self.number(value)
    }

    fn dicts(&self) -> DictReader<'_> {
        DictReader {
            memory: self.memory,
            layout: &self.layout,
        }
    }
}

fn values(entries: Option<Vec<DictEntry>>) -> Vec<u64> {
    entries.into_iter().flatten().map(|entry| entry.value).collect()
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
            // Unlike `eprintln!`, this is not swallowed when the test passes.
            let _ = std::io::Write::write_all(&mut std::io::stderr(), b"SKIPPED: it needs the Pythons\n");
            return;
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
            let mut python = PythonReader::open(&process, &Maps::read(&process).unwrap()).unwrap();
            let (_, thread_state) = python.threads()[0];
            let call = python.calls(thread_state).unwrap().remove(0);

            let engine = python.first_argument(&call).unwrap();
            assert_eq!(python.classes(engine), ["Engine", "Base", "object"], "3.{minor}");
            assert!(
                python.class_attribute_names(engine).contains(&"wait".into()),
                "3.{minor}"
            );
            let members = python.items(python.locals(&call)[1]);
            let state = python.attribute(engine, "state").unwrap();
            let seen = python.attribute(engine, "seen").unwrap();
            let wanted = [
                (engine, "n299"),
                (state, "count"),
                (seen, "count"),
                (members[0], "done"),
                (state, "n1"),
            ];
            let found = wanted.map(|(object, name)| python.number_attribute(object, name));
            assert_eq!(
                found,
                [Some(299), Some(514), Some(514), Some(0), None],
                "3.{minor}"
            );
            assert_eq!(members.len(), 2);
            assert_eq!(python.number(members[1]), None);
            let globals = python.items(python.globals(&call).unwrap());
            assert!(
                globals.iter().any(|value| python.number(*value) == Some(70000)),
                "3.{minor}"
            );
            drop(child.stdin.take());
            child.wait().unwrap();
        }
    }
}
