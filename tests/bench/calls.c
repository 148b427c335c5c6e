// A job whose step is a batch of calls to one function. Its baseline is an empty BPF program on that function.
//
// It rests between steps, so that no tracer looks cheap because its buffer is full.
#include "common/support.h"
#include "empty_probes.h"
#include "switch.h"
#include "trainer/usage.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REST (5 * MILLISECOND)

long plain_callee(long argument), padded_callee(long argument);
extern const char plain_callee_body[], plain_callee_exit[], padded_callee_body[], padded_callee_exit[];

static const struct callee {
    const char *name;
    long (*function)(long);
    const char *body, *exit;
} callees[] = {
    {"plain_callee", plain_callee, plain_callee_body, plain_callee_exit},
    {"padded_callee", padded_callee, padded_callee_body, padded_callee_exit},
};

static const struct callee *callee;
static bool uses_return_probe;
static atomic_bool stop_requested;

static void request_stop(UNUSED int number) {
    stop_requested = true;
}

static void set_probes(bool on) {
    static int entry, end;
    if (on) {
        entry = attach_empty_probe(callee->body, false);
        end = attach_empty_probe(uses_return_probe ? callee->body : callee->exit, uses_return_probe);
    } else {
        close(entry);
        close(end);
    }
}

int main(int count, char **arguments) {
    for (size_t index = 0; count == 4 && index < COUNT_OF(callees); index++) {
        if (strcmp(arguments[1], callees[index].name) == 0) {
            callee = &callees[index];
        }
    }
    if (callee == NULL) {
        die("usage: calls plain_callee|padded_callee return|exits CALLS_A_STEP");
    }
    uses_return_probe = strcmp(arguments[2], "return") == 0;
    long calls = atol(arguments[3]);
    signal(SIGUSR1, request_stop);
    install_switch(set_probes);

    for (long step = 0; !stop_requested; step++) {
        uint64_t start = raw_now();
        for (long call = 0; call < calls; call++) {
            callee->function(call);
        }
        double milliseconds = (double)(raw_now() - start) / MILLISECOND;
        printf("step %ld ms %.6f%s\n", step, milliseconds, describe_usage());
        fflush(stdout);
        sleep_for(REST);
    }
    return 0;
}
