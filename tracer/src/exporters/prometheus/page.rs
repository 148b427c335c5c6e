//! The metrics that Prometheus scrapes, in its text format.
//!
//! The number of series is bounded: no label holds a name that the job chooses for each call, and a rank's series end
//! when the rank does.

use std::collections::BTreeMap;
use std::fmt::Write;

use tracer_analysis::model::ActivityKind;
use tracer_analysis::model::metrics::{
    ActivityTotal, DumpReason, MemoryGrowth, MonitorMessage, RankLabel, RankMemory, RankMetrics,
};
use tracer_analysis::model::text::printable;

use super::serving::{self, ServingSeries};

/// The metrics with series for each rank, in the order of the page.
const RANK_FAMILIES: [Family; 23] = [
    Family {
        name: "step_seconds",
        metric_type: "summary",
        help: "Step time; the quantiles are of the last interval with a step.",
        samples: Samples::StepTime,
    },
    Family {
        name: "skipped_steps_total",
        metric_type: "counter",
        help: "Steps in which the optimizer did not run.",
        samples: Samples::One(|rank| Some(rank.skipped_steps as f64)),
    },
    Family {
        name: "last_step_timestamp_seconds",
        metric_type: "gauge",
        help: "When the newest step ended.",
        samples: Samples::One(|rank| Some(rank.latest.last_step_end_ns? as f64 / 1e9)),
    },
    Family {
        name: "computing_ratio",
        metric_type: "gauge",
        help: "Share of the time in kernels.",
        samples: Samples::One(|rank| rank.latest.computing),
    },
    Family {
        name: "exposed_communication_ratio",
        metric_type: "gauge",
        help: "Share of the time in collectives alone.",
        samples: Samples::One(|rank| rank.latest.exposed_communication),
    },
    Family {
        name: "fused_ratio",
        metric_type: "gauge",
        help: "Share of the time in kernels that compute and communicate.",
        samples: Samples::One(|rank| rank.latest.fused),
    },
    Family {
        name: "copying_ratio",
        metric_type: "gauge",
        help: "Share of the time in copies alone.",
        samples: Samples::One(|rank| rank.latest.copying),
    },
    Family {
        name: "idle_ratio",
        metric_type: "gauge",
        help: "Share of the time in which the device ran nothing.",
        samples: Samples::One(|rank| rank.latest.idle),
    },
    Family {
        name: "straggler",
        metric_type: "gauge",
        help: "1 if the other ranks of its host wait for this one.",
        samples: Samples::One(RankSeries::straggler_flag),
    },
    Family {
        name: "missing_records_total",
        metric_type: "counter",
        help: "Launches with no kernel, and dropped events.",
        samples: Samples::One(|rank| Some(rank.missing_records as f64)),
    },
    Family {
        name: "activity_total",
        metric_type: "counter",
        help: "Activities by kind.",
        samples: Samples::ByKind(|_, total| Some(total.count as f64)),
    },
    Family {
        name: "activity_seconds_total",
        metric_type: "counter",
        help: "Their time.",
        samples: Samples::ByKind(|_, total| Some(total.time_ns as f64 / 1e9)),
    },
    Family {
        name: "activity_bytes_total",
        metric_type: "counter",
        help: "Their bytes.",
        samples: Samples::ByKind(|kind, total| kind.has_bytes().then_some(total.bytes as f64)),
    },
    Family {
        name: "memory_allocated_bytes",
        metric_type: "gauge",
        help: "Device memory in the rank's tensors.",
        samples: Samples::Memory(|memory| memory.allocated_bytes),
    },
    Family {
        name: "memory_reserved_bytes",
        metric_type: "gauge",
        help: "Device memory that the rank's allocator holds.",
        samples: Samples::Memory(|memory| memory.reserved_bytes),
    },
    Family {
        name: "memory_device_used_bytes",
        metric_type: "gauge",
        help: "Memory that all processes use on the rank's device.",
        samples: Samples::Memory(|memory| memory.device_used_bytes),
    },
    Family {
        name: "memory_device_total_bytes",
        metric_type: "gauge",
        help: "The size of the device's memory.",
        samples: Samples::Memory(|memory| memory.device_total_bytes),
    },
    Family {
        name: "memory_host_bytes",
        metric_type: "gauge",
        help: "Host memory of the rank's process, without the page cache.",
        samples: Samples::Memory(|memory| memory.host_bytes),
    },
    Family {
        name: "memory_workers_bytes",
        metric_type: "gauge",
        help: "Host memory of the rank's child processes.",
        samples: Samples::Memory(|memory| memory.workers_bytes),
    },
    Family {
        name: "memory_host_used_bytes",
        metric_type: "gauge",
        help: "Host memory in use under the rank's tightest limit.",
        samples: Samples::Memory(|memory| memory.host_used_bytes),
    },
    Family {
        name: "memory_host_limit_bytes",
        metric_type: "gauge",
        help: "That limit, of a cgroup or of the host.",
        samples: Samples::Memory(|memory| memory.host_limit_bytes),
    },
    Family {
        name: "memory_growth_bytes_per_second",
        metric_type: "gauge",
        help: "The rate of a steady growth; absent if there is none.",
        samples: Samples::ByGrowth(|growth| Some(growth.bytes_per_second)),
    },
    Family {
        name: "memory_left_seconds",
        metric_type: "gauge",
        help: "The time until that growth has used up the memory.",
        samples: Samples::ByGrowth(|growth| growth.seconds_left),
    },
];

