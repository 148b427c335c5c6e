//! The kernel's log, as `dmesg` would print it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use tracer_analysis::formats::logs::LogReader;

/// The kernel gives one record for each read, and none is longer than this.
const MAX_RECORD_BYTES: usize = 8192;

/// Reads it under the name `dmesg`.
pub fn read(reader: &mut LogReader) -> Result<()> {
    reader.read_stream("dmesg", text()?.as_bytes())
}

fn text() -> io::Result<String> {
    let mut log = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/kmsg")?;
    let uptime = nix::time::ClockId::CLOCK_MONOTONIC.now()?;
    let boot = Timestamp::now() - std::time::Duration::from(uptime);
    let mut text = String::new();
    let mut record = [0; MAX_RECORD_BYTES];
    loop {
        match log.read(&mut record) {
            Ok(0) => return Ok(text),
            Ok(length) => text.extend(line(&String::from_utf8_lossy(&record[..length]), boot)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(text),
            // Records were overwritten while we read.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error),
        }
    }
}

/// A record is `LEVEL,SEQUENCE,MICROSECONDS,FLAGS;MESSAGE`.
fn line(record: &str, boot: Timestamp) -> Option<String> {
    let (header, message) = record.lines().next()?.split_once(';')?;
    let since_boot = SignedDuration::from_micros(header.split(',').nth(2)?.parse().ok()?);
    let time = boot.checked_add(since_boot).ok()?.to_zoned(TimeZone::system());
    Some(format!("{} {message}\n", time.strftime("%FT%T")))
}
