//! Finds the classes of process groups in torch's libraries.

use crate::plan::getter_offset;
use crate::target::{MappedFile, Maps, Memory};

pub const GLOO: &str = "gloo";
const MAX_MEMBER_OFFSET: usize = 8192;
/// An object points this far into its class's virtual table, past the offset to the top and the type information.
const VIRTUAL_TABLE_HEAD_BYTES: u64 = 16;

struct Backend {
    name: &'static str,
    library: &'static str,
    mangled_class: &'static str,
}

const BACKENDS: [Backend; 2] = [
    Backend {
        name: "hccl",
        library: "libtorch_npu.so",
        mangled_class: "8c10d_npu16ProcessGroupHCCL",
    },
    Backend {
        name: GLOO,
        library: "libtorch_cpu.so",
        mangled_class: "4c10d16ProcessGroupGloo",
    },
];

/// One backend's class of process groups. The addresses of virtual tables are as an object holds them.
pub struct GroupClass {
    pub backend: &'static str,
    /// The virtual table of a group.
    pub table: u64,
    /// The virtual table of a group's watchdog, in releases in which that is an object.
    pub watchdog_table: Option<u64>,
    /// The virtual table of an operation that a group has issued.
    pub work_table: Option<u64>,
    /// The address of the default group.
    pub default_group: Option<u64>,
    /// In a group: the number of collectives that it has issued.
    pub sequence_offset: usize,
}

impl GroupClass {
    /// The classes of the backends that the process has loaded.
    pub fn all(maps: &Maps, memory: Memory) -> Vec<Self> {
        BACKENDS
            .iter()
            .filter_map(|backend| Self::find(backend, maps, memory))
            .collect()
    }

    fn find(backend: &Backend, maps: &Maps, memory: Memory) -> Option<Self> {
        let class = backend.mangled_class;
        let file = maps.find(backend.library)?;
        let elf = file.elf().ok()?;
        let table = |inner: &str| {
            Some(file.export_address(&elf, &format!("_ZTVN{class}{inner}E"))? + VIRTUAL_TABLE_HEAD_BYTES)
        };
        Some(Self {
            backend: backend.name,
            sequence_offset: member_offset(file, &format!("_ZN{class}25getSequenceNumberForGroupEv"))?,
            table: table("")?,
            watchdog_table: table("8Watchdog"),
            work_table: table("8WorkHCCL"),
            default_group: file
                .export_address(&elf, &format!("_ZN{class}7global_E"))
                .and_then(|variable| memory.word(variable, 0)),
        })
    }
}

/// The offset of the `OpType` in torch's `Work`.
pub fn op_type_offset(maps: &Maps) -> Option<usize> {
    member_offset(maps.find("libtorch_cpu.so")?, "_ZNK4c10d4Work14retrieveOpTypeEv")
}

/// The offset of the member that a getter returns.
fn member_offset(file: &MappedFile, getter: &str) -> Option<usize> {
    let elf = file.elf().ok()?;
    let functions = elf.functions(&[getter]).ok()?;
    let code = elf.code(functions[0].first()?)?;
    getter_offset(&code).filter(|offset| *offset < MAX_MEMBER_OFFSET)
}
