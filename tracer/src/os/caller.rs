//! The user who called sudo. What npu-trace starts on their behalf runs as them, with their own variables.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use nix::unistd::{self, Gid, Uid, User};
use tracer_analysis::formats::output::sudo_id;

use super::ProcessTree;

pub struct Caller {
    /// `None` if there is no need to change.
    identity: Option<(Uid, Gid, Vec<Gid>)>,
    variables: Vec<(OsString, OsString)>,
}

impl Caller {
    pub fn find() -> Self {
        let mut caller = Self {
            identity: None,
            variables: env::vars_os().collect(),
        };
        let Some((uid, gid)) = sudo_id("SUDO_UID")
            .zip(sudo_id("SUDO_GID"))
            .filter(|_| unistd::geteuid().is_root())
        else {
            return caller;
        };
        let (uid, gid, user) = (
            Uid::from_raw(uid),
            Gid::from_raw(gid),
            User::from_uid(uid.into()).ok().flatten(),
        );
        let groups = user
            .as_ref()
            .and_then(|user| unistd::getgrouplist(&CString::new(&*user.name).ok()?, gid).ok());
        caller.identity = Some((uid, gid, groups.unwrap_or_else(|| vec![gid])));
        match (variables_before_sudo(), user) {
            (Some(before), _) => caller.variables = restore(before, caller.variables),
            (None, Some(user)) => {
                let own = [
                    ("HOME", user.dir.as_os_str()),
                    ("USER", user.name.as_ref()),
                    ("LOGNAME", user.name.as_ref()),
                ];
                caller
                    .variables
                    .extend(own.map(|(name, value)| (name.into(), value.into())));
            }
            (None, None) => {}
        }
        caller
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables
            .iter()
            .rev()
            .find(|(known, _)| known == name)
            .map(|(_, value)| &**value)
    }

    /// The program is looked for on the caller's own `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.variables.iter().cloned());
        if let Some((uid, gid, groups)) = self.identity.clone() {
            let become_caller = move || {
                Ok(unistd::setgroups(&groups)
                    .and_then(|()| unistd::setgid(gid))
                    .and_then(|()| unistd::setuid(uid))?)
            };
            // SAFETY: the closure makes three system calls, and neither allocates nor locks.
            unsafe { command.pre_exec(become_caller) };
        }
        command
    }
}

/// sudo clears the variables that it passes on, but not its own. A sudo above a root shell is not the caller's.
fn variables_before_sudo() -> Option<Vec<(OsString, OsString)>> {
    let tree = ProcessTree::read();
    let is_named = |pid: u32, names: &[&str]| tree.stat(pid).is_some_and(|stat| names.contains(&&*stat.comm));
    let sudo = tree
        .ancestors(std::process::id())
        .next()
        .filter(|parent| is_named(*parent, &["sudo", "sudo-rs"]))?;
    let bytes = fs::read(format!("/proc/{sudo}/environ")).ok()?;
    let pair = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=').filter(|at| *at > 0)?);
        Some((
            OsStr::from_bytes(name).into(),
            OsStr::from_bytes(&value[1..]).into(),
        ))
    };
    Some(bytes.split(|byte| *byte == 0).filter_map(pair).collect())
}

/// What the user set on sudo's own command line stays, and what sudo made up goes.
fn restore(before: Vec<(OsString, OsString)>, now: Vec<(OsString, OsString)>) -> Vec<(OsString, OsString)> {
    let is_sudos = |name: &OsStr| {
        name.as_bytes().starts_with(b"SUDO_")
            || ["HOME", "USER", "LOGNAME", "SHELL", "MAIL", "PATH"]
                .iter()
                .any(|known| name == *known)
    };
    before
        .into_iter()
        .chain(now.into_iter().filter(|(name, _)| !is_sudos(name)))
        .collect()
}
