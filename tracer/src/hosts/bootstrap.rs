//! Turns POSIX shells on other hosts into workers: finds a binary there or copies one, and runs it.
//!
//! The tasks of a Slurm step all read the same input. So each script decides by itself whether it applies, and one shell
//! is only the simplest case. A shell reads ahead, so nothing is sent until all have answered what came before.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tracer_analysis::model::Diagnostic;

use super::binary::{Binary, binary_for};
use super::connection::{Connection, Outbox};
use crate::worker::protocol::identity;

/// The shell's answers begin with this, which tells them from whatever a login prints.
pub const MARKER: &str = "npu-trace says:";
/// A copy is given this long for each megabyte, on top of the usual time.
const TIME_PER_MEGABYTE: Duration = Duration::from_secs(5);

/// Sets `d` to a directory that only this user can write, and from which programs can be run.
const FIND_DIRECTORY: &str = r#"d=; for p in /var/tmp /tmp /dev/shm "$HOME"; do t="$p/.npu-trace-$(id -u)"; mkdir -m 700 "$t" 2>/dev/null; [ -d "$t" ] && [ -O "$t" ] && [ ! -L "$t" ] && chmod 700 "$t" && touch "$t/trial" 2>/dev/null && chmod +x "$t/trial" && [ -x "$t/trial" ] && d=$t && break; done"#;

/// Shells that read one input.
pub struct Shells<'a> {
    input: &'a Outbox,
    shells: Vec<Shell<'a>>,
    timeout: Duration,
}

struct Shell<'a> {
    connection: &'a Connection,
    architecture: String,
    is_root: bool,
    /// It has a binary that works with ours.
    has_binary: bool,
    /// Its answer to the last script.
    answer: String,
    failure: Option<Diagnostic>,
    /// It has not answered in time, and may yet take whatever is sent for a script.
    is_silent: bool,
}

/// Sets `b` to the installed npu-trace, if any, and `i` to its identity.
fn greeting() -> String {
    format!(
        r#"say() {{ echo "{MARKER} $*"; }}; b=$(command -v npu-trace); i=$([ -n "$b" ] && "$b" serve --identify 2>/dev/null </dev/null); say "$(uname -m)/$(id -u)/$i""#
    )
}

/// Returns what one shell says of its host, for [`Shells::greeted`].
pub async fn greet(connection: &Connection, timeout: Duration) -> Result<String> {
    connection
        .outbox
        .send_bytes(format!("{}\n", greeting()).as_bytes());
    connection.line_with(MARKER, Instant::now(), timeout).await
}

impl<'a> Shells<'a> {
    /// One shell with its own input, which has given this answer to [`greet`].
    pub fn greeted(connection: &'a Connection, answer: String, timeout: Duration) -> Self {
        Self {
            input: &connection.outbox,
            shells: vec![Shell {
                answer,
                ..Shell::new(connection)
            }],
            timeout,
        }
    }

    /// Greets the shells that share `input`.
    pub async fn greet(
        input: &'a Outbox,
        connections: impl Iterator<Item = &'a Connection>,
        timeout: Duration,
    ) -> Self {
        let mut shells = Self {
            input,
            shells: connections.map(Shell::new).collect(),
            timeout,
        };
        shells.run(&greeting()).await;
        shells
    }

    /// Replaces each shell with `npu-trace serve`, which gets `arguments`. A shell that cannot run it exits.
    pub async fn start_workers(&mut self, needs_root: bool, arguments: &str) {
        for shell in self.usable() {
            shell.read_greeting();
        }
        let lacking = self.usable().filter(|shell| !shell.has_binary);
        let architectures: BTreeSet<String> = lacking.map(|shell| shell.architecture.clone()).collect();
        for architecture in architectures {
            self.install(&architecture).await;
        }

        let sudo = if needs_root {
            r#"$([ "$(id -u)" = 0 ] || echo sudo -n)"#
        } else {
            ""
        };
        self.send(&format!(
            r#"[ "$i" = '{}' ] && exec {sudo} "$b" serve {arguments}; exit 1"#,
            identity()
        ));
        let started: Vec<bool> = self.shells.iter().map(|shell| shell.failure.is_none()).collect();
        self.await_answers("\"Heartbeat\"", self.timeout).await;
        for (shell, was_started) in self.shells.iter_mut().zip(started) {
            if was_started && needs_root && !shell.is_root {
                let advice = "npu-trace needs root there: log in as root, or allow sudo without a password.";
                shell.failure = shell.failure.take().map(|failure| failure.with_advice(advice));
            }
        }
    }

    /// Whether the input can no longer be used, because a shell may misread it.
    pub fn has_silent_shell(&self) -> bool {
        self.shells.iter().any(|shell| shell.is_silent)
    }

    /// For each shell, why it is no worker. Unless one was silent, the others are workers now.
    pub fn into_failures(self) -> Vec<Option<Diagnostic>> {
        self.shells.into_iter().map(|shell| shell.failure).collect()
    }

