//! Streams a list of trace events.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::{Map, Value as Json};

use crate::formats::microseconds::Microseconds;
use crate::model::{Arg, CounterValue, Time, Value};

/// How times are written.
#[derive(Clone, Copy)]
pub enum Times {
    /// As strings, in the vendor's way, which keeps every digit.
    Quoted,
    /// As numbers, counted from this time so that a float holds them.
    From(Time),
}

/// A process and a thread of the viewer's.
pub type Row = (u64, u64);

pub struct Events<W> {
    pub out: W,
    pub times: Times,
    has_any: bool,
}

impl<W: Write> Events<W> {
    pub fn open(mut out: W, times: Times) -> io::Result<Self> {
        out.write_all(b"[").map(|()| Self {
            out,
            times,
            has_any: false,
        })
    }

    fn begin(&mut self, phase: char, name: &str, (pid, tid): Row, time: Option<Time>) -> io::Result<()> {
        let comma = if std::mem::replace(&mut self.has_any, true) {
            ","
        } else {
            ""
        };
        write!(
            self.out,
            "{comma}\n{{\"ph\":\"{phase}\",\"name\":{},\"pid\":{pid},\"tid\":{tid}",
            Json::from(name)
        )?;
        match (time, self.times) {
            (Some(time), Times::Quoted) => write!(self.out, ",\"ts\":\"{}\"", Microseconds(time)),
            (Some(time), Times::From(base)) => write!(self.out, ",\"ts\":{}", Microseconds(time - base)),
            (None, _) => Ok(()),
        }
    }

    /// `name` is such as `process_name`.
    pub fn label(&mut self, name: &str, row: Row, arg: &str, value: impl Into<Json>) -> io::Result<()> {
        self.begin('M', name, row, None)?;
        write!(self.out, ",\"args\":{{\"{arg}\":{}}}}}", value.into())
    }

    pub fn slice(
        &mut self,
        name: &str,
        category: &str,
        row: Row,
        (start, end): (Time, Time),
        args: Map<String, Json>,
    ) -> io::Result<()> {
        self.begin('X', name, row, Some(start))?;
        write!(
            self.out,
            ",\"dur\":{},\"cat\":\"{category}\",\"args\":{}}}",
            Microseconds(end - start),
            Json::Object(args)
        )
    }

    pub fn reading(&mut self, pid: u64, reading: &CounterValue) -> io::Result<()> {
        self.begin('C', &reading.counter, (pid, 0), Some(reading.time))?;
        write!(
            self.out,
            ",\"args\":{{\"value\":{}}}}}",
            Json::from(reading.value)
        )
    }

    pub fn arrow(
        &mut self,
        name: &str,
        category: &str,
        id: impl Display,
        ends: [(Row, Time); 2],
    ) -> io::Result<()> {
        ['s', 'f']
            .into_iter()
            .zip(ends)
            .try_for_each(|(phase, (row, time))| {
                self.begin(phase, name, row, Some(time))?;
                write!(self.out, ",\"cat\":\"{category}\",\"bp\":\"e\",\"id\":{id}}}")
            })
    }

    pub fn close(mut self) -> io::Result<W> {
        self.out.write_all(b"\n]").map(|()| self.out)
    }
}

pub fn json_args(args: &[Arg]) -> Map<String, Json> {
    let json = |value: &Value| match value {
        Value::Number(number) => Json::from(*number),
        Value::Address(address) => format!("{address:#x}").into(),
        Value::Text(text) => Json::from(&**text),
        Value::Flag(flag) => Json::from(*flag),
    };
    args.iter()
        .map(|(name, value)| (name.to_string(), json(value)))
        .collect()
}
