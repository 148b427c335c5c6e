//! Streams a list of trace events.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::{Map, Value as Json};

use super::parser::phase;
use crate::formats::microseconds::Microseconds;
use crate::model::{Arg, CounterValue, Time, Value};

/// How times are written.
#[derive(Clone, Copy)]
pub enum TimeFormat {
    /// As strings, in the vendor's way, which keeps every digit.
    Quoted,
    /// As numbers, counted from this time so that a float holds them.
    Since(Time),
}

/// A row in the viewer. Its process and thread need not be real ones.
#[derive(Clone, Copy)]
pub struct ViewerThread {
    pub pid: u64,
    pub tid: u64,
}

/// One end of an arrow.
#[derive(Clone, Copy)]
pub struct FlowPoint {
    pub thread: ViewerThread,
    pub time: Time,
}

/// Writes a JSON list of trace events, one on each line.
pub struct EventWriter<W> {
    out: W,
    pub time_format: TimeFormat,
    is_first_event: bool,
}

impl ViewerThread {
    /// The row for events that belong to a whole process.
    pub fn of_process(pid: u64) -> Self {
        Self { pid, tid: 0 }
    }
}

impl<W: Write> EventWriter<W> {
    pub fn open(mut out: W, time_format: TimeFormat) -> io::Result<Self> {
        out.write_all(b"[")?;
        Ok(Self {
            out,
            time_format,
            is_first_event: true,
        })
    }

    /// Writes a metadata event. `name` is such as `process_name`, and `arg` is its one argument.
    pub fn label(
        &mut self,
        name: &str,
        thread: ViewerThread,
        arg: &str,
        value: impl Into<Json>,
    ) -> io::Result<()> {
        self.begin_event(phase::METADATA, name, thread)?;
        write!(self.out, ",\"args\":{{\"{arg}\":{}}}}}", value.into())
    }

    pub fn slice(
        &mut self,
        name: &str,
        category: &str,
        thread: ViewerThread,
        (start, end): (Time, Time),
        args: Map<String, Json>,
    ) -> io::Result<()> {
        self.begin_event(phase::COMPLETE, name, thread)?;
        self.write_time(start)?;
        let duration = Microseconds(end - start);
        write!(
            self.out,
            ",\"dur\":{duration},\"cat\":\"{category}\",\"args\":{}}}",
            Json::Object(args)
        )
    }

    pub fn counter_value(&mut self, pid: u64, value: &CounterValue) -> io::Result<()> {
        self.begin_event(phase::COUNTER, &value.counter, ViewerThread::of_process(pid))?;
        self.write_time(value.time)?;
        write!(self.out, ",\"args\":{{\"value\":{}}}}}", Json::from(value.value))
    }

    /// Writes an arrow. `id` is written as it displays, so a string needs its quotes.
    pub fn flow(
        &mut self,
        name: &str,
        category: &str,
        id: impl Display,
        from: FlowPoint,
        to: FlowPoint,
    ) -> io::Result<()> {
        for (phase, point) in [(phase::FLOW_START, from), (phase::FLOW_END, to)] {
            self.begin_event(phase, name, point.thread)?;
            self.write_time(point.time)?;
            write!(self.out, ",\"cat\":\"{category}\",\"bp\":\"e\",\"id\":{id}}}")?;
        }
        Ok(())
    }

    /// Ends the list, and gives the file back.
    pub fn close(mut self) -> io::Result<W> {
        self.out.write_all(b"\n]")?;
        Ok(self.out)
    }

    fn begin_event(
        &mut self,
        phase: u8,
        name: &str,
        ViewerThread { pid, tid }: ViewerThread,
    ) -> io::Result<()> {
        let comma = if self.is_first_event { "" } else { "," };
        self.is_first_event = false;
        let phase = char::from(phase);
        let name = Json::from(name);
        write!(
            self.out,
            "{comma}\n{{\"ph\":\"{phase}\",\"name\":{name},\"pid\":{pid},\"tid\":{tid}"
        )
    }

    fn write_time(&mut self, time: Time) -> io::Result<()> {
        match self.time_format {
            TimeFormat::Quoted => write!(self.out, ",\"ts\":\"{}\"", Microseconds(time)),
            TimeFormat::Since(base) => write!(self.out, ",\"ts\":{}", Microseconds(time - base)),
        }
    }
}

/// A slice's arguments as an event's `args`.
pub fn json_args(args: &[Arg]) -> Map<String, Json> {
    let to_json = |value: &Value| match value {
        Value::Number(number) => Json::from(*number),
        Value::Address(address) => Json::from(format!("{address:#x}")),
        Value::Text(text) => Json::from(text.as_str()),
        Value::Flag(flag) => Json::from(*flag),
    };
    args.iter()
        .map(|(name, value)| (name.to_string(), to_json(value)))
        .collect()
}
