// System call filters. Threads inherit them, so they are installed before the first one starts.
#include "common/support.h"
#include "trainer/habits.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// Old kernel headers lack it.
#define KILL_PROCESS 0x80000000U

// A container runtime from the days of Linux 4.18 knows nothing after rseq.
#ifdef __x86_64__
#define NEWEST_KNOWN_CALL 334
#else
#define NEWEST_KNOWN_CALL 293
#endif

#define LOAD_CALL_NUMBER BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))

static void install(struct sock_filter *instructions, size_t count) {
    struct sock_fprog program = {count, instructions};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
        die("cannot install a seccomp filter: %s", strerror(errno));
    }
}

void install_seccomp_filter(const char *mode) {
    struct sock_filter refuse_unknown[] = {
        LOAD_CALL_NUMBER,
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, NEWEST_KNOWN_CALL, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_filter refuse_sockets[] = {
        LOAD_CALL_NUMBER,
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_connect, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, strcmp(mode, "kill") == 0 ? KILL_PROCESS : SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (strcmp(mode, "allow") == 0) {
        install(refuse_unknown, COUNT_OF(refuse_unknown));
    } else {
        install(refuse_sockets, COUNT_OF(refuse_sockets));
    }
}
