//! Serves the newest figures to Prometheus. Labels never hold a name that the job chooses per call, and a rank's series
//! end with it, so their number is bounded.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracer_analysis::model::metrics::{ActivityTotal, MonitorMessage, RankLabel, RankMetrics};
use tracer_analysis::model::text::printable;
use tracer_analysis::model::{ActivityKind, Diagnose, Diagnostic};

use super::Exporter;

const MAX_CLIENTS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Prometheus {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// By their labels. A restarted rank takes the place of its former self.
    ranks: BTreeMap<String, Series>,
    dumps: BTreeMap<String, u64>,
}

struct Series {
    latest: RankMetrics,
    steps: u64,
    skipped: u64,
    seconds: f64,
    missing: u64,
    kinds: BTreeMap<ActivityKind, ActivityTotal>,
}

fn quote(text: &str) -> String {
    let text = text.split('\n').map(printable).collect::<Vec<_>>().join("\n");
    format!(
        "\"{}\"",
        text.replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('\n', "\\n")
    )
}

fn labels(who: &RankLabel) -> String {
    let device = who.device.map(|it| it.to_string()).unwrap_or_default();
    format!(
        "training={},host={},rank=\"{}\",device=\"{device}\"",
        quote(&who.job),
        quote(&who.host),
        who.rank
    )
}

