//! The machines, and one boot of one of them.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::arch::Arch;

/// A machine that prints nothing for this long is taken to hang.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// One emulated computer, with its kernel.
pub struct Machine {
    pub name: &'static str,
    pub arch: Arch,
    /// The Debian release whose kernel it boots.
    pub release: &'static str,
    pub cpu: &'static str,
}

/// The first is nearest to most Ascend hosts: Linux 5.10 on an Arm core without SVE.
pub const MACHINES: [Machine; 4] = [
    Machine {
        name: "aarch64-5.10",
        arch: Arch::Aarch64,
        release: "bullseye",
        cpu: "cortex-a72",
    },
    Machine {
        name: "aarch64-6.1",
        arch: Arch::Aarch64,
        release: "bookworm",
        cpu: "max,sve256=on",
    },
    Machine {
        name: "x86_64-5.10",
        arch: Arch::X86_64,
        release: "bullseye",
        cpu: "max",
    },
    Machine {
        name: "x86_64-6.12",
        arch: Arch::X86_64,
        release: "trixie",
        cpu: "max",
    },
];

impl Machine {
    /// Boots with no disk and no network, shows the console, and fails unless the machine reports success on it.
    pub fn boot(&self, mut qemu: Command, kernel: &Path, initramfs: &Path) -> Result<()> {
        qemu.args(["-smp", "2"]);
        self.run(qemu, kernel, initramfs, io::stderr())
    }

    /// Boots with one core, whose clock advances by a nanosecond with each instruction. Returns the console's text.
    pub fn boot_counting_instructions(
        &self,
        mut qemu: Command,
        kernel: &Path,
        initramfs: &Path,
    ) -> Result<String> {
        qemu.args(["-smp", "1", "-icount", "shift=0,sleep=off"]);
        let mut console = Vec::new();
        let result = self.run(qemu, kernel, initramfs, &mut console);
        let console = String::from_utf8_lossy(&console).into_owned();
        result.with_context(|| console.clone())?;
        Ok(console)
    }

    /// Copies the console to `echo`.
    fn run(&self, mut qemu: Command, kernel: &Path, initramfs: &Path, echo: impl Write) -> Result<()> {
        let mut qemu = self
            .add_options(&mut qemu)
            .arg("-kernel")
            .arg(kernel)
            .arg("-initrd")
            .arg(initramfs)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start QEMU")?;
        let log = follow_console(qemu.stdout.take().context("QEMU has no console")?, echo);
        qemu.kill()?;
        qemu.wait()?;

        let verdict = log
            .text
            .lines()
            .find_map(|line| line.trim_end().strip_prefix("vm: verdict "));
        match verdict {
            Some("0") => Ok(()),
            Some(_) => bail!("tests failed"),
            None if log.has_timed_out => bail!("no verdict: it was silent for {SILENCE_TIMEOUT:?}"),
            None => bail!("no verdict: it ended early"),
        }
    }

    fn add_options<'a>(&self, qemu: &'a mut Command) -> &'a mut Command {
        let (board, console) = match self.arch {
            Arch::Aarch64 => ("virt", "ttyAMA0"),
            Arch::X86_64 => ("q35", "ttyS0"),
        };
        qemu.args(["-machine", board, "-accel", "tcg", "-cpu", self.cpu])
            .args(["-m", "3G", "-nodefaults", "-no-reboot"])
            .args(["-nic", "none", "-display", "none", "-serial", "stdio"])
            .args(["-append", &format!("console={console} quiet oops=panic panic=-1")])
    }
}

/// All that a machine has printed.
struct ConsoleLog {
    text: String,
    has_timed_out: bool,
}

/// Copies the console to `echo` until it closes or stays silent for too long.
fn follow_console(mut console: ChildStdout, mut echo: impl Write) -> ConsoleLog {
    let (sender, chunks) = mpsc::channel();
    thread::spawn(move || {
        let mut chunk = [0; 4096];
        while let Ok(length @ 1..) = console.read(&mut chunk) {
            let _ = sender.send(chunk[..length].to_vec());
        }
    });
    let mut bytes = Vec::new();
    loop {
        match chunks.recv_timeout(SILENCE_TIMEOUT) {
            Ok(chunk) => {
                let _ = echo.write_all(&chunk);
                bytes.extend(chunk);
            }
            Err(error) => {
                return ConsoleLog {
                    text: String::from_utf8_lossy(&bytes).into(),
                    has_timed_out: error == RecvTimeoutError::Timeout,
                };
            }
        }
    }
}