/// The current values of all metrics.
pub(super) struct MetricsPage {
    /// The key is a rank's labels as the page shows them. A restarted rank has the same, and so continues its series.
    ranks: BTreeMap<String, RankSeries>,
    dumps_by_reason: BTreeMap<&'static str, u64>,
}

/// One rank's newest metrics, and its totals since it joined.
struct RankSeries {
    latest: RankMetrics,
    steps: u64,
    skipped_steps: u64,
    step_seconds: f64,
    missing_records: u64,
    kinds: BTreeMap<ActivityKind, ActivityTotal>,
    serving: ServingSeries,
}

/// One metric. Its name on the page begins with `npu_trace_`.
struct Family {
    name: &'static str,
    metric_type: &'static str,
    help: &'static str,
    samples: Samples,
}

/// The samples that one rank has of a metric. A value of `None` is unknown, and is left off the page.
enum Samples {
    /// Two quantiles, a sum and a count.
    StepTime,
    One(fn(&RankSeries) -> Option<f64>),
    ByKind(fn(ActivityKind, &ActivityTotal) -> Option<f64>),
    Memory(fn(&RankMemory) -> Option<u64>),
    ByGrowth(fn(&MemoryGrowth) -> Option<f64>),
}

impl MetricsPage {
    pub fn new() -> Self {
        Self {
            ranks: BTreeMap::new(),
            // Each reason has its series from the start, so that Prometheus sees the first dump as an increase.
            dumps_by_reason: DumpReason::ALL.map(|reason| (reason.name(), 0)).into(),
        }
    }

    pub fn update(&mut self, message: &MonitorMessage) {
        match message {
            MonitorMessage::Interval(interval) => {
                for metrics in &interval.ranks {
                    let series = self.ranks.entry(labels(&metrics.label));
                    series.or_insert_with(|| RankSeries::new(metrics)).add(metrics);
                }
            }
            MonitorMessage::Left(label) => self.ranks.retain(|_, series| series.latest.label != *label),
            MonitorMessage::Dump(dump) => {
                if let Some(count) = self.dumps_by_reason.get_mut(dump.reason.name()) {
                    *count += 1;
                }
            }
            _ => {}
        }
    }

    pub fn render(&self) -> String {
        let mut page = String::new();
        for family in &RANK_FAMILIES {
            page += &header(family.name, family.metric_type, family.help);
            for (labels, series) in &self.ranks {
                family.write_samples(&mut page, labels, series);
            }
        }
        if self.ranks.values().any(|series| series.latest.serving.is_some()) {
            self.write_serving_families(&mut page);
        }
        page += &header("dumps_total", "counter", "Dumps of the flight recorder.");
        for (reason, count) in &self.dumps_by_reason {
            let _ = writeln!(page, "npu_trace_dumps_total{{reason={}}} {count}", quote(reason));
        }
        page
    }

