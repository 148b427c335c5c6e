// Keeps known values in everything that a tool which borrows a thread must put back, and compares them afterwards.
#include "trainer/checks.h"

#include "trainer/registers.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ALTERNATE_STACK_SIZE (256 << 10)
#define ERRNO_PATTERN 0x7e57
#define REPORTED_FAILURE_LIMIT 20
#define LONGEST_COMPUTATION (60 * MICROSECOND)
#define NOMINAL_ROUNDS_PER_MILLISECOND 250000

// Round toward zero, which is nobody's default.
#ifdef __x86_64__
#define CONTROL_PATTERN 0x7f80
#else
#define CONTROL_PATTERN 0xc00000
#define HWCAP_HAS_SVE (1 << 22)
#endif

static atomic_int failure_count;
static uint64_t rounds_per_millisecond = NOMINAL_ROUNDS_PER_MILLISECOND;
static __thread sigset_t expected_mask;
static __thread stack_t expected_stack;
static __thread struct registers pattern;

void fail_check(const char *format, ...) {
    if (++failure_count > REPORTED_FAILURE_LIMIT) {
        return;
    }
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "trainer: check failed in thread %u: %s\n", thread_id(), message);
}

bool all_checks_held(void) {
    return failure_count == 0;
}

static void fill_with_pattern(void *memory, size_t size) {
    uint64_t state = thread_id();
    for (size_t index = 0; index < size; index++) {
        state = state * UINT64_C(6364136223846793005) + 1;
        ((uint8_t *)memory)[index] = state >> 56;
    }
}

void guard_thread(void) {
    sigemptyset(&expected_mask);
    sigaddset(&expected_mask, SIGTTOU);
    sigaddset(&expected_mask, SIGRTMAX - 2 - thread_id() % 8);
    pthread_sigmask(SIG_SETMASK, &expected_mask, NULL);
    stack_t stack = {.ss_sp = allocate(ALTERNATE_STACK_SIZE), .ss_size = ALTERNATE_STACK_SIZE};
    sigaltstack(&stack, NULL);
    expected_stack = stack;
    fill_with_pattern(&pattern, sizeof pattern);
    pattern.control = CONTROL_PATTERN;
}

void check_thread(void) {
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (int number = 1; number <= SIGRTMAX; number++) {
        if (sigismember(&mask, number) != sigismember(&expected_mask, number)) {
            fail_check("the mask of signal %d changed", number);
            break;
        }
    }
    stack_t stack;
    sigaltstack(NULL, &stack);
    if (stack.ss_sp != expected_stack.ss_sp || stack.ss_size != expected_stack.ss_size || stack.ss_flags != 0) {
        fail_check("the alternate signal stack changed");
    }
}

bool on_expected_stack(void) {
    uintptr_t depth = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)expected_stack.ss_sp;
    return expected_stack.ss_size == 0 || depth < expected_stack.ss_size;
}

static bool has_avx(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx");
#else
    return false;
#endif
}

static long checked_call(const char *activity, void *function, const long arguments[5]) {
    // This copy doubles as a canary on the stack.
    struct registers before = pattern;
    struct registers after = pattern;
    errno = ERRNO_PATTERN;
    long result = call_with_registers(&before, &after, function, arguments, has_avx());
    int error = errno;

    const char *damaged = NULL;
    if (memcmp(&before, &pattern, sizeof pattern) != 0) {
        damaged = "the stack";
    } else if (memcmp(after.general, pattern.general, sizeof pattern.general) != 0) {
        damaged = "a callee-saved register";
    } else if (memcmp(after.vectors, pattern.vectors, sizeof pattern.vectors) != 0) {
        damaged = "a vector register";
    } else if (memcmp(after.red_zone, pattern.red_zone, sizeof pattern.red_zone) != 0) {
        damaged = "the stack's red zone";
    } else if (after.control != pattern.control) {
        damaged = "the floating-point control register";
    } else if (result != -1 && error != ERRNO_PATTERN) {
        damaged = "errno";
    }
    if (damaged != NULL) {
        fail_check("%s changed during %s", damaged, activity);
    }
    errno = error;
    return result;
}

long checked_system_call(long number, long first, long second, long third, long fourth) {
    return checked_call("a wait", syscall, (long[]){number, first, second, third, fourth});
}

// A system call may clear the upper parts of SVE registers, so only computation can check those.
static void checked_sve_compute(UNUSED long rounds) {
#ifdef __aarch64__
    static __thread uint64_t before[LARGEST_SVE_STATE / sizeof(uint64_t)];
    static __thread uint64_t after[LARGEST_SVE_STATE / sizeof(uint64_t)];
    if (!(getauxval(AT_HWCAP) & HWCAP_HAS_SVE)) {
        return;
    }
    if (before[0] == 0) {
        fill_with_pattern(before, sizeof before);
        fill_with_pattern(after, sizeof after);
    }
    churn_sve(before, after, rounds);
    if (memcmp(before, after, sizeof before) != 0) {
        fail_check("an SVE register changed during a computation");
    }
#endif
}

void checked_compute(long rounds) {
    if (checked_call("a computation", churn, (long[5]){rounds, has_avx()}) != 0) {
        fail_check("a scratch register changed during a computation");
    }
    checked_sve_compute(rounds);
}

void calibrate_work(bool measure) {
    // Threads started from here on inherit this, and oversleep less.
    prctl(PR_SET_TIMERSLACK, 1);
    const long rounds = 5000;
    uint64_t fastest = UINT64_MAX;
    for (int attempt = 0; measure && attempt < 10; attempt++) {
        uint64_t start = raw_now();
        checked_compute(rounds);
        uint64_t elapsed = later(raw_now() - start, 1);
        if (elapsed < fastest) {
            fastest = elapsed;
            rounds_per_millisecond = rounds * MILLISECOND / elapsed;
        }
    }
}

void host_work(uint64_t nanoseconds) {
    if (nanoseconds <= LONGEST_COMPUTATION) {
        checked_compute(1 + nanoseconds * rounds_per_millisecond / MILLISECOND);
        return;
    }
    struct timespec remaining = {.tv_sec = nanoseconds / SECOND, .tv_nsec = nanoseconds % SECOND};
    while (checked_system_call(SYS_nanosleep, (long)&remaining, (long)&remaining, 0, 0) != 0) {
        if (errno != EINTR) {
            fail_check("a sleep failed with error %d", errno);
            return;
        }
    }
}
