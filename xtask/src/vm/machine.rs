//! The machines, and one boot of one of them.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::arch::Arch;

/// A machine that prints nothing for this long is taken to hang.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);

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
    /// Boots with no disk and no network, shows the console, and fails unless `init.sh` reports success on it.
    pub fn boot(&self, mut qemu: Command, kernel: &Path, initramfs: &Path) -> Result<()> {
        let (board, console) = match self.arch {
            Arch::Aarch64 => ("virt", "ttyAMA0"),
            Arch::X86_64 => ("q35", "ttyS0"),
        };
        let mut qemu = qemu
            .args([
                "-machine", board, "-accel", "tcg", "-cpu", self.cpu, "-smp", "2", "-m", "3G",
            ])
            .args([
                "-nodefaults",
                "-nic",
                "none",
                "-display",
                "none",
                "-serial",
                "stdio",
                "-no-reboot",
            ])
            .args(["-append", &format!("console={console} quiet oops=panic panic=-1")])
            .args(["-kernel".as_ref(), kernel, "-initrd".as_ref(), initramfs])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start QEMU")?;

        let mut console = qemu.stdout.take().context("QEMU has no console")?;
        let (sender, chunks) = mpsc::channel();
        thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = console.read(&mut chunk) {
                let _ = sender.send(chunk[..length].to_vec());
            }
        });
        let mut log = Vec::new();
        let end = loop {
            match chunks.recv_timeout(LONGEST_SILENCE) {
                Ok(chunk) => {
                    let _ = io::stderr().write_all(&chunk);
                    log.extend(chunk);
                }
                Err(end) => break end,
            }
        };
        qemu.kill()?;
        qemu.wait()?;

        let log = String::from_utf8_lossy(&log);
        match (
            log.lines()
                .find_map(|line| line.trim_end().strip_prefix("vm: verdict ")),
            end,
        ) {
            (Some("0"), _) => Ok(()),
            (Some(_), _) => bail!("tests failed"),
            (None, RecvTimeoutError::Timeout) => bail!("no verdict: it was silent for {LONGEST_SILENCE:?}"),
            (None, RecvTimeoutError::Disconnected) => bail!("no verdict: it ended early"),
        }
    }
}
