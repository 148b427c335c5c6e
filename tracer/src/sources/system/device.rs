//! The device's counters and its chip, through DCMI.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{self, Name, Rank, Sample, Time, counter, name};

use super::dcmi::Argument::{self, Number};
use super::dcmi::{AI_CORE_UTILISATION, Chip, DCMI, Dcmi};
use super::recorder::CounterRecorder;
use super::usage::Usage;
use crate::target::Bytes;

/// A group of the device's counters that the user can query_driver for.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum DeviceCounterGroup {
    /// Utilisation, HBM, clock, power and temperature.
    State,
    /// The device's own network port.
    Io,
    /// HCCS and PCIe. Each reading takes `SAMPLING_MS` twice.
    Interconnection,
}

/// How long the driver measures a link's bandwidth for.
const SAMPLING_MS: i32 = 20;
/// A result that starts as zeros.
const OUT: Argument = Argument::Result(0);
/// The type of `get_device_frequency` that asks for the AI Cores' current frequency.
const AI_CORE_FREQUENCY: Argument = Number(7);
/// The type that asks for their highest frequency.
const MAX_AI_CORE_FREQUENCY: Argument = Number(9);
const FIRST_PORT: Argument = Number(0);
/// A limit on each list of the driver's: of cards, of chips on a card, and of processes on a chip.
const MAX_LISTED: i32 = 64;
/// The size of an entry in a chip's list of processes. It starts with the pid.
const PROCESS_ENTRY_BYTES: usize = 16;

/// How a counter is stored in a function's result.
#[derive(Clone, Copy)]
enum Encoding {
    I32,
    U64,
    F64,
    /// A running total of 64 bits, whose rate of growth is recorded.
    Total,
}

/// One counter in a function's result.
struct CounterField {
    name: Name,
    offset: usize,
    encoding: Encoding,
    /// What the stored number is multiplied by.
    factor: f64,
}

const fn field(name: Name, offset: usize, encoding: Encoding, factor: f64) -> CounterField {
    CounterField {
        name,
        offset,
        encoding,
        factor,
    }
}

/// One call of the driver, and the counters in its result.
struct Query {
    /// The function's name, without the prefix of DCMI's version.
    function: &'static str,
    /// The arguments that follow those that name the device.
    arguments: &'static [Argument],
    fields: &'static [CounterField],
}

static STATE: [Query; 5] = [
    Query {
        function: "get_device_utilization_rate",
        arguments: &[AI_CORE_UTILISATION, OUT],
        fields: &[field(counter::UTILISATION, 0, Encoding::I32, 1.0)],
    },
    Query {
        function: "get_device_hbm_info",
        arguments: &[OUT],
        fields: &[
            field(counter::HBM_USED, 16, Encoding::U64, 1.0),
            field(name!("NPU HBM bandwidth (%)"), 28, Encoding::I32, 1.0),
        ],
    },
    Query {
        function: "get_device_frequency",
        arguments: &[AI_CORE_FREQUENCY, OUT],
        fields: &[field(counter::CLOCK, 0, Encoding::I32, 1.0)],
    },
    Query {
        function: "get_device_power_info",
        arguments: &[OUT],
        fields: &[field(name!("NPU power (W)"), 0, Encoding::I32, 0.1)],
    },
    Query {
        function: "get_device_temperature",
        arguments: &[OUT],
        fields: &[field(counter::TEMPERATURE, 0, Encoding::I32, 1.0)],
    },
];
static IO: [Query; 1] = [Query {
    function: "get_netdev_pkt_stats_info",
    arguments: &[FIRST_PORT, OUT],
    fields: &[
        field(name!("NPU network sent (MB/s)"), 168, Encoding::Total, 1e-6),
        field(name!("NPU network received (MB/s)"), 200, Encoding::Total, 1e-6),
        field(name!("NPU PFC pauses received (/s)"), 88, Encoding::Total, 1.0),
        field(name!("NPU RoCE sent (packets/s)"), 264, Encoding::Total, 1.0),
        field(counter::RETRIES, 336, Encoding::Total, 1.0),
    ],
}];
static INTERCONNECTION: [Query; 2] = [
    Query {
        function: "get_hccs_link_bandwidth_info",
        arguments: &[Argument::Result(SAMPLING_MS)],
        fields: &[
            field(name!("NPU HCCS sent (GB/s)"), 8, Encoding::F64, 1.0),
            field(name!("NPU HCCS received (GB/s)"), 16, Encoding::F64, 1.0),
        ],
    },
    Query {
        function: "get_pcie_link_bandwidth_info",
        arguments: &[Argument::Result(SAMPLING_MS)],
        fields: &[
            field(name!("NPU PCIe posted, sent (GB/s)"), 12, Encoding::I32, 1.0),
            field(name!("NPU PCIe posted, received (GB/s)"), 60, Encoding::I32, 1.0),
        ],
    },
];

