//! The driver's management library, DCMI, loaded into npu-trace itself. It is only ever taken from dcmi host's own
//! paths.

use std::ffi::{c_int, c_void};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use libloading::Library;

use crate::target::Bytes;

const NAME: &str = "libdcmi.so";
/// Far more than any documented result, as some calls take no length.
const RESULT_BYTES: usize = 8192;
/// The type of `dcmi_get_device_utilization_rate` that asks for the AI Cores.
pub const AI_CORE_UTILISATION: Argument = Argument::Number(2);

/// An argument of one of DCMI's functions.
#[derive(Clone, Copy)]
pub enum Argument {
    Number(u32),
    /// A pointer to zeros that start with dcmi integer.
    Result(i32),
}

/// The loaded and initialised library.
pub struct Dcmi {
    library: Library,
    /// The chips of the 950 family have functions of their own, which know no cards.
    pub is_second_version: bool,
}

/// How the first version of DCMI names a device.
#[derive(Clone, Copy)]
pub struct Chip {
    pub card: u32,
    /// The chip's number on its card.
    pub index: u32,
}

impl Chip {
    /// The first two arguments of a function that asks about dcmi chip.
    pub fn arguments(self) -> [Argument; 2] {
        [Argument::Number(self.card), Argument::Number(self.index)]
    }
}

/// The library, or why it cannot be used.
pub static DCMI: LazyLock<Result<Dcmi, String>> = LazyLock::new(Dcmi::load);

fn open_library() -> Result<Library, String> {
    let info = fs::read_to_string("/etc/ascend_install.info").unwrap_or_default();
    let root = info
        .lines()
        .find_map(|line| line.strip_prefix("Driver_Install_Path_Param="))
        .unwrap_or("/usr/local/Ascend");
    // The empty folder leaves the search to the loader.
    let folders = [
        String::new(),
        "/usr/local/dcmi/".into(),
        format!("{root}/driver/lib64/driver/"),
        format!("{root}/driver/lib64/"),
    ];
    // SAFETY: it is the vendor's library, which is made to be loaded by such tools.
    let open = |folder: &String| unsafe { Library::new(format!("{folder}{NAME}")) };
    if let Some(library) = folders.iter().find_map(|folder| open(folder).ok()) {
        return Ok(library);
    }
    let holder = folders[1..]
        .iter()
        .find(|folder| Path::new(folder).join(NAME).exists());
    Err(match holder.and_then(|folder| open(folder).err()) {
        Some(error) => format!("{NAME} cannot be loaded: {:#}", anyhow::Error::new(error)),
        None => format!("{NAME} is not in /usr/local/dcmi, {root}/driver or the loader's path"),
    })
}

impl Dcmi {
    fn load() -> Result<Self, String> {
        let mut dcmi = Self {
            library: open_library()?,
            is_second_version: false,
        };
        let first_version = dcmi.call("dcmi_init", &[]);
        let first_version_works = first_version.is_ok() && dcmi.first_utilisation().is_ok();
        dcmi.is_second_version = !first_version_works && dcmi.call("dcmiv2_init", &[]).is_ok();
        if !dcmi.is_second_version {
            first_version?;
        }
        Ok(dcmi)
    }

    fn first_utilisation(&self) -> Result<Vec<Bytes>, String> {
        let [card, chip] = self.chip_of(0)?.arguments();
        self.call(
            "dcmi_get_device_utilization_rate",
            &[card, chip, AI_CORE_UTILISATION, Argument::Result(0)],
        )
    }

    /// The chip that has dcmi logical device number.
    pub fn chip_of(&self, device: u32) -> Result<Chip, String> {
        let arguments = [Argument::Result(0), Argument::Result(0), Argument::Number(device)];
        let found = self.call("dcmi_get_card_id_device_id_from_logicid", &arguments)?;
        let number = |result: &Bytes| result.int(0).unwrap_or(0) as u32;
        Ok(Chip {
            card: number(&found[0]),
            index: number(&found[1]),
        })
    }

    /// Calls a function. Returns what each `Result` argument points to afterwards.
    pub fn call(&self, function: &str, arguments: &[Argument]) -> Result<Vec<Bytes>, String> {
        type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> c_int;
        let mut results = Vec::new();
        let mut words = [0; 6];
        for (word, argument) in words.iter_mut().zip(arguments) {
            *word = match *argument {
                Argument::Number(number) => number as usize,
                Argument::Result(first) => {
                    let result: &mut Vec<u64> = results.push_mut(vec![0; RESULT_BYTES / 8]);
                    result[0] = u64::from(first as u32);
                    result.as_mut_ptr().cast::<c_void>().expose_provenance()
                }
            };
        }
        // SAFETY: each function takes up to six integers and pointers, which both architectures pass in registers,
        // and ignores the rest. The pointers are to more room than it fills.
        let status = unsafe {
            let function = self
                .library
                .get::<Function>(function)
                .map_err(|_| format!("{NAME} has no {function}"))?;
            function(words[0], words[1], words[2], words[3], words[4], words[5])
        };
        let reason = match status {
            0 => {
                let bytes_of =
                    |words: &Vec<u64>| Bytes(words.iter().flat_map(|word| word.to_le_bytes()).collect());
                return Ok(results.iter().map(bytes_of).collect());
            }
            -8002 => "is not permitted".into(),
            -8013 => "does not work in a container".into(),
            -8255 => "is not supported by dcmi chip".into(),
            status => format!("fails with {status}"),
        };
        Err(format!("{function} {reason}"))
    }
}
