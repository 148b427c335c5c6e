//! The user who called sudo. What npu-trace starts on their behalf runs as them, with their own variables.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use nix::unistd::{self, Gid, Uid, User};
use tracer_analysis::formats::fs::linux::sudo_id;

use super::process_tree::ProcessTree;

/// The variables that sudo sets for root, besides those that start with `SUDO_`.
const SET_BY_SUDO: [&str; 6] = ["HOME", "USER", "LOGNAME", "SHELL", "MAIL", "PATH"];

/// Environment variables, as names and values. Of two with one name, the later counts.
type Variables = Vec<(OsString, OsString)>;

/// The user who typed the command, even if it runs under sudo.
pub struct Caller {
    /// `None` if we run as that user already.
    credentials: Option<Credentials>,
    variables: Variables,
}

#[derive(Clone)]
struct Credentials {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Caller {
    pub fn find() -> Self {
        let mut variables: Variables = env::vars_os().collect();
        let Some((uid, gid)) = sudo_id("SUDO_UID")
            .zip(sudo_id("SUDO_GID"))
            .filter(|_| unistd::geteuid().is_root())
        else {
            return Self {
                credentials: None,
                variables,
            };
        };
        let uid = Uid::from_raw(uid);
        let gid = Gid::from_raw(gid);
        let user = User::from_uid(uid).ok().flatten();
        let groups = user
            .as_ref()
            .and_then(|user| unistd::getgrouplist(&CString::new(&*user.name).ok()?, gid).ok())
            .unwrap_or_else(|| vec![gid]);

        if let Some(before) = variables_before_sudo() {
            variables = restore(before, variables);
        } else if let Some(user) = user {
            variables.push(("HOME".into(), user.dir.into()));
            variables.push(("USER".into(), user.name.clone().into()));
            variables.push(("LOGNAME".into(), user.name.into()));
        }
        Self {
            credentials: Some(Credentials { uid, gid, groups }),
            variables,
        }
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables
            .iter()
            .rev()
            .find(|(known, _)| known == name)
            .map(|(_, value)| &**value)
    }

    /// A command that runs as the caller. The program is looked for on the caller's own `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.variables.iter().cloned());
        if let Some(Credentials { uid, gid, groups }) = self.credentials.clone() {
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

/// sudo clears the variables that it passes on, but keeps its own.
/// Only our direct parent counts: a sudo above a root shell did not start this command.
fn variables_before_sudo() -> Option<Variables> {
    let tree = ProcessTree::read();
    let is_named = |pid: u32, names: &[&str]| tree.stat(pid).is_some_and(|stat| names.contains(&&*stat.comm));
    let sudo = tree
        .ancestors(std::process::id())
        .next()
        .filter(|parent| is_named(*parent, &["sudo", "sudo-rs"]))?;
    let bytes = fs::read(format!("/proc/{sudo}/environ")).ok()?;
    let pair = |entry: &[u8]| {
        let equals_sign = entry
            .iter()
            .position(|byte| *byte == b'=')
            .filter(|index| *index > 0)?;
        let (name, value) = entry.split_at(equals_sign);
        Some((
            OsStr::from_bytes(name).into(),
            OsStr::from_bytes(&value[1..]).into(),
        ))
    };
    Some(bytes.split(|byte| *byte == 0).filter_map(pair).collect())
}

/// Adds to the variables from before sudo those that the user set on sudo's command line.
fn restore(before: Variables, now: Variables) -> Variables {
    let is_set_by_sudo = |name: &OsStr| {
        name.as_bytes().starts_with(b"SUDO_") || SET_BY_SUDO.iter().any(|known| name == *known)
    };
    before
        .into_iter()
        .chain(now.into_iter().filter(|(name, _)| !is_set_by_sudo(name)))
        .collect()
}
