//! Whether return probes may be used in a job at all. Where not, exits are probed instead.

use std::sync::LazyLock;

use nix::sys::wait::WaitStatus;

use crate::os::child;
use crate::target::Status;

/// The call that a return probe's trampoline makes on x86-64, since Linux 6.11.
const URETPROBE_SYSCALL: u32 = 335;

/// Whether return probes cannot crash a job with this status, or any other job that is being traced.
pub fn return_probes_are_safe(job: &Status) -> bool {
    // Some kernels put that call through a job's seccomp filter, and a refusal crashes the job. It need not be this
    // job: a return probe also acts in any other that is being traced at the same site of the same file.
    static IS_FILTERED: LazyLock<bool> =
        LazyLock::new(|| cfg!(target_arch = "x86_64") && reaches_kernel(false) && !reaches_kernel(true));
    !job.has_shadow_stack() && !*IS_FILTERED
}

/// Whether the kernel handles the call, which it shows by a SIGILL when the caller is no trampoline.
fn reaches_kernel(under_filter: bool) -> bool {
    const HANDLED: i32 = 42;
    extern "C" fn exit_as_handled(_: libc::c_int) {
        // SAFETY: only the trial's child gets here.
        unsafe { libc::_exit(HANDLED) }
    }

    let instruction = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, URETPROBE_SYSCALL),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: all of this happens in a child that ends straight after, and `program` points to `filter`.
    let trial = child::run(|| unsafe {
        libc::signal(libc::SIGILL, exit_as_handled as *const () as libc::sighandler_t);
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        if !under_filter
            || libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &raw const program,
            ) == 0
        {
            libc::syscall(URETPROBE_SYSCALL.into());
        }
        std::io::Error::last_os_error()
            .raw_os_error()
            .unwrap_or(0)
            .to_ne_bytes()
            .to_vec()
    });
    match trial {
        Ok((WaitStatus::Exited(_, HANDLED), _)) => true,
        Ok((_, errno)) if errno == libc::ENOSYS.to_ne_bytes() => false,
        // Our own filter hides the answer, so the worse case is assumed.
        _ => !under_filter,
    }
}
