// Clocks, settings, threads and allocation.
#include "common/support.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static uint64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static struct timespec to_timespec(uint64_t nanoseconds) {
    return (struct timespec){.tv_sec = nanoseconds / SECOND, .tv_nsec = nanoseconds % SECOND};
}

uint64_t raw_now(void) {
    return read_clock(CLOCK_MONOTONIC_RAW);
}

uint64_t realtime_now(void) {
    return read_clock(CLOCK_REALTIME);
}

// The tightest of a few readings, since the thread can be interrupted between the two clocks.
static uint64_t measure_offset(uint64_t *uncertainty) {
    uint64_t offset = 0;
    *uncertainty = UINT64_MAX;
    for (int attempt = 0; attempt < 5; attempt++) {
        uint64_t before = raw_now();
        uint64_t realtime = realtime_now();
        uint64_t width = raw_now() - before;
        if (width < *uncertainty) {
            *uncertainty = width;
            offset = realtime - before - width / 2;
        }
    }
    return offset;
}

uint64_t realtime_offset(void) {
    static _Atomic uint64_t offset;
    static _Atomic uint64_t measured_at;
    uint64_t now = raw_now();
    if (offset == 0 || now > measured_at + 10 * MILLISECOND) {
        uint64_t uncertainty;
        uint64_t fresh = measure_offset(&uncertainty);
        if ((uint64_t)llabs((int64_t)(fresh - offset)) > uncertainty + 200) {
            offset = fresh;
        }
        measured_at = now;
    }
    return offset;
}

void sleep_for(uint64_t nanoseconds) {
    struct timespec remaining = to_timespec(nanoseconds);
    while (nanoseconds > 0 && nanosleep(&remaining, &remaining) != 0 && errno == EINTR) {
    }
}

long setting(const char *name, long fallback) {
    // Under `--spawn`, this variable stands for the argument that tells a process its rank.
    bool is_rank = strcmp(name, "RANK") == 0 || strcmp(name, "LOCAL_RANK") == 0;
    const char *text = getenv(is_rank && getenv("STAND_IN_SPAWNED") != NULL ? "STAND_IN_SPAWNED" : name);
    if (text == NULL || *text == '\0') {
        return fallback;
    }
    char *end;
    long value = strtol(text, &end, 10);
    if (*end != '\0') {
        die("%s must be a whole number, not '%s'", name, text);
    }
    return value;
}

uint32_t thread_id(void) {
    static __thread uint32_t id;
    if (id == 0) {
        id = syscall(SYS_gettid);
    }
    return id;
}

struct thread_start {
    const char *name;
    void (*body)(void *);
    void *argument;
};

static void *run_thread(void *argument) {
    struct thread_start start = *(struct thread_start *)argument;
    free(argument);
    prctl(PR_SET_NAME, start.name);
    start.body(start.argument);
    return NULL;
}

pthread_t start_thread(const char *name, void (*body)(void *), void *argument) {
    struct thread_start start = {name, body, argument};
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_thread, duplicate(&start, sizeof start));
    if (error != 0) {
        die("cannot start thread %s: %s", name, strerror(error));
    }
    return thread;
}

void wait_on(pthread_cond_t *condition, pthread_mutex_t *lock) {
    static _Atomic long timed = -1;
    if (timed < 0) {
        timed = setting("STAND_IN_NO_IDLE_THREAD", 0);
    }
    if (timed) {
        wait_at_most(condition, lock, 200 * MILLISECOND);
    } else {
        pthread_cond_wait(condition, lock);
    }
}

void wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t nanoseconds) {
    static _Atomic long polls = -1;
    if (polls < 0) {
        polls = setting("STAND_IN_POLL", 0);
    }
    if (polls) {
        pthread_mutex_unlock(lock);
        sleep_for(nanoseconds < MILLISECOND ? nanoseconds : MILLISECOND);
        pthread_mutex_lock(lock);
        return;
    }
    struct timespec deadline = to_timespec(realtime_now() + nanoseconds);
    pthread_cond_timedwait(condition, lock, &deadline);
}

void *allocate(size_t size) {
    void *memory = calloc(1, later(size, 1));
    if (memory == NULL) {
        die("out of memory");
    }
    return memory;
}

void *duplicate(const void *original, size_t size) {
    return memcpy(allocate(size), original, size);
}

uint64_t hash_text(uint64_t seed, const char *text, size_t length) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325) ^ seed;
    for (size_t index = 0; index < length; index++) {
        hash = (hash ^ (uint8_t)text[index]) * UINT64_C(0x100000001b3);
    }
    return hash;
}

uint64_t profiler_hash(const char *text, size_t length) {
    uint32_t high = 0;
    uint32_t low = 0;
    for (const char *end = text + length; text < end; text++) {
        high = high * 29 + (uint8_t)*text;
        low = low * 131 + (uint8_t)*text;
    }
    return (uint64_t)high << 32 | low;
}

void die(const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "stand-in: %s\n", message);
    _exit(1);
}
