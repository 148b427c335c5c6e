//! Turns a POSIX shell on another host into a server: finds a binary there or copies one, and runs it as root.
//!
//! A shell reads ahead, so nothing is sent until it has answered what came before.

use std::collections::BTreeMap;
use std::env::{self, consts::ARCH};
use std::fs;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::connection::Connection;
use super::protocol::identity;

const MARKER: &str = "npu-trace says:";
/// A copy is given this long for each megabyte, on top of the usual time.
const TIME_A_MEGABYTE: Duration = Duration::from_secs(5);

/// Sets `d` to a directory that only this user can write, and from which programs can be run.
const FIND_DIRECTORY: &str = r#"d=; for p in /var/tmp /tmp /dev/shm "$HOME"; do t="$p/.npu-trace-$(id -u)"; mkdir -m 700 "$t" 2>/dev/null; [ -d "$t" ] && [ -O "$t" ] && [ ! -L "$t" ] && chmod 700 "$t" && touch "$t/trial" 2>/dev/null && chmod +x "$t/trial" && [ -x "$t/trial" ] && d=$t && break; done"#;

struct Binary {
    /// Differs from build to build.
    name: String,
    bytes: Arc<[u8]>,
}

/// Returns what the shell says of its host, for [`start_server`].
pub fn greet(connection: &Connection, timeout: Duration) -> Result<String> {
    let greeting = format!(
        r#"say() {{ echo "{MARKER} $*"; }}; b=$(command -v npu-trace); say "$(uname -m)/$(id -u)/$([ -n "$b" ] && "$b" serve --identify 2>/dev/null </dev/null)""#
    );
    run(connection, &greeting, timeout)
}

fn run(connection: &Connection, script: &str, timeout: Duration) -> Result<String> {
    connection.send_bytes(format!("{script}\n").as_bytes());
    connection.line_with(MARKER, timeout)
}

pub fn start_server(connection: &Connection, answer: &str, timeout: Duration) -> Result<()> {
    let run = |script: &str, timeout| run(connection, script, timeout);
    let [architecture, user, installed] = answer.splitn(3, '/').collect::<Vec<_>>()[..] else {
        bail!("its shell gave an answer that makes no sense: {answer}");
    };

    if installed != identity() {
        let Binary { name, bytes } = &*binary_for(architecture)?;
        let look = format!(
            r#"{FIND_DIRECTORY}; b="$d/{name}"; if [ -z "$d" ]; then say nowhere; elif [ -x "$b" ]; then say present; else say absent; fi"#
        );
        match &*run(&look, timeout)? {
            "present" => {}
            "absent" => {
                let size = bytes.len();
                // Copies of other builds are removed after a week.
                let take = format!(
                    r#"find "$d" -name 'npu-trace-*' -mtime +7 -exec rm -f {{}} +; t=$(mktemp "$b.XXXXXX"); say ready; head -c {size} | {{ cat >"$t"; cat >/dev/null; }}; if [ "$(wc -c <"$t")" -eq {size} ] && chmod 700 "$t" && mv -f "$t" "$b"; then say copied; else rm -f "$t"; say "$d"; fi"#
                );
                run(&take, timeout)?;
                connection.send_bytes(bytes.clone());
                let outcome =
                    connection.line_with(MARKER, timeout + TIME_A_MEGABYTE * (size >> 20) as u32)?;
                ensure!(
                    outcome == "copied",
                    "npu-trace could not be copied to {outcome}\nFree some space there, or install npu-trace."
                );
            }
            _ => bail!("it has no temporary directory from which programs may run\nInstall npu-trace there."),
        }
        let copied = run(r#"say "$("$b" serve --identify 2>&1 </dev/null | head -n 1)""#, timeout)?;
        ensure!(
            copied == identity(),
            "the copy of npu-trace does not work there: {copied}\nInstall {} on it.",
            identity()
        );
    }

    let sudo = if user == "0" { "" } else { "sudo -n" };
    connection.send_bytes(format!("exec {sudo} \"$b\" serve\n").as_bytes());
    connection.line_with("\"Beat\"", timeout).map_err(|error| match sudo {
        "" => error,
        _ => {
            anyhow!("{error}\nnpu-trace needs root there: log in as root, or allow sudo without a password.")
        }
    })?;
    connection.start_beating();
    Ok(())
}

/// This very binary, or for another architecture `npu-trace-ARCH` beside it.
fn binary_for(architecture: &str) -> Result<Arc<Binary>> {
    static READ: Mutex<BTreeMap<String, Arc<Binary>>> = Mutex::new(BTreeMap::new());
    ensure!(
        ["x86_64", "aarch64"].contains(&architecture),
        "it is a {architecture} host, on which npu-trace does not run"
    );
    let mut read = READ.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(binary) = read.get(architecture) {
        return Ok(binary.clone());
    }
    let bytes = if architecture == ARCH {
        fs::read("/proc/self/exe").context("cannot read our own binary")?
    } else {
        let path = env::current_exe()?.with_file_name(format!("npu-trace-{architecture}"));
        fs::read(&path).map_err(|_| {
            anyhow!(
                "it is an {architecture} host, and this npu-trace is built for {ARCH}\n\
                 Install this version of npu-trace there, or put its {architecture} build at {}.",
                path.display()
            )
        })?
    };
    let mut checksum = flate2::Crc::new();
    checksum.update(&bytes);
    let binary =
        Binary { name: format!("npu-trace-{:08x}-{}", checksum.sum(), bytes.len()), bytes: bytes.into() };
    Ok(read.entry(architecture.into()).or_insert(binary.into()).clone())
}
