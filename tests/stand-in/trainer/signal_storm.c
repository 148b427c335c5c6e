// A storm of signals that can be counted exactly.
//
// Real-time signals queue, and each carries a number, so the sums sent and received must agree. The timer is
// armed again only by its own handler, so one lost expiry silences it for good.
#include "trainer/bystanders.h"
#include "trainer/checks.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define QUEUED_SIGNAL (SIGRTMIN + 1)
#define TIMER_SIGNAL (SIGRTMIN + 2)
#define SEND_PERIOD (300 * MICROSECOND)
#define TIMER_PERIOD (700 * MICROSECOND)
#define ARRIVAL_TIMEOUT (10 * SECOND)
// The kernel's limit on queued signals is shared by all of a user's processes.
#define IN_FLIGHT_LIMIT 256

static pthread_t main_thread;
static pthread_t sender;
static timer_t timer;
static atomic_bool stopping;
static atomic_bool timer_stopped;
static atomic_bool ran_on_wrong_stack;
static uint64_t sent_count;
static uint64_t sent_sum;
static _Atomic uint64_t received_count;
static _Atomic uint64_t received_sum;

static void arm_timer(void) {
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = TIMER_PERIOD}, NULL);
}

static void on_signal(int number, siginfo_t *information, UNUSED void *context) {
    if (!on_expected_stack()) {
        ran_on_wrong_stack = true;
    }
    if (number == QUEUED_SIGNAL) {
        received_sum += information->si_value.sival_int;
        received_count++;
    } else if (stopping) {
        timer_stopped = true;
    } else {
        arm_timer();
    }
}

static bool send_to_next_target(uint64_t turn, union sigval value) {
    size_t target = turn % (bystander_count() + 2);
    if (target == 0) {
        return sigqueue(getpid(), QUEUED_SIGNAL, value) == 0;
    }
    return pthread_sigqueue(target == 1 ? main_thread : bystander_thread(target - 2), QUEUED_SIGNAL, value) == 0;
}

static void send_signals(UNUSED void *argument) {
    for (uint64_t turn = 0; !stopping; turn++) {
        union sigval value = {.sival_int = 1 + turn % 1000003};
        if (sent_count < received_count + IN_FLIGHT_LIMIT && send_to_next_target(turn, value)) {
            sent_count++;
            sent_sum += value.sival_int;
        }
        sleep_for(SEND_PERIOD);
    }
}

void start_signal_storm(void) {
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    sigaction(QUEUED_SIGNAL, &action, NULL);
    sigaction(TIMER_SIGNAL, &action, NULL);
    struct sigevent expiry = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = TIMER_SIGNAL};
    if (timer_create(CLOCK_MONOTONIC, &expiry, &timer) != 0) {
        die("cannot create a timer: %s", strerror(errno));
    }
    arm_timer();
    main_thread = pthread_self();
    sender = start_thread("signal_storm", send_signals, NULL);
}

void stop_signal_storm(void) {
    stopping = true;
    pthread_join(sender, NULL);
    uint64_t deadline = raw_now() + ARRIVAL_TIMEOUT;
    while ((received_count < sent_count || !timer_stopped) && raw_now() < deadline) {
        sleep_for(MILLISECOND);
    }
    if (received_count != sent_count || received_sum != sent_sum) {
        fail_check("%" PRIu64 " signals with sum %" PRIu64 " were sent, but %" PRIu64 " with sum %" PRIu64 " arrived",
                   sent_count, sent_sum, (uint64_t)received_count, (uint64_t)received_sum);
    }
    if (!timer_stopped) {
        fail_check("a timer signal was lost");
    }
    if (ran_on_wrong_stack) {
        fail_check("a signal handler ran off its alternate stack");
    }
}
