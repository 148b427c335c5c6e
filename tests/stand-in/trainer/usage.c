// Reads the threads' CPU clocks, which unlike /proc are exact for a thread that is running.
#include "trainer/usage.h"

#include "common/support.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static clockid_t thread_clocks[256];
static size_t thread_count;

// The kernel's encoding; libc offers it only for threads whose handle one has.
static clockid_t clock_of_thread(unsigned thread) {
    return ~thread << 3 | 6;
}

static void find_threads(void) {
    DIR *threads = opendir("/proc/self/task");
    if (threads == NULL) {
        die("cannot list this process's threads");
    }
    for (struct dirent *entry; (entry = readdir(threads)) != NULL && thread_count < COUNT_OF(thread_clocks);) {
        if (entry->d_name[0] != '.') {
            thread_clocks[thread_count++] = clock_of_thread(atoi(entry->d_name));
        }
    }
    closedir(threads);
}

static double milliseconds_on(clockid_t clock) {
    struct timespec time;
    if (clock_gettime(clock, &time) != 0) {
        die("a thread whose CPU time is wanted has ended");
    }
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

const char *describe_usage(void) {
    static char text[128];
    if (thread_count == 0) {
        find_threads();
    }
    double threads = 0;
    for (size_t index = 0; index < thread_count; index++) {
        threads += milliseconds_on(thread_clocks[index]);
    }
    snprintf(text, sizeof text, " pid %d threads-ms %.6f process-ms %.6f", getpid(), threads,
             milliseconds_on(CLOCK_PROCESS_CPUTIME_ID));
    return text;
}
