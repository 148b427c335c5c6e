// The trainer: sets the process up, runs the steps, and exits with the result of its checks.
#include "common/truth.h"
#include "trainer/bystanders.h"
#include "trainer/checks.h"
#include "trainer/distributed.h"
#include "trainer/habits.h"
#include "trainer/launcher.h"
#include "trainer/options.h"
#include "trainer/step.h"
#include "trainer/usage.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static atomic_bool stop_requested;

static void request_stop(UNUSED int number) {
    stop_requested = true;
}

static bool is_due(long period, long step) {
    return period > 0 && (step + 1) % period == 0;
}

// The libraries take their orders from the environment.
static void export_options(bool owns_truth) {
    if (options.truth != NULL) {
        if (owns_truth && truncate(options.truth, 0) != 0 && errno != ENOENT && errno != EINVAL) {
            die("cannot empty %s: %s", options.truth, strerror(errno));
        }
        setenv("STAND_IN_TRUTH", options.truth, 1);
    }
    if (options.collective_kernels) {
        setenv("STAND_IN_COLLECTIVE_KERNELS", "1", 1);
    }
    if (strcmp(options.hang_how, "exit") == 0) {
        setenv("STAND_IN_SILENT_DEATH", "1", 1);
    }
    if (options.poll) {
        options.no_idle_thread = true;
        setenv("STAND_IN_POLL", "1", 1);
    }
    if (options.no_idle_thread) {
        setenv("STAND_IN_NO_IDLE_THREAD", "1", 1);
    }
}

// One idle thread is the oldest of the process and one is newer than CANN's, whichever a tool prefers to borrow.
static void start_up(long first_step) {
    if (options.seccomp != NULL) {
        install_seccomp_filter(options.seccomp);
    }
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = request_stop, .sa_flags = SA_RESTART}, NULL);
    guard_thread();
    calibrate_work(!options.host_bound);
    if (!options.no_idle_thread) {
        start_idle_thread();
    }
    if (options.own_mspti) {
        start_mspti_client(true);
    }
    prepare_training(first_step);
    if (!options.no_idle_thread) {
        start_idle_thread();
    }
    for (long thread = 0; thread < options.busy_threads; thread++) {
        start_busy_thread();
    }
    if (options.signals) {
        start_signal_storm();
    }
}

static void shut_down(long steps_run) {
    if (options.signals) {
        stop_signal_storm();
    }
    stop_bystanders();
    stop_mspti_client(steps_run);
    finish_training();
    check_thread();
    stand_in_truth_flush();
}

static void indulge_habits(long step) {
    if (step == options.own_mspti_at_step) {
        start_mspti_client(false);
    }
    if (options.throw_errors) {
        throw_and_catch();
    }
    if (is_due(options.fork_every, step)) {
        fork_worker();
    }
    if (is_due(options.setuid_every, step)) {
        change_credentials();
    }
}

// Returns the first step that was not run.
static long run_steps(long first_step, long limit) {
    long rank = setting("RANK", 0);
    uint64_t previous = raw_now();
    long step = first_step;
    for (; step != limit && agree_to_run(step, stop_requested); step++) {
        indulge_habits(step);
        run_step(step);
        uint64_t checksum = read_result(step);
        check_thread();
        stand_in_truth_flush();
        uint64_t now = raw_now();
        printf("step %ld rank %ld checksum %016" PRIx64 " ms %.3f%s\n", step, rank, checksum,
               (double)(now - previous) / MILLISECOND, options.usage ? describe_usage() : "");
        fflush(stdout);
        previous = now;
    }
    return step;
}

static void resume_after_exec(long step, char **arguments) {
    block_stop_signal();
    if (stop_requested) {
        raise(SIGUSR1);
    }
    set_number_variable("STAND_IN_FIRST_STEP", step);
    exec_self(arguments);
}

int main(int count, char **arguments) {
    parse_options(count, arguments);
    bool is_launched = getenv(options.spawn ? "STAND_IN_SPAWNED" : "RANK") != NULL;
    long first_step = setting("STAND_IN_FIRST_STEP", 0);
    export_options(!is_launched && first_step == 0);
    if (options.ranks > 0 && !is_launched) {
        return launch_ranks(arguments);
    }

    bool will_exec =
        options.exec_at_step > first_step && (options.steps == NEVER || options.exec_at_step < options.steps);
    start_up(first_step);
    long next_step = run_steps(first_step, will_exec ? options.exec_at_step : options.steps);
    shut_down(next_step - first_step);
    if (!all_checks_held()) {
        return 1;
    }
    if (will_exec && next_step == options.exec_at_step) {
        resume_after_exec(next_step, arguments);
    }
    return 0;
}
