//! Parses the values of the options that only `monitor` has.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;

use tracer_analysis::model::{ActivityKind, MILLISECOND, SECOND, Time};

use crate::cli::quantities::parse_time;
use crate::worker::monitor::SlowStepRule;

const VALID_INTERVALS: RangeInclusive<Time> = 100 * MILLISECOND..=3600 * SECOND;
const MAX_SLOW_STEP_FACTOR: f64 = 1e6;

pub fn parse_interval(text: &str) -> Result<Time, &'static str> {
    match parse_time(text) {
        Ok(time) if VALID_INTERVALS.contains(&time) => Ok(time),
        _ => Err("expected 0.1 to 3600 seconds"),
    }
}

/// Unlike other times, a duration may be 0, which means no end.
pub fn parse_duration(text: &str) -> Result<Time, String> {
    if text.trim().parse() == Ok(0.0) {
        return Ok(0);
    }
    parse_time(text)
}

pub fn parse_kinds(text: &str) -> Result<BTreeSet<ActivityKind>, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(BTreeSet::new());
    }
    text.split(',').map(str::parse).collect()
}

pub fn parse_file_count(text: &str) -> Result<usize, &'static str> {
    match text.parse() {
        Ok(count) if count >= 2 => Ok(count),
        _ if text == "-1" => Ok(usize::MAX),
        _ => Err("expected 2 or more, or -1 for all"),
    }
}

/// A bare number is refused, because it could be a factor or a number of seconds.
pub fn parse_slow_step(text: &str) -> Result<SlowStepRule, &'static str> {
    let text = text.trim();
    if let Some(factor) = text.strip_suffix(['x', 'X', '×']) {
        if let Ok(factor) = factor.trim().parse()
            && factor > 1.0
            && factor < MAX_SLOW_STEP_FACTOR
        {
            return Ok(SlowStepRule::TimesTheMedian(factor));
        }
    } else if text.ends_with(char::is_alphabetic)
        && let Ok(limit) = parse_time(text)
    {
        return Ok(SlowStepRule::LongerThan(limit));
    }
    Err("expected a factor above 1 with an x, such as 1.5x, or a time with its unit, such as 3s")
}

/// A port alone is on the loopback interface. Of a name's addresses, one of IPv4 is preferred.
pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    if let Ok(port) = text.trim_start_matches(':').parse() {
        return Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    }
    let addresses = text.to_socket_addrs().into_iter().flatten();
    addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or("expected a port, such as 9410, or an address with one, such as 0.0.0.0:9410")
}