/// The end of its name, its further labels, and its value.
type Sample = (&'static str, String, Option<f64>);

impl State {
    fn page(&self) -> String {
        let mut page = String::new();
        let mut family = |name: &str, kind, help, samples: &dyn Fn(&Series) -> Vec<Sample>| {
            let _ = writeln!(
                page,
                "# HELP npu_trace_{name} {help}\n# TYPE npu_trace_{name} {kind}"
            );
            for (labels, series) in &self.ranks {
                for (ending, more, value) in samples(series) {
                    value.map(|value| writeln!(page, "npu_trace_{name}{ending}{{{labels}{more}}} {value}"));
                }
            }
        };
        let one = |value| vec![("", String::new(), value)];
        let by_kind = |it: &Series, value: fn(ActivityKind, &ActivityTotal) -> Option<f64>| {
            it.kinds
                .iter()
                .map(|(kind, total)| ("", format!(",kind=\"{kind}\""), value(*kind, total)))
                .collect()
        };
        family(
            "step_seconds",
            "summary",
            "Step time; the quantiles are of the last interval with a step.",
            &|it| {
                vec![
                    (
                        "",
                        ",quantile=\"0.5\"".into(),
                        it.latest.step_median_us.map(|it| it / 1e6),
                    ),
                    (
                        "",
                        ",quantile=\"0.99\"".into(),
                        it.latest.step_p99_us.map(|it| it / 1e6),
                    ),
                    ("_sum", String::new(), Some(it.seconds)),
                    ("_count", String::new(), Some(it.steps as f64)),
                ]
            },
        );
        family(
            "skipped_steps_total",
            "counter",
            "Steps in which the optimizer did not run.",
            &|it| one(Some(it.skipped as f64)),
        );
        family(
            "last_step_timestamp_seconds",
            "gauge",
            "When the newest step ended.",
            &|it| one(it.latest.last_step_end_ns.map(|it| it as f64 / 1e9)),
        );
        family(
            "computing_ratio",
            "gauge",
            "Share of the time in kernels.",
            &|it| one(it.latest.computing),
        );
        family(
            "exposed_communication_ratio",
            "gauge",
            "Share of the time in collectives alone.",
            &|it| one(it.latest.exposed_communication),
        );
        family(
            "fused_ratio",
            "gauge",
            "Share of the time in kernels that compute and communicate.",
            &|it| one(it.latest.fused),
        );
        family(
            "copying_ratio",
            "gauge",
            "Share of the time in copies alone.",
            &|it| one(it.latest.copying),
        );
        family(
            "idle_ratio",
            "gauge",
            "Share of the time in which the device ran nothing.",
            &|it| one(it.latest.idle),
        );
        family(
            "straggler",
            "gauge",
            "1 if the other ranks of its host wait for this one.",
            &|it| {
                one(it
                    .latest
                    .computing
                    .map(|_| f64::from(it.latest.straggler.is_some())))
            },
        );
        family(
            "missing_records_total",
            "counter",
            "Launches with no kernel, and dropped events.",
            &|it| one(Some(it.missing as f64)),
        );
        family("activity_total", "counter", "Activities by kind.", &|it| {
            by_kind(it, |_, it| Some(it.count as f64))
        });
        family("activity_seconds_total", "counter", "Their time.", &|it| {
            by_kind(it, |_, it| Some(it.time_ns as f64 / 1e9))
        });
        family("activity_bytes_total", "counter", "Their bytes.", &|it| {
            by_kind(it, |kind, it| kind.has_bytes().then_some(it.bytes as f64))
        });
        page += "# HELP npu_trace_dumps_total Dumps of the flight recorder.\n# TYPE npu_trace_dumps_total counter\n";
        for (reason, count) in &self.dumps {
            let _ = writeln!(page, "npu_trace_dumps_total{{reason={}}} {count}", quote(reason));
        }
        page
    }

    fn add(&mut self, it: &RankMetrics) {
        let fresh = || Series {
            latest: it.clone(),
            steps: 0,
            skipped: 0,
            seconds: 0.0,
            missing: 0,
            kinds: BTreeMap::new(),
        };
        let series = self.ranks.entry(labels(&it.label)).or_insert_with(fresh);
        (series.steps, series.seconds) = (series.steps + it.steps, series.seconds + it.steps_total_us / 1e6);
        series.skipped += it.skipped_steps;
        series.missing += it.missing_records;
        it.kinds
            .iter()
            .for_each(|(kind, total)| series.kinds.entry(*kind).or_default().add(*total));
        series.latest = it.after(&series.latest);
    }
}

fn answer(stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    stream
        .set_read_timeout(Some(PATIENCE))
        .and(stream.set_write_timeout(Some(PATIENCE)))?;
    let lines = BufReader::new(stream.take(16 << 10))
        .lines()
        .map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let (status, body) = match head
        .first()
        .map(|line| line.split([' ', '?']).take(2).collect::<Vec<_>>())
        .as_deref()
    {
        Some(["GET", "/metrics" | "/"]) => (
            "200 OK",
            state.lock().unwrap_or_else(PoisonError::into_inner).page(),
        ),
        _ => ("404 Not Found", "Try /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close"
    );
    { stream }.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
}

impl Prometheus {
    pub fn open(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address).diagnose(|| {
            Diagnostic::new(format!("cannot listen on {address}"))
                .with_advice("Give --prometheus another port or address.")
        })?;
        let reasons = ["slow-step", "hang", "demand"].map(|reason| (reason.into(), 0));
        let state = Arc::new(Mutex::new(State {
            dumps: reasons.into(),
            ..State::default()
        }));
        let (address, shared) = (listener.local_addr()?, state.clone());
        thread::Builder::new().name("prometheus".into()).spawn(move || {
            for stream in listener.incoming() {
                let state = shared.clone();
                match stream {
                    Ok(stream) if Arc::strong_count(&state) < MAX_CLIENTS => {
                        let _ = thread::Builder::new().spawn(move || answer(&stream, &state));
                    }
                    _ => thread::sleep(Duration::from_millis(10)),
                }
            }
        })?;
        Ok(Self { address, state })
    }
}

impl Exporter for Prometheus {
    fn take(&mut self, message: &MonitorMessage) -> Result<()> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        match message {
            MonitorMessage::Interval(interval) => interval.ranks.iter().for_each(|it| state.add(it)),
            MonitorMessage::Left(who) => state.ranks.retain(|_, series| series.latest.label != *who),
            MonitorMessage::Dump(dump) => state
                .dumps
                .get_mut(&dump.reason)
                .into_iter()
                .for_each(|count| *count += 1),
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_holds_no_control_character() {
        assert_eq!(quote("a\x1b[2J\r\n\""), r#""a\\u{1b}[2J\\r\n\"""#);
    }
}
