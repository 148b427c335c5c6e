// Exceptions, forks and changes of credentials.
#include "trainer/habits.h"

#include "abi/acl.h"
#include "common/exceptions.h"
#include "trainer/checks.h"
#include "trainer/distributed.h"
#include "trainer/ranges.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

// Not 0, so that a tool which ends the child in its own way must pass the status on.
#define WORKER_STATUS 7
#define WORKER_TIMEOUT (20 * SECOND)

static void fail_in_node(UNUSED void *argument) {
    stand_in_throw();
}

static void fail_in_backward(UNUSED void *argument) {
    struct backward_node node = {"FailingBackward0", fail_in_node, NULL};
    struct cxx_vector roots = {&node, &node + 1, &node + 1};
    struct cxx_vector none = {0};
    engine_execute(&node, &roots, &none, false, false, true, &none);
}

static int launch_failing_operator(UNUSED const struct cxx_function *function) {
    struct executor executor = {.throws = true};
    return aclnnInverse(NULL, 0, &executor, NULL);
}

static void fail_in_operator(UNUSED void *argument) {
    struct cxx_string name;
    set_string(&name, "aclnnInverse");
    run_op_api_v2(&name, &(struct cxx_function){.invoke = launch_failing_operator}, true);
}

void throw_and_catch(void) {
    int caught = stand_in_catch(fail_in_backward, NULL) + stand_in_catch(fail_in_operator, NULL) +
                 stand_in_catch(issue_invalid_all_reduce, NULL);
    if (caught != 3) {
        fail_check("only %d of 3 exceptions were caught", caught);
    }
}

// Shared with the workers, as a library's exit handler might flush a log or remove a lock file.
static _Atomic pid_t *last_to_run_handler;

static void note_exit(void) {
    *last_to_run_handler = getpid();
}

// As a library does that waits for its threads to reach a safe point.
static void prepare_fork(void) {
    sleep_for(setting("STAND_IN_SLOW_FORK_MS", 0) * MILLISECOND);
}

__attribute__((constructor)) static void register_handlers(void) {
    pthread_atfork(prepare_fork, NULL, NULL);
    last_to_run_handler = mmap(NULL, sizeof(pid_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (last_to_run_handler == MAP_FAILED) {
        die("cannot map a page");
    }
    atexit(note_exit);
}

__attribute__((noreturn)) static void act_as_worker(void) {
    for (int batch = 0; batch < 3; batch++) {
        struct range range = open_range(LOADER_RANGE);
        int32_t device;
        aclrtGetDevice(&device);
        stand_in_close_range(&range);
    }
    exit(WORKER_STATUS);
}

void fork_worker(void) {
    pid_t child = fork();
    if (child < 0) {
        fail_check("fork failed");
        return;
    }
    if (child == 0) {
        act_as_worker();
    }
    int status = 0;
    uint64_t deadline = raw_now() + WORKER_TIMEOUT;
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (raw_now() > deadline) {
            fail_check("a forked child hangs");
            kill(child, SIGKILL);
            waitpid(child, &status, 0);
            return;
        }
        sleep_for(200 * MICROSECOND);
    }
    if (!WIFEXITED(status) || WEXITSTATUS(status) != WORKER_STATUS) {
        fail_check("a forked child ended with wait status %#x", status);
    } else if (*last_to_run_handler != child) {
        fail_check("a forked child did not run its exit handlers");
    }
}

void change_credentials(void) {
    if (setgid(getgid()) != 0) {
        fail_check("setgid failed");
    }
}
