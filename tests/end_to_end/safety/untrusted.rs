//! The tracer is root, and neither the job nor the machine's other users are trusted.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{fs, mem};

use harness::{Comparison, StandIn, Tracer, require, scratch_directory};

use super::intercept::intercept;
use super::support::{AGENT, ANY_OVERHEAD, patch, proc_entries, small_trainer};

/// The abstract names on which this process listens.
fn sockets_of(pid: u32) -> BTreeSet<String> {
    let link = |number| fs::read_link(format!("/proc/{pid}/fd/{number}")).ok();
    let held: BTreeSet<_> = proc_entries(pid, "fd").into_iter().filter_map(link).collect();
    let name_if_held = |line: &str| {
        let [.., inode, name] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        name.strip_prefix('@')
            .filter(|_| held.contains(Path::new(&format!("socket:[{inode}]"))))
            .map(Into::into)
    };
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/net/unix")).unwrap())
        .lines()
        .filter_map(name_if_held)
        .collect()
}

/// The standard library has no `SOCK_SEQPACKET`, but a connected one reads like a stream.
fn connect(name: &str) -> UnixStream {
    // SAFETY: the address is valid as zeros and no longer than stated, and the new descriptor has one owner.
    unsafe {
        let mut address: libc::sockaddr_un = mem::zeroed();
        address.sun_family = libc::AF_UNIX as _;
        for (to, from) in address.sun_path[1..].iter_mut().zip(name.bytes()) {
            *to = from as _;
        }
        let socket = libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC, 0);
        assert!(socket >= 0);
        let socket = OwnedFd::from_raw_fd(socket);
        let length = mem::offset_of!(libc::sockaddr_un, sun_path) + 1 + name.len();
        assert_eq!(
            libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length as _),
            0,
            "{name}"
        );
        socket.into()
    }
}

#[test]
fn a_stranger_who_connects_to_the_tracer_before_the_job_does_gets_nothing() {
    require!(Root);
    let job = small_trainer("").start();
    let (tracer, strangers) = intercept(&job, "", 0, |tracer| {
        sockets_of(tracer.process().pid())
            .iter()
            .map(|name| connect(name))
            .collect::<Vec<_>>()
    });
    let trace = tracer.wait().expect_status(0).trace();
    let strangers = strangers.unwrap();

    assert!(!strangers.is_empty());
    for mut stranger in strangers {
        assert_eq!(stranger.read(&mut [0; 64]).unwrap_or(0), 0);
    }
    assert_eq!(
        sockets_of(job.pid()),
        BTreeSet::new(),
        "the resident agent listens to nobody"
    );
    Comparison::new(&trace, &job.finish()).assert_everything();
}

#[test]
fn nothing_is_written_through_a_symbolic_link() {
    require!(Root);
    let job = small_trainer("").start();
    let directory = scratch_directory();
    let path = |name| directory.path().join(name);
    fs::write(path("precious"), "precious").unwrap();
    for (link, target) in [
        ("a.pftrace", "precious"),
        ("b.pftrace", "absent"),
        ("c.pftrace.partial", "precious"),
    ] {
        symlink(target, path(link)).unwrap();
    }

    for name in ["a.pftrace", "b.pftrace"] {
        Tracer::attach(&job, "-o")
            .arg(path(name))
            .run()
            .expect_status(1)
            .expect_message("symbolic link");
    }
    assert!(!job.has_mapped(AGENT));
    Tracer::attach(&job, "-o")
        .arg(path("c.pftrace"))
        .run()
        .expect_status(0);
    assert!(!path("c.pftrace").is_symlink());
    assert!(!path("absent").exists());
    assert_eq!(fs::read_to_string(path("precious")).unwrap(), "precious");
    job.finish();
}

#[track_caller]
fn assert_is_plain_text(text: &str) {
    assert!(
        !text.contains(|character: char| character.is_control() && character != '\n'),
        "{text:?}"
    );
}

#[test]
fn hostile_names_of_kernels_threads_and_versions_stay_text() {
    require!(Root);
    let stand_in = StandIn::private();
    patch(
        &stand_in
            .root()
            .join("site-packages/torch_npu/lib/libtorch_npu.so"),
        "acl_thread",
        "\x1b]0;owned\x07",
    );
    fs::write(
        stand_in.cann().join("share/info/runtime/version.info"),
        "Version=9\x1b[2J\u{9b}\r.1\n",
    )
    .unwrap();
    patch(&stand_in.trainer(), "MatMulV2", "\x1b[2J\r\x07V2");
    let job = small_trainer("--kernels 60").on(&stand_in).start();

    let outcome = Tracer::attach(&job, &format!("-vv --level 1 {ANY_OVERHEAD}"))
        .run()
        .expect_status(0)
        .expect_message("CANN 9\\u{1b}[2J");
    assert!(outcome.stdout.contains("\\u{1b}[2J"), "{}", outcome.stdout);
    assert_is_plain_text(&outcome.stdout);
    assert_is_plain_text(&outcome.stderr);
    let trace = outcome.trace();
    assert!(trace.slices.iter().any(|slice| slice.track.contains("owned")));
    for arguments in ["doctor --pid", "attach --json --pid"] {
        let outcome = Tracer::new(&format!("{arguments} {}", job.pid()))
            .run()
            .expect_status(0);
        assert_is_plain_text(&outcome.stderr);
        assert!(
            !outcome.stdout.contains(['\x1b', '\x07', '\r']),
            "{:?}",
            outcome.stdout
        );
    }
    job.process().signal(libc::SIGUSR1);
    assert!(job.process().wait().success());
}

#[test]
fn a_hostile_range_name_stays_text_in_the_advice() {
    require!(Root);
    let stand_in = StandIn::private();
    patch(&stand_in.trainer(), "_SingleProcess", "\x1b[2J\r\x1b]0;owns\x07");
    let job = small_trainer("--no-optimizer").on(&stand_in).start();

    let outcome = Tracer::attach(&job, "--timeout 2s")
        .run()
        .expect_status(1)
        .expect_message("\\u{1b}[2J");
    assert_is_plain_text(&outcome.stderr);
    job.finish();
}
