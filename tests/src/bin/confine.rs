//! Runs a command with fewer privileges. It needs root and no other program, so it works on busybox too.
//!
//! `confine without-bpf COMMAND...` takes away every capability that BPF, or `map_files`, would accept.
//!
//! `confine container PATH... -- TREE/bin/trainer ARGUMENTS...` runs the trainer as another user, who is root and process 1 in
//! new user, mount, pid, network and IPC namespaces. Its root is read-only and holds only the PATHs, TREE as `/opt/job`,
//! the current directory as `/output`, and a `noexec` `/tmp` and `/dev/shm`. The first line printed is `pid N`, with
//! the trainer's pid on the host. SIGUSR1 is passed on to it, and its status is passed back.

use std::ffi::{CString, OsStr};
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};
use std::{env, io, mem, ptr};

use libc::{MS_BIND, MS_NOEXEC, MS_PRIVATE, MS_RDONLY, MS_REC, MS_REMOUNT};

const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;
const CAP_CHECKPOINT_RESTORE: u32 = 40;
/// The user id on the host that is root in the container.
const USER_ON_HOST: u32 = 54321;

fn main() -> io::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let mode = arguments.first().map(String::as_str);
    let separator = arguments.iter().position(|word| word == "--");
    match (mode, separator) {
        (Some("without-bpf"), _) => without_bpf(&arguments[1..]),
        (Some("container"), Some(split)) => container(&arguments[1..split], &arguments[split + 1..]),
        _ => Err(io::Error::other("the first argument is without-bpf or container")),
    }
}

/// Turns the result of a system call into an `io::Result`.
fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

fn prctl(option: i32, number: u32) -> io::Result<()> {
    // SAFETY: each option used here takes one number.
    check(unsafe { libc::prctl(option, libc::c_ulong::from(number)) })
}

fn unshare(flags: i32) -> io::Result<()> {
    // SAFETY: it touches no memory.
    check(unsafe { libc::unshare(flags) })
}

fn mount(source: impl AsRef<OsStr>, target: &Path, kind: &str, flags: libc::c_ulong) -> io::Result<()> {
    let c_string = |text: &OsStr| CString::new(text.as_bytes());
    let source = c_string(source.as_ref())?;
    let target = c_string(target.as_ref())?;
    let kind = c_string(kind.as_ref())?;
    // SAFETY: the strings are terminated, and the data may be null.
    check(unsafe {
        libc::mount(
            source.as_ptr(),
            target.as_ptr(),
            kind.as_ptr(),
            flags,
            ptr::null(),
        )
    })
}

fn without_bpf(command: &[String]) -> io::Result<()> {
    for capability in [CAP_SYS_ADMIN, CAP_PERFMON, CAP_BPF, CAP_CHECKPOINT_RESTORE] {
        prctl(libc::PR_CAPBSET_DROP, capability)?;
    }
    Err(Command::new(&command[0]).args(&command[1..]).exec())
}

fn container(shared: &[String], command: &[String]) -> io::Result<()> {
    let tree = Path::new(&command[0])
        .ancestors()
        .nth(2)
        .ok_or(io::ErrorKind::InvalidInput)?;
    let root = env::current_dir()?.join("root");
    build_root(&root, shared, tree)?;
    become_another_user()?;
    // Mounts made by a more privileged user are locked, and a locked one cannot become the root.
    mount(&root, &root, "", MS_BIND | MS_REC)?;
    env::set_current_dir(&root)?;

    let mut trainer = Command::new("/opt/job/bin/trainer");
    trainer
        .args(&command[1..])
        .env("STAND_IN_TRUTH", "/output/truth.jsonl");
    // SAFETY: this process has one thread, so its child may do anything.
    let trainer = unsafe { trainer.pre_exec(enter_root) }.spawn()?;
    println!("pid {}", trainer.id());
    process::exit(supervise(trainer)?)
}

/// Builds the container's read-only root from the shared paths and the stand-in's tree.
fn build_root(root: &Path, shared: &[String], tree: &Path) -> io::Result<()> {
    let mount_tmpfs = |name: &str, flags| {
        fs::create_dir_all(root.join(name))?;
        mount("tmpfs", &root.join(name), "tmpfs", flags)
    };
    let bind_mount = |source: &Path, name: &str| {
        let target = root.join(name.trim_start_matches('/'));
        let directory = if source.is_dir() {
            &target
        } else {
            target.parent().unwrap_or(root)
        };
        fs::create_dir_all(directory)?;
        if !target.exists() {
            File::create(&target)?;
        }
        mount(source, &target, "", MS_BIND)
    };
    unshare(libc::CLONE_NEWNS)?;
    mount("", "/".as_ref(), "", MS_PRIVATE | MS_REC)?;
    mount_tmpfs("", 0)?;
    mount_tmpfs("tmp", MS_NOEXEC)?;
    mount_tmpfs("dev/shm", MS_NOEXEC)?;
    fs::create_dir(root.join("proc"))?;
    for path in shared
        .iter()
        .map(String::as_str)
        .chain(["/dev/null", "/dev/urandom"])
    {
        bind_mount(path.as_ref(), path)?;
    }
    bind_mount(tree, "opt/job")?;
    fs::set_permissions(".", Permissions::from_mode(0o777))?;
    bind_mount(".".as_ref(), "output")?;
    mount("", root, "", MS_REMOUNT | MS_RDONLY)
}

fn become_another_user() -> io::Result<()> {
    // SAFETY: an empty list of groups needs no pointer, and the other two calls take numbers.
    unsafe {
        check(libc::setgroups(0, ptr::null()))?;
        check(libc::setgid(USER_ON_HOST))?;
        check(libc::setuid(USER_ON_HOST))?;
    }
    prctl(libc::PR_SET_DUMPABLE, 1)?;
    let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
    unshare(libc::CLONE_NEWUSER | namespaces)?;
    fs::write("/proc/self/setgroups", "deny")?;
    for map in ["/proc/self/uid_map", "/proc/self/gid_map"] {
        fs::write(map, format!("0 {USER_ON_HOST} 1"))?;
    }
    // The change of user cleared it.
    prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as u32)
}

/// Runs in the new pid namespace, in the directory that is to be the root.
fn enter_root() -> io::Result<()> {
    prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as u32)?;
    mount(
        "proc",
        "proc".as_ref(),
        "proc",
        MS_NOEXEC | libc::MS_NOSUID | libc::MS_NODEV,
    )?;
    // SAFETY: the strings are terminated. The old root ends up on top of the new one, and is taken off it.
    unsafe {
        check(libc::syscall(libc::SYS_pivot_root, c".".as_ptr(), c".".as_ptr()))?;
        check(libc::umount2(c".".as_ptr(), libc::MNT_DETACH))?;
    }
    env::set_current_dir("/")
}

/// Passes SIGUSR1 on to the trainer until it ends, and returns its exit status.
fn supervise(mut trainer: process::Child) -> io::Result<i32> {
    // SAFETY: a set is valid as zeros, and each pointer is to a local. The child has not been waited for
    // when it is signalled.
    unsafe {
        let mut awaited: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&raw mut awaited, libc::SIGUSR1);
        libc::sigaddset(&raw mut awaited, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const awaited, ptr::null_mut());
        loop {
            if let Some(status) = trainer.try_wait()? {
                return Ok(status.code().unwrap_or(128));
            }
            if libc::sigwaitinfo(&raw const awaited, ptr::null_mut()) == libc::SIGUSR1 {
                libc::kill(trainer.id() as i32, libc::SIGUSR1);
            }
        }
    }
}
