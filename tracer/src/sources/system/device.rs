//! The device's counters, through DCMI.

use serde::{Deserialize, Serialize};
use tracer_analysis::model::{Name, Rank, Sample, Time, counter, name};

use super::Meter;
use super::dcmi::Argument::{self, Number};
use super::dcmi::{DCMI, Dcmi};
use crate::target::Bytes;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Part {
    /// Utilisation, HBM, clock, power and temperature.
    State,
    /// Its own network port.
    Io,
    /// HCCS and PCIe. Each reading takes `SAMPLING_MS` twice.
    Interconnection,
}

const SAMPLING_MS: i32 = 20;
const OUT: Argument = Argument::Result(0);

/// How a counter lies in a result: its offset, and what to multiply it by.
#[derive(Clone, Copy)]
enum Field {
    Int(usize, f64),
    Long(usize, f64),
    Real(usize),
    /// A running total.
    Total(usize, f64),
}

/// A function, its arguments after those that name the device, and its counters.
type Query = (&'static str, &'static [Argument], &'static [(Name, Field)]);

static STATE: [Query; 5] = [
    (
        "get_device_utilization_rate",
        &[Number(2), OUT],
        &[(counter::UTILISATION, Field::Int(0, 1.0))],
    ),
    (
        "get_device_hbm_info",
        &[OUT],
        &[
            (name!("NPU HBM used (MB)"), Field::Long(16, 1.0)),
            (name!("NPU HBM bandwidth (%)"), Field::Int(28, 1.0)),
        ],
    ),
    (
        "get_device_frequency",
        &[Number(7), OUT],
        &[(counter::CLOCK, Field::Int(0, 1.0))],
    ),
    (
        "get_device_power_info",
        &[OUT],
        &[(name!("NPU power (W)"), Field::Int(0, 0.1))],
    ),
    (
        "get_device_temperature",
        &[OUT],
        &[(counter::TEMPERATURE, Field::Int(0, 1.0))],
    ),
];
static IO: [Query; 1] = [(
    "get_netdev_pkt_stats_info",
    &[Number(0), OUT],
    &[
        (name!("NPU network sent (MB/s)"), Field::Total(168, 1e-6)),
        (name!("NPU network received (MB/s)"), Field::Total(200, 1e-6)),
        (name!("NPU PFC pauses received (/s)"), Field::Total(88, 1.0)),
        (name!("NPU RoCE sent (packets/s)"), Field::Total(264, 1.0)),
        (counter::RETRIES, Field::Total(336, 1.0)),
    ],
)];
static INTERCONNECTION: [Query; 2] = [
    (
        "get_hccs_link_bandwidth_info",
        &[Argument::Result(SAMPLING_MS)],
        &[
            (name!("NPU HCCS sent (GB/s)"), Field::Real(8)),
            (name!("NPU HCCS received (GB/s)"), Field::Real(16)),
        ],
    ),
    (
        "get_pcie_link_bandwidth_info",
        &[Argument::Result(SAMPLING_MS)],
        &[
            (name!("NPU PCIe posted, sent (GB/s)"), Field::Int(12, 1.0)),
            (name!("NPU PCIe posted, received (GB/s)"), Field::Int(60, 1.0)),
        ],
    ),
];

pub struct Device {
    dcmi: &'static Dcmi,
    /// The card and the chip on it, or only the device.
    address: Vec<Argument>,
    queries: Vec<&'static Query>,
    meter: Meter,
    /// Why the other queries are not made.
    pub refusals: Vec<String>,
}

impl Device {
    pub fn open(rank: &Rank, part: Part) -> Result<Self, String> {
        let dcmi = DCMI.as_ref().map_err(String::clone)?;
        let address = locate(dcmi, rank)?.into_iter().map(Number).collect();
        let mut this = Self {
            dcmi,
            address,
            queries: Vec::new(),
            meter: Meter::default(),
            refusals: Vec::new(),
        };
        let queries: &[Query] = match part {
            Part::State => &STATE,
            Part::Io => &IO,
            Part::Interconnection => &INTERCONNECTION,
        };
        for query in queries {
            match this.ask(query) {
                Ok(_) => this.queries.push(query),
                Err(reason) => this.refusals.push(reason),
            }
        }
        if this.queries.is_empty() {
            Err(this.refusals.join("; "))
        } else {
            Ok(this)
        }
    }

    fn ask(&self, (function, arguments, _): &Query) -> Result<Bytes, String> {
        let arguments = [&self.address, *arguments].concat();
        let second = || self.dcmi.call(&format!("dcmiv2_{function}"), &arguments);
        let results = if self.dcmi.is_second_version {
            second()
        } else {
            self.dcmi.call(&format!("dcmi_{function}"), &arguments)
        };
        results.map(|mut results| results.pop().unwrap_or_default())
    }

    pub fn sample(&mut self, now: Time) -> Vec<Sample> {
        self.meter.now = now;
        for query in &self.queries {
            let Ok(result) = self.ask(query) else { continue };
            for (name, field) in query.2 {
                let long = |at, factor| result.word(at).map(|it| it as f64 * factor);
                match *field {
                    Field::Int(at, factor) => self
                        .meter
                        .level(name.clone(), result.int(at).map(|it| f64::from(it) * factor)),
                    Field::Long(at, factor) => self.meter.level(name.clone(), long(at, factor)),
                    Field::Real(at) => self.meter.level(
                        name.clone(),
                        result.word(at).map(f64::from_bits).filter(|it| it.is_finite()),
                    ),
                    Field::Total(at, factor) => self.meter.rate(name.clone(), long(at, factor)),
                }
            }
        }
        std::mem::take(&mut self.meter.samples)
    }
}

/// A container numbers its devices anew, so the one that lists the process goes before the one of its number.
fn locate(dcmi: &Dcmi, rank: &Rank) -> Result<Vec<u32>, String> {
    let number = || rank.device.ok_or("the process has no known device");
    if dcmi.is_second_version {
        return Ok(vec![number()?]);
    }
    let count = |bytes: &Bytes| bytes.int(0).unwrap_or(0).clamp(0, 64) as usize;
    let cards = dcmi.call("dcmi_get_card_list", &[OUT, OUT, Number(64)])?;
    let chips = (0..count(&cards[0]))
        .filter_map(|it| cards[1].int(4 * it))
        .flat_map(|card| {
            let chips = dcmi.call("dcmi_get_device_num_in_card", &[Number(card as u32), OUT]);
            (0..chips.map_or(0, |it| count(&it[0]))).map(move |chip| vec![card as u32, chip as u32])
        });
    let runs_it = |chip: &Vec<u32>| {
        let users = dcmi.call(
            "dcmi_get_device_resource_info",
            &[Number(chip[0]), Number(chip[1]), OUT, OUT],
        );
        users.is_ok_and(|it| (0..count(&it[1])).any(|nth| it[0].int(16 * nth) == Some(rank.pid as i32)))
    };
    if let [only] = &chips.filter(runs_it).collect::<Vec<_>>()[..] {
        return Ok(only.clone());
    }
    dcmi.chip_of(number()?).map(Vec::from)
}
