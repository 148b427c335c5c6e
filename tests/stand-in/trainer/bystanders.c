// Idle threads wait in one untimed futex call for the whole run. Busy threads never make a blocking call.
#include "trainer/bystanders.h"

#include "trainer/checks.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BYSTANDER_LIMIT 256
#define BUSY_ROUNDS 200000

static pthread_t threads[BYSTANDER_LIMIT];
static size_t started_count;
static atomic_size_t guarded_count;
// A futex.
static atomic_int stopping;

static void idle(UNUSED void *argument) {
    guard_thread();
    guarded_count++;
    while (!stopping) {
        long result = checked_system_call(SYS_futex, (long)&stopping, FUTEX_WAIT_PRIVATE, 0, 0);
        if (result != 0 && !(stopping && errno == EAGAIN)) {
            fail_check("an untimed wait returned %ld with error %d", result, errno);
        } else if (!stopping) {
            fail_check("an untimed wait ended early");
        }
    }
    check_thread();
}

static void keep_busy(UNUSED void *argument) {
    guard_thread();
    guarded_count++;
    while (!stopping) {
        checked_compute(BUSY_ROUNDS);
        check_thread();
    }
}

static void start_bystander(const char *name, void (*body)(void *)) {
    if (started_count == BYSTANDER_LIMIT) {
        die("too many threads");
    }
    threads[started_count++] = start_thread(name, body, NULL);
    while (guarded_count < started_count) {
        sleep_for(100 * MICROSECOND);
    }
}

void start_idle_thread(void) {
    start_bystander("idle", idle);
}

void start_busy_thread(void) {
    start_bystander("busy", keep_busy);
}

void stop_bystanders(void) {
    stopping = 1;
    syscall(SYS_futex, &stopping, FUTEX_WAKE_PRIVATE, INT_MAX);
    for (size_t index = 0; index < started_count; index++) {
        pthread_join(threads[index], NULL);
    }
}

size_t bystander_count(void) {
    return started_count;
}

pthread_t bystander_thread(size_t index) {
    return threads[index];
}
