//! A host of a test's own: namespaces with their own processes, network, name, `/etc`, `/run` and `/var/tmp`.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, Stream, scratch_directory, settings};

/// An account on every host, whose password is locked and who may use sudo without it.
pub const USER: &str = "tester";
pub const USER_ID: u32 = 4321;

/// `$1` is the name, `$2` a scratch directory, and `$3` the unpacked packages that are laid over the machine's own.
const BOOT: &str = r#"set -e
hostname "$1"
ip link set lo up
mount -t tmpfs host "$2"
mkdir "$2/etc" "$2/work"
lower=/etc
if [ -d "$3/usr" ]; then
    mount -t overlay host -o "lowerdir=$3/usr:/usr" /usr
    lower="$3/etc:/etc"
fi
mount -t overlay host -o "lowerdir=$lower,upperdir=$2/etc,workdir=$2/work" /etc
for directory in /run /var/tmp; do mount -t tmpfs host $directory; done
mkdir -p /run/sshd /run/home /etc/sudoers.d
sed -i -e "/:4321:/d" -e "/^sshd:/d" /etc/passwd
printf '%s\n' "tester:x:4321:4321::/run/home:/bin/sh" "sshd:x:4322:4322::/run/sshd:/bin/false" >>/etc/passwd
printf '%s\n' "tester:x:4321:" "trainers:x:4323:tester" >>/etc/group
echo "tester:*:19000:0:99999:7:::" >>/etc/shadow
echo "tester ALL=(ALL) NOPASSWD: ALL" >/etc/sudoers.d/tester
echo "127.0.0.1 localhost $1" >/run/hosts
mount --bind /run/hosts /etc/hosts
chown tester:tester /run/home
echo ready
while :; do sleep 1000 & wait; done"#;

pub struct Host {
    pub name: String,
    /// The first process of its pid namespace, whose end is that of all the others.
    first: u32,
    _holder: Process,
    _directory: TempDir,
}

impl Host {
    #[track_caller]
    pub fn boot(name: &str) -> Self {
        let (directory, packages) = (scratch_directory(), settings::tool("cluster"));
        let mut command = Command::new("unshare");
        command.args("--net --uts --mount --pid --fork --kill-child --mount-proc sh -c".split(' '));
        command
            .args([BOOT, "sh", name])
            .arg(directory.path())
            .arg(packages.canonicalize().unwrap_or(packages));
        let holder = Process::spawn(&mut command);
        holder.wait_for(Stream::Stdout, "ready", |lines| lines.first().map(drop));
        Self {
            name: name.into(),
            first: holder.child(),
            _holder: holder,
            _directory: directory,
        }
    }

    /// As this machine sees it.
    pub fn first_pid(&self) -> u32 {
        self.first
    }

    /// The words that run a command there, in the same directory, as a child of the process that they start.
    pub fn entrance(&self) -> Vec<OsString> {
        let script = format!(r#"exec nsenter --target {} --all --wdns="$PWD" "$@""#, self.first);
        ["sh", "-c", &script, "sh"].map(Into::into).into()
    }

    /// The same, as [`USER`], who gets the directory.
    pub fn user_entrance(&self) -> Vec<OsString> {
        let script = format!(
            r#"chown {USER} . && exec setpriv --reuid {USER_ID} --regid {USER_ID} --init-groups env HOME=/run/home "$@""#
        );
        [
            self.entrance(),
            ["sh", "-c", &script, "sh"].map(Into::into).into(),
        ]
        .concat()
    }

    fn shell(&self, script: &str) -> Command {
        let words = self.entrance();
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(["sh", "-ec", script])
            .current_dir("/");
        command
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        Process::output_of(&mut self.shell(script))
    }

    #[track_caller]
    pub fn spawn(&self, script: &str) -> Process {
        Process::spawn(&mut self.shell(script))
    }

    #[track_caller]
    pub fn write(&self, path: impl AsRef<Path>, text: &str) {
        let inside = path.as_ref().strip_prefix("/").unwrap();
        std::fs::write(
            Path::new(&format!("/proc/{}/root", self.first)).join(inside),
            text,
        )
        .unwrap();
    }

    /// Sets the wall clock of every process that starts there from now on.
    #[track_caller]
    pub fn set_clock_ahead(&self, seconds: i64) {
        let source = settings::repository().join("tests/cluster/skewed_clock.c");
        let flags = format!("-shared -fPIC -Wall -Wextra -Werror -D_GNU_SOURCE -DSKEW_SECONDS={seconds}");
        self.run(&format!(
            "cc {flags} -o /run/skew.so '{}'; echo /run/skew.so >/etc/ld.so.preload",
            source.display()
        ));
    }
}