impl CounterField {
    fn value_in(&self, result: &Bytes) -> Option<f64> {
        let stored = match self.encoding {
            Encoding::I32 => f64::from(result.int(self.offset)?),
            Encoding::U64 | Encoding::Total => result.word(self.offset)? as f64,
            Encoding::F64 => f64::from_bits(result.word(self.offset)?),
        };
        stored.is_finite().then_some(stored * self.factor)
    }
}

/// The reader of one group of one device's counters.
pub struct DeviceCounters {
    dcmi: &'static Dcmi,
    /// The arguments that name the device: the card and the chip on it, or only the device's number.
    address: Vec<Argument>,
    /// The queries that the driver answers.
    queries: Vec<&'static Query>,
    recorder: CounterRecorder,
    /// Why the other queries are not made.
    pub refusals: Vec<String>,
}

impl DeviceCounters {
    /// Tries each query of the group once. It fails, with the driver's reasons, if none is answered.
    pub fn open(rank: &Rank, group: DeviceCounterGroup) -> Result<Self, String> {
        let dcmi = DCMI.as_ref().map_err(String::clone)?;
        let mut counters = Self {
            dcmi,
            address: locate(dcmi, rank)?,
            queries: Vec::new(),
            recorder: CounterRecorder::default(),
            refusals: Vec::new(),
        };
        let queries: &[Query] = match group {
            DeviceCounterGroup::State => &STATE,
            DeviceCounterGroup::Io => &IO,
            DeviceCounterGroup::Interconnection => &INTERCONNECTION,
        };
        for query in queries {
            match counters.query_driver(query) {
                Ok(_) => counters.queries.push(query),
                Err(reason) => counters.refusals.push(reason),
            }
        }
        if counters.queries.is_empty() {
            Err(counters.refusals.join("; "))
        } else {
            Ok(counters)
        }
    }

    fn query_driver(&self, query: &Query) -> Result<Bytes, String> {
        ask_about_device(self.dcmi, &self.address, query.function, query.arguments)
    }

    /// Reads each counter once.
    pub fn read(&mut self, now: Time) -> Vec<Sample> {
        self.recorder.start_round(now);
        for query in &self.queries {
            let Ok(result) = self.query_driver(query) else {
                continue;
            };
            for field in query.fields {
                let value = field.value_in(&result);
                match field.encoding {
                    Encoding::Total => self.recorder.rate(field.name.clone(), value),
                    _ => self.recorder.level(field.name.clone(), value),
                }
            }
        }
        self.recorder.take_samples()
    }
}

/// The reader of the use of one device's memory.
pub struct DeviceMemory {
    dcmi: &'static Dcmi,
    address: Vec<Argument>,
}

impl DeviceMemory {
    /// Returns `None` if the driver is not there, or does not know the rank's device.
    pub fn open(rank: &Rank) -> Option<Self> {
        let dcmi = DCMI.as_ref().ok()?;
        let address = locate(dcmi, rank).ok()?;
        Some(Self { dcmi, address })
    }

    pub fn read(&self) -> Option<Usage> {
        const SIZE_OFFSET: usize = 0;
        const USED_OFFSET: usize = 16;
        let info = ask_about_device(self.dcmi, &self.address, "get_device_hbm_info", &[OUT]).ok()?;
        let bytes = |offset| info.word(offset)?.checked_mul(1 << 20);
        Some(Usage {
            used: bytes(USED_OFFSET)?,
            total: bytes(SIZE_OFFSET).filter(|total| *total > 0)?,
        })
    }
}