    fn usable(&mut self) -> impl Iterator<Item = &mut Shell<'a>> {
        self.shells.iter_mut().filter(|shell| shell.failure.is_none())
    }

    fn send(&self, script: &str) {
        if !self.has_silent_shell() {
            self.input.send_bytes(format!("{script}\n").as_bytes());
        }
    }

    /// Runs a line of shell. Each answer is what it gave to `say`.
    async fn run(&mut self, script: &str) {
        self.send(script);
        self.await_answers(MARKER, self.timeout).await;
    }

    /// A shell that has failed still reads the input, so it is waited for too.
    async fn await_answers(&mut self, marker: &str, timeout: Duration) {
        if self.has_silent_shell() {
            for shell in &mut self.shells {
                shell.answer.clear();
            }
            return;
        }
        let since = Instant::now();
        for shell in &mut self.shells {
            match shell.connection.line_with(marker, since, timeout).await {
                Ok(answer) => shell.answer = answer,
                Err(error) => {
                    shell.is_silent = since.elapsed() >= timeout;
                    shell.failure.get_or_insert(Diagnostic::of(&error));
                }
            }
        }
    }

    /// Sets `b` to a copy of our binary, which an earlier command may have left there.
    async fn install(&mut self, architecture: &str) {
        let is_meant = |shell: &&mut Shell| !shell.has_binary && shell.architecture == architecture;
        let binary = match binary_for(architecture) {
            Ok(binary) => binary,
            Err(error) => {
                return self
                    .usable()
                    .filter(is_meant)
                    .for_each(|shell| shell.fail(Diagnostic::of(&error)));
            }
        };
        let applies = format!(
            r#"[ "$i" != '{}' ] && [ "$(uname -m)" = {architecture} ]"#,
            identity()
        );
        let name = &binary.name;
        self.run(&format!(
            r#"s=skipped; if {applies}; then {FIND_DIRECTORY}; b="$d/{name}"; if [ -z "$d" ]; then s=nowhere; elif [ -x "$b" ]; then s=present; else s=absent; fi; fi; say $s"#
        ))
        .await;
        for shell in self.usable().filter(|shell| shell.answer == "nowhere") {
            let diagnostic = Diagnostic::new("it has no temporary directory from which programs may run");
            shell.fail(diagnostic.with_advice("Install npu-trace there."));
        }
        if self.usable().any(|shell| shell.answer == "absent") {
            self.upload(&binary).await;
        }

        self.run(r#"[ $s = skipped ] || i=$("$b" serve --identify 2>&1 </dev/null | head -n 1); say "$i""#)
            .await;
        if self.has_silent_shell() {
            return;
        }
        for shell in self.usable().filter(is_meant) {
            shell.has_binary = shell.answer == identity();
            if !shell.has_binary {
                let diagnostic = Diagnostic::new(format!(
                    "the copy of npu-trace does not work there: {}",
                    shell.answer
                ));
                shell.fail(diagnostic.with_advice(format!("Install {} on it.", identity())));
            }
        }
    }

    /// Every shell takes the bytes. One that stores them also removes the copies of other builds that are over a week old.
    async fn upload(&mut self, binary: &Binary) {
        let size = binary.bytes.len();
        self.run(&format!(
            r#"if [ $s = absent ]; then find "$d" -name 'npu-trace-*' -mtime +7 -exec rm -f {{}} +; t=$(mktemp "$b.XXXXXX"); say ready; head -c {size} | {{ cat >"$t"; cat >/dev/null; }}; if [ "$(wc -c <"$t")" -eq {size} ] && chmod 700 "$t" && mv -f "$t" "$b"; then say done; else rm -f "$t"; say "$d"; fi; else say ready; head -c {size} >/dev/null; say done; fi"#
        ))
        .await;
        if self.has_silent_shell() {
            return;
        }
        self.input.send_bytes(binary.bytes.clone());
        self.await_answers(MARKER, self.timeout + TIME_PER_MEGABYTE * (size >> 20) as u32)
            .await;
        for shell in self.usable().filter(|shell| shell.answer != "done") {
            let diagnostic = Diagnostic::new(format!("npu-trace could not be copied to {}", shell.answer));
            shell.fail(diagnostic.with_advice("Free some space there, or install npu-trace."));
        }
    }
}

impl<'a> Shell<'a> {
    fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            architecture: String::new(),
            is_root: false,
            has_binary: false,
            answer: String::new(),
            failure: None,
            is_silent: false,
        }
    }

    fn read_greeting(&mut self) {
        let [architecture, user, installed] = self.answer.splitn(3, '/').collect::<Vec<_>>()[..] else {
            return self
                .fail(format!("its shell gave an answer that makes no sense: {}", self.answer).into());
        };
        self.is_root = user == "0";
        self.has_binary = installed == identity();
        self.architecture = architecture.into();
    }

    fn fail(&mut self, failure: Diagnostic) {
        self.failure = Some(failure);
    }
}
