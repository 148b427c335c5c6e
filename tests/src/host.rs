//! A host of a test's own: namespaces with their own processes, network, name, `/etc`, `/run` and `/var/tmp`.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, Stream, scratch_directory, settings};

/// An account on every host, whose password is locked and who may use sudo without it.
pub const USER: &str = "tester";
/// The user id and group id of [`USER`].
pub const USER_ID: u32 = 4321;

/// The script of a host's first process. `$1` is the host's name, `$2` a scratch directory, and `$3` the unpacked
/// packages that are laid over the machine's own.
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

/// A simulated host. Dropping it ends every process in it.
pub struct Host {
    pub name: String,
    /// The first process of the host's pid namespace. When it ends, all the others do.
    first_pid: u32,
    _unshare: Process,
    _directory: TempDir,
}

impl Host {
    /// Starts a host of this name, and waits until it is ready.
    #[track_caller]
    pub fn boot(name: &str) -> Self {
        let directory = scratch_directory();
        let packages = settings::tool("cluster");
        let mut command = Command::new("unshare");
        command.args("--net --uts --mount --pid --fork --kill-child --mount-proc sh -c".split(' '));
        command
            .args([BOOT, "sh", name])
            .arg(directory.path())
            .arg(packages.canonicalize().unwrap_or(packages));
        let unshare = Process::spawn(&mut command);
        unshare.wait_for(Stream::Stdout, "ready", |lines| lines.first().map(drop));
        Self {
            name: name.into(),
            first_pid: unshare.child(),
            _unshare: unshare,
            _directory: directory,
        }
    }

    /// The pid of the host's first process, as this machine sees it.
    pub fn first_pid(&self) -> u32 {
        self.first_pid
    }

    /// The words to put before a command to run it on this host, in the same directory. The command becomes a
    /// child of the process that they start.
    pub fn command_prefix(&self) -> Vec<OsString> {
        let script = format!(
            r#"exec nsenter --target {} --all --wdns="$PWD" "$@""#,
            self.first_pid
        );
        ["sh", "-c", &script, "sh"].map(Into::into).into()
    }

    /// Like [`Self::command_prefix`], but runs the command as [`USER`], who becomes the directory's owner.
    pub fn user_command_prefix(&self) -> Vec<OsString> {
        let script = format!(
            r#"chown {USER} . && exec setpriv --reuid {USER_ID} --regid {USER_ID} --init-groups env HOME=/run/home "$@""#
        );
        [
            self.command_prefix(),
            ["sh", "-c", &script, "sh"].map(Into::into).into(),
        ]
        .concat()
    }

    fn shell(&self, script: &str) -> Command {
        let words = self.command_prefix();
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

    /// Starts a script on this host, and does not wait for it.
    #[track_caller]
    pub fn spawn(&self, script: &str) -> Process {
        Process::spawn(&mut self.shell(script))
    }

    /// Writes a file on this host. `path` is absolute.
    #[track_caller]
    pub fn write(&self, path: impl AsRef<Path>, text: &str) {
        let relative = path.as_ref().strip_prefix("/").unwrap();
        std::fs::write(
            Path::new(&format!("/proc/{}/root", self.first_pid)).join(relative),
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
