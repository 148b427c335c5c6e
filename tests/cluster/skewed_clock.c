// Preloaded into every process of a test's host, it sets that host's wall clock SKEW_SECONDS ahead.
// Linux has no namespace for that clock.
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    if (real == NULL) {
        real = dlsym(RTLD_NEXT, "clock_gettime");
    }
    int result = real(clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? SKEW_SECONDS : 0;
    return result;
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *lock, const struct timespec *deadline) {
    struct timespec unskewed = {deadline->tv_sec - SKEW_SECONDS, deadline->tv_nsec};
    return pthread_cond_clockwait(condition, lock, CLOCK_REALTIME, &unskewed);
}
