//! The driver's management library, loaded into npu-trace itself. It is only ever taken from this host's own paths.

use std::ffi::{c_int, c_void};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use libloading::Library;

use crate::target::Bytes;

const NAME: &str = "libdcmi.so";
/// Far more than any documented result, as some calls take no length.
const RESULT_BYTES: usize = 8192;

/// An argument of one of its functions.
#[derive(Clone, Copy)]
pub enum Argument {
    Number(u32),
    /// A pointer to zeros that start with this integer.
    Result(i32),
}

pub struct Dcmi {
    library: Library,
    /// The chips of the 950 family have functions of their own, which know no cards.
    pub is_second_version: bool,
}

/// Or why there is none.
pub static DCMI: LazyLock<Result<Dcmi, String>> = LazyLock::new(Dcmi::load);

impl Dcmi {
    fn load() -> Result<Self, String> {
        let info = fs::read_to_string("/etc/ascend_install.info").unwrap_or_default();
        let root = info
            .lines()
            .find_map(|it| it.strip_prefix("Driver_Install_Path_Param="))
            .unwrap_or("/usr/local/Ascend");
        let folders = [
            String::new(),
            "/usr/local/dcmi/".into(),
            format!("{root}/driver/lib64/driver/"),
            format!("{root}/driver/lib64/"),
        ];
        // SAFETY: it is the vendor's library, which is made to be loaded by such tools.
        let open = |folder: &String| unsafe { Library::new(format!("{folder}{NAME}")) };
        let library = folders
            .iter()
            .find_map(|folder| open(folder).ok())
            .ok_or_else(|| {
                let holder = folders[1..]
                    .iter()
                    .find(|folder| Path::new(folder).join(NAME).exists());
                match holder.and_then(|folder| open(folder).err()) {
                    Some(error) => format!("{NAME} cannot be loaded: {:#}", anyhow::Error::new(error)),
                    None => format!("{NAME} is not in /usr/local/dcmi, {root}/driver or the loader's path"),
                }
            })?;
        let mut this = Self {
            library,
            is_second_version: false,
        };
        let first = this.call("dcmi_init", &[]);
        this.is_second_version =
            (first.is_err() || this.first_utilisation().is_err()) && this.call("dcmiv2_init", &[]).is_ok();
        if this.is_second_version {
            Ok(this)
        } else {
            first.map(|_| this)
        }
    }

    fn first_utilisation(&self) -> Result<Vec<Bytes>, String> {
        let [card, chip] = self.chip_of(0)?.map(Argument::Number);
        self.call(
            "dcmi_get_device_utilization_rate",
            &[card, chip, Argument::Number(2), Argument::Result(0)],
        )
    }

    /// The card, and the chip on it.
    pub fn chip_of(&self, device: u32) -> Result<[u32; 2], String> {
        let arguments = [Argument::Result(0), Argument::Result(0), Argument::Number(device)];
        let found = self.call("dcmi_get_card_id_device_id_from_logicid", &arguments)?;
        Ok([0, 1].map(|it| found[it].int(0).unwrap_or(0) as u32))
    }

    /// Gives what each `Result` points to afterwards.
    pub fn call(&self, function: &str, arguments: &[Argument]) -> Result<Vec<Bytes>, String> {
        type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> c_int;
        let (mut results, mut words) = (Vec::new(), [0; 6]);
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
                return Ok(results
                    .iter()
                    .map(|it| Bytes(it.iter().flat_map(|word| word.to_le_bytes()).collect()))
                    .collect());
            }
            -8002 => "is not permitted".into(),
            -8013 => "does not work in a container".into(),
            -8255 => "is not supported by this chip".into(),
            status => format!("fails with {status}"),
        };
        Err(format!("{function} {reason}"))
    }
}
