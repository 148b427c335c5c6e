// Acts as torchrun does on one host: sets the ranks' variables, passes SIGUSR1 on, and ends all when one fails.
#include "trainer/launcher.h"

#include "common/support.h"
#include "trainer/options.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void set_number_variable(const char *name, long value) {
    char text[24];
    snprintf(text, sizeof text, "%ld", value);
    setenv(name, text, 1);
}

void block_stop_signal(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    sigprocmask(SIG_BLOCK, &signals, NULL);
}

// By its real path, so that the process keeps its name.
void exec_self(char **arguments) {
    char path[PATH_MAX] = {0};
    if (readlink("/proc/self/exe", path, sizeof path - 1) > 0) {
        execv(path, arguments);
    }
    die("cannot run %s: %s", path, strerror(errno));
}

static pid_t start_rank(long rank, char **arguments) {
    pid_t launcher = getpid();
    pid_t child = fork();
    if (child < 0) {
        die("cannot start rank %ld: %s", rank, strerror(errno));
    }
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != launcher) {
            _exit(1);
        }
        if (options.spawn) {
            set_number_variable("STAND_IN_SPAWNED", rank);
        } else {
            set_number_variable("RANK", rank);
            set_number_variable("LOCAL_RANK", rank);
        }
        exec_self(arguments);
    }
    return child;
}

static void signal_ranks(const pid_t *ranks, int number) {
    for (long rank = 0; rank < options.ranks; rank++) {
        if (ranks[rank] != 0) {
            kill(ranks[rank], number);
        }
    }
}

// Reaps the ranks that have ended, and returns how many are left.
static long reap_ranks(pid_t *ranks, int *first_failure) {
    long running = 0;
    for (long rank = 0; rank < options.ranks; rank++) {
        int status;
        if (ranks[rank] == 0 || waitpid(ranks[rank], &status, WNOHANG) <= 0) {
            running += ranks[rank] != 0;
            continue;
        }
        ranks[rank] = 0;
        if (status != 0 && *first_failure == 0) {
            *first_failure = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
            fprintf(stderr, "trainer: rank %ld failed with status %d\n", rank, *first_failure);
            signal_ranks(ranks, SIGKILL);
        }
    }
    return running;
}

static void set_job_variables(void) {
    set_number_variable("WORLD_SIZE", options.ranks);
    set_number_variable("LOCAL_WORLD_SIZE", options.ranks);
    set_number_variable("GROUP_RANK", 0);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    // Nothing listens there; the port only tells jobs apart.
    set_number_variable("MASTER_PORT", 20000 + getpid() % 40000);
    set_number_variable("TORCHELASTIC_RUN_ID", realtime_now());
}

int launch_ranks(char **arguments) {
    if (!options.spawn) {
        set_job_variables();
    }

    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGUSR1);
    sigaddset(&awaited, SIGCHLD);
    sigprocmask(SIG_BLOCK, &awaited, NULL);
    signal(SIGCHLD, SIG_DFL);
    pid_t *ranks = allocate(options.ranks * sizeof *ranks);
    for (long rank = 0; rank < options.ranks; rank++) {
        ranks[rank] = start_rank(rank, arguments);
    }
    int first_failure = 0;
    while (reap_ranks(ranks, &first_failure) > 0) {
        if (sigwaitinfo(&awaited, NULL) == SIGUSR1) {
            signal_ranks(ranks, SIGUSR1);
        }
    }
    free(ranks);
    return first_failure;
}