    fn write_serving_families(&self, page: &mut String) {
        for [family, metric_type, help] in serving::FAMILIES {
            *page += &header(family, metric_type, help);
            for (labels, series) in &self.ranks {
                for (name, value) in series.serving.samples_of(family) {
                    let _ = writeln!(
                        page,
                        "npu_trace_{family}{}{{{labels}{}}} {value}",
                        name.suffix, name.labels
                    );
                }
            }
        }
    }
}

impl RankSeries {
    /// The totals start at zero.
    fn new(first: &RankMetrics) -> Self {
        Self {
            latest: first.clone(),
            steps: 0,
            skipped_steps: 0,
            step_seconds: 0.0,
            missing_records: 0,
            kinds: BTreeMap::new(),
            serving: ServingSeries::default(),
        }
    }

    fn add(&mut self, metrics: &RankMetrics) {
        self.steps += metrics.steps;
        self.skipped_steps += metrics.skipped_steps;
        self.step_seconds += metrics.steps_total_us / 1e6;
        self.missing_records += metrics.missing_records;
        for (kind, total) in &metrics.kinds {
            self.kinds.entry(*kind).or_default().add(*total);
        }
        if let Some(serving) = &metrics.serving {
            self.serving.add(serving);
        }
        self.latest = metrics.after(&self.latest);
    }

    /// Without the device's data, nobody can tell whether the rank is a straggler.
    fn straggler_flag(&self) -> Option<f64> {
        let has_device_data = self.latest.computing.is_some();
        has_device_data.then(|| f64::from(self.latest.straggler.is_some()))
    }
}

impl Family {
    fn write_samples(&self, page: &mut String, labels: &str, series: &RankSeries) {
        let mut write = |suffix: &str, more_labels: &str, value: Option<f64>| {
            if let Some(value) = value {
                let _ = writeln!(
                    page,
                    "npu_trace_{}{suffix}{{{labels}{more_labels}}} {value}",
                    self.name
                );
            }
        };
        match self.samples {
            Samples::StepTime => {
                let seconds = |microseconds: f64| microseconds / 1e6;
                write("", ",quantile=\"0.5\"", series.latest.step_median_us.map(seconds));
                write("", ",quantile=\"0.99\"", series.latest.step_p99_us.map(seconds));
                write("_sum", "", Some(series.step_seconds));
                write("_count", "", Some(series.steps as f64));
            }
            Samples::One(value_of) => write("", "", value_of(series)),
            Samples::Memory(bytes_of) => {
                write("", "", bytes_of(&series.latest.memory).map(|bytes| bytes as f64))
            }
            Samples::ByGrowth(value_of) => {
                for growth in &series.latest.memory.growth {
                    write("", &format!(",kind=\"{}\"", growth.kind), value_of(growth));
                }
            }
            Samples::ByKind(value_of) => {
                for (kind, total) in &series.kinds {
                    write("", &format!(",kind=\"{kind}\""), value_of(*kind, total));
                }
            }
        }
    }
}

fn header(name: &str, metric_type: &str, help: &str) -> String {
    format!("# HELP npu_trace_{name} {help}\n# TYPE npu_trace_{name} {metric_type}\n")
}

fn labels(label: &RankLabel) -> String {
    let job = quote(&label.job);
    let host = quote(&label.host);
    let device = label.device.map(|device| device.to_string()).unwrap_or_default();
    format!(
        "training={job},host={host},rank=\"{}\",device=\"{device}\"",
        label.rank
    )
}

/// The format has an escape for a newline. Other control characters are first made printable.
fn quote(text: &str) -> String {
    let lines: Vec<String> = text.split('\n').map(printable).collect();
    let escaped = lines
        .join("\n")
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('\n', "\\n");
    format!("\"{escaped}\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_holds_no_control_character() {
        assert_eq!(quote("a\x1b[2J\r\n\""), r#""a\\u{1b}[2J\\r\n\"""#);
    }
}
