//! A host of eight ranks that replays a recording, so that the benchmark can have a thousand hosts on one machine.
//!
//! `replayed_host record DIR PID` looks at a running job of eight ranks. `DIR/trace.pftrace` must be a capture of that job.
//! `replayed_host DIR HOSTS ... NAME sh` then takes the place of ssh, the shell and the worker, and speaks their protocol.

#[cfg(target_os = "linux")]
mod capture;
#[cfg(target_os = "linux")]
mod recording;
#[cfg(target_os = "linux")]
mod worker;

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [mode, directory, pid] if mode == "record" => recording::record(directory.as_ref(), pid.parse()?),
        [directory, hosts, .., name, _shell] => {
            let host = recording::ReplayedHost::new(directory.into(), name, hosts.parse()?)?;
            worker::serve(host)
        }
        _ => anyhow::bail!("usage: replayed_host record DIR PID, or replayed_host DIR HOSTS NAME sh"),
    }
}

#[cfg(not(target_os = "linux"))]
fn main() {}