/// Asks the driver which chip a rank runs on. This does not touch the job.
pub fn read_chip(rank: &Rank) -> Result<model::Chip, String> {
    const NAME_BYTES: std::ops::Range<usize> = 32..64;
    const CORES_OFFSET: usize = 96;
    let dcmi = DCMI.as_ref().map_err(String::clone)?;
    // A lone process shows its device only with its first kernel. All devices of a host have the same chip.
    let on_first_device = Rank {
        device: Some(0),
        ..rank.clone()
    };
    let address = locate(dcmi, rank).or_else(|_| locate(dcmi, &on_first_device))?;
    let info = ask_about_device(dcmi, &address, "get_device_chip_info", &[OUT])?;
    let clock = ask_about_device(
        dcmi,
        &address,
        "get_device_frequency",
        &[MAX_AI_CORE_FREQUENCY, OUT],
    );
    let name = info
        .0
        .get(NAME_BYTES)
        .and_then(|bytes| CStr::from_bytes_until_nul(bytes).ok());
    let positive = |number: Option<i32>| u32::try_from(number?).ok().filter(|number| *number > 0);
    Ok(model::Chip {
        name: name
            .filter(|name| !name.is_empty())
            .map(|name| name.to_string_lossy().into()),
        cores: positive(info.int(CORES_OFFSET)),
        megahertz: positive(clock.ok().and_then(|result| result.int(0))),
    })
}

/// Calls a function, whose name lacks the prefix of DCMI's version, and returns its last result.
fn ask_about_device(
    dcmi: &Dcmi,
    address: &[Argument],
    function: &str,
    arguments: &[Argument],
) -> Result<Bytes, String> {
    let prefix = if dcmi.is_second_version { "dcmiv2" } else { "dcmi" };
    let mut results = dcmi.call(&format!("{prefix}_{function}"), &[address, arguments].concat())?;
    Ok(results.pop().unwrap_or_default())
}

/// The arguments that name a rank's device.
///
/// A container numbers its devices anew. So the chip that lists the process is preferred to the one with its number.
fn locate(dcmi: &Dcmi, rank: &Rank) -> Result<Vec<Argument>, String> {
    let number = || rank.device.ok_or("the process has no known device");
    if dcmi.is_second_version {
        return Ok(vec![Number(number()?)]);
    }
    let mut chips = all_chips(dcmi)?;
    chips.retain(|chip| runs_process(dcmi, *chip, rank.pid));
    let chip = match chips[..] {
        [only] => only,
        _ => dcmi.chip_of(number()?)?,
    };
    Ok(chip.arguments().into())
}

/// The length of a list, from the result that holds it.
fn list_length(result: &Bytes) -> usize {
    result.int(0).unwrap_or(0).clamp(0, MAX_LISTED) as usize
}

fn all_chips(dcmi: &Dcmi) -> Result<Vec<Chip>, String> {
    let results = dcmi.call("dcmi_get_card_list", &[OUT, OUT, Number(MAX_LISTED as u32)])?;
    let cards = (0..list_length(&results[0])).filter_map(|index| results[1].int(size_of::<i32>() * index));
    let mut chips = Vec::new();
    for card in cards {
        let card = card as u32;
        if let Ok(count) = dcmi.call("dcmi_get_device_num_in_card", &[Number(card), OUT]) {
            chips.extend((0..list_length(&count[0]) as u32).map(|index| Chip { card, index }));
        }
    }
    Ok(chips)
}

fn runs_process(dcmi: &Dcmi, chip: Chip, pid: u32) -> bool {
    let [card, index] = chip.arguments();
    let Ok(results) = dcmi.call("dcmi_get_device_resource_info", &[card, index, OUT, OUT]) else {
        return false;
    };
    (0..list_length(&results[1])).any(|entry| results[0].int(PROCESS_ENTRY_BYTES * entry) == Some(pid as i32))
}
