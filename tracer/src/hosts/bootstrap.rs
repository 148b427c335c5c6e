//! Turns a POSIX shell on another host into a worker: finds a binary there or copies one, and runs it.
//!
//! A shell reads ahead, so nothing is sent until it has answered what came before.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use tracer_analysis::model::Diagnostic;

use super::connection::Connection;
use crate::worker::protocol::identity;

/// The shell's answers begin with this, which tells them from whatever a login prints.
const MARKER: &str = "npu-trace says:";
/// A copy is given this long for each megabyte, on top of the usual time.
const TIME_PER_MEGABYTE: Duration = Duration::from_secs(5);

/// Sets `d` to a directory that only this user can write, and from which programs can be run.
const FIND_DIRECTORY: &str = r#"d=; for p in /var/tmp /tmp /dev/shm "$HOME"; do t="$p/.npu-trace-$(id -u)"; mkdir -m 700 "$t" 2>/dev/null; [ -d "$t" ] && [ -O "$t" ] && [ ! -L "$t" ] && chmod 700 "$t" && touch "$t/trial" 2>/dev/null && chmod +x "$t/trial" && [ -x "$t/trial" ] && d=$t && break; done"#;

struct Binary {
    /// Differs from build to build.
    name: String,
    bytes: Arc<[u8]>,
}

/// Returns what the shell says of its host, for [`start_worker`]. It sets `b` to the installed npu-trace, if any.
pub async fn greet(connection: &Connection, timeout: Duration) -> Result<String> {
    let greeting = format!(
        r#"say() {{ echo "{MARKER} $*"; }}; b=$(command -v npu-trace); say "$(uname -m)/$(id -u)/$([ -n "$b" ] && "$b" serve --identify 2>/dev/null </dev/null)""#
    );
    run(connection, &greeting, timeout).await
}

/// Replaces the shell with `npu-trace serve`.
pub async fn start_worker(
    connection: &Connection,
    answer: &str,
    timeout: Duration,
    needs_root: bool,
) -> Result<()> {
    let [architecture, user, installed] = answer.splitn(3, '/').collect::<Vec<_>>()[..] else {
        bail!("its shell gave an answer that makes no sense: {answer}");
    };
    if installed != identity() {
        install(connection, architecture, timeout).await?;
    }

    let needs_sudo = needs_root && user != "0";
    let sudo = if needs_sudo { "sudo -n" } else { "" };
    connection
        .outbox
        .send_bytes(format!("exec {sudo} \"$b\" serve\n").as_bytes());
    match connection.line_with("\"Heartbeat\"", timeout).await {
        Ok(_) => {
            connection.outbox.start_heartbeat();
            Ok(())
        }
        Err(error) if needs_sudo => {
            let advice = "npu-trace needs root there: log in as root, or allow sudo without a password.";
            bail!(Diagnostic::of(&error).with_advice(advice))
        }
        Err(error) => Err(error),
    }
}

/// Runs a line of shell, and returns what it gave to `say`.
async fn run(connection: &Connection, script: &str, timeout: Duration) -> Result<String> {
    connection.outbox.send_bytes(format!("{script}\n").as_bytes());
    connection.line_with(MARKER, timeout).await
}

/// Sets `b` to a copy of our binary, which an earlier command may have left there.
async fn install(connection: &Connection, architecture: &str, timeout: Duration) -> Result<()> {
    let binary = binary_for(architecture)?;
    let name = &binary.name;
    let look_for_copy = format!(
        r#"{FIND_DIRECTORY}; b="$d/{name}"; if [ -z "$d" ]; then say nowhere; elif [ -x "$b" ]; then say present; else say absent; fi"#
    );
    match &*run(connection, &look_for_copy, timeout).await? {
        "present" => {}
        "absent" => upload(connection, &binary, timeout).await?,
        _ => bail!(
            Diagnostic::new("it has no temporary directory from which programs may run")
                .with_advice("Install npu-trace there.")
        ),
    }
    let identify = r#"say "$("$b" serve --identify 2>&1 </dev/null | head -n 1)""#;
    let copied = run(connection, identify, timeout).await?;
    ensure!(
        copied == identity(),
        Diagnostic::new(format!("the copy of npu-trace does not work there: {copied}"))
            .with_advice(format!("Install {} on it.", identity()))
    );
    Ok(())
}

/// It also removes the copies of other builds that are over a week old.
async fn upload(connection: &Connection, binary: &Binary, timeout: Duration) -> Result<()> {
    let size = binary.bytes.len();
    let receive = format!(
        r#"find "$d" -name 'npu-trace-*' -mtime +7 -exec rm -f {{}} +; t=$(mktemp "$b.XXXXXX"); say ready; head -c {size} | {{ cat >"$t"; cat >/dev/null; }}; if [ "$(wc -c <"$t")" -eq {size} ] && chmod 700 "$t" && mv -f "$t" "$b"; then say copied; else rm -f "$t"; say "$d"; fi"#
    );
    run(connection, &receive, timeout).await?;
    connection.outbox.send_bytes(binary.bytes.clone());
    let answer = connection
        .line_with(MARKER, timeout + TIME_PER_MEGABYTE * (size >> 20) as u32)
        .await?;
    ensure!(
        answer == "copied",
        Diagnostic::new(format!("npu-trace could not be copied to {answer}"))
            .with_advice("Free some space there, or install npu-trace.")
    );
    Ok(())
}

/// This very binary, or for another architecture `npu-trace-ARCH` beside it. Each is read once.
fn binary_for(architecture: &str) -> Result<Arc<Binary>> {
    static CACHE: Mutex<BTreeMap<String, Arc<Binary>>> = Mutex::new(BTreeMap::new());
    ensure!(
        ["x86_64", "aarch64"].contains(&architecture),
        "it is a {architecture} host, on which npu-trace does not run"
    );
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(binary) = cache.get(architecture) {
        return Ok(binary.clone());
    }
    let bytes = read_binary(architecture)?;
    let name = format!("npu-trace-{:08x}-{}", crc32c::crc32c(&bytes), bytes.len());
    let binary = Arc::new(Binary {
        name,
        bytes: bytes.into(),
    });
    cache.insert(architecture.into(), binary.clone());
    Ok(binary)
}

fn read_binary(architecture: &str) -> Result<Vec<u8>> {
    if architecture == ARCH {
        return fs::read("/proc/self/exe").context("cannot read our own binary");
    }
    let path = env::current_exe()?.with_file_name(format!("npu-trace-{architecture}"));
    fs::read(&path).map_err(|_| {
        let text = format!("it is an {architecture} host, and this npu-trace is built for {ARCH}");
        let advice = format!(
            "Install this version of npu-trace there, or put its {architecture} build at {}.",
            path.display()
        );
        Diagnostic::new(text).with_advice(advice).into()
    })
}
