// Clocks, settings, threads and allocation. Every library links its own private copy.
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)

static inline uint64_t later(uint64_t first, uint64_t second) {
    return first > second ? first : second;
}

// CLOCK_MONOTONIC_RAW, the clock of all host reports and of the device's schedule.
uint64_t raw_now(void);
uint64_t realtime_now(void);
// What to add to a raw time to get CLOCK_REALTIME. It moves only when the two clocks drift apart.
uint64_t realtime_offset(void);
// Sleeps the whole time, whatever signals arrive.
void sleep_for(uint64_t nanoseconds);

// The number in an environment variable.
long setting(const char *name, long fallback);

uint32_t thread_id(void);
pthread_t start_thread(const char *name, void (*body)(void *), void *argument);
// An untimed wait, unless STAND_IN_NO_IDLE_THREAD forbids those. Callers must allow for early returns.
void wait_on(pthread_cond_t *condition, pthread_mutex_t *lock);
void wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t nanoseconds);

// Zeroed memory; never NULL.
void *allocate(size_t size);
void *duplicate(const void *original, size_t size);
uint64_t hash_text(uint64_t seed, const char *text, size_t length);
// The hash by which names travel from CANN to a profiler.
uint64_t profiler_hash(const char *text, size_t length);
__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);
