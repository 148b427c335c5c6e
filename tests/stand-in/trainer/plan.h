// The work of one step, fixed at start so that every step does the same. Times are in nanoseconds.
#pragma once

#include "trainer/model.h"

struct operation {
    const struct operator_kind *kind;
    struct executor executor;
    uint64_t host_time;
    // How many of the step's all-reduces have been issued once this operation is done.
    size_t all_reduces_due;
};

// One forward pass, one backward pass, or the work of one optimizer.
struct segment {
    struct operation *operations;
    size_t count;
};

struct all_reduce {
    uint64_t count;
    uint64_t duration;
};

struct plan {
    uint64_t loader_time;
    // One of each for every accumulated batch.
    struct segment *forward;
    struct segment *backward;
    // One for every optimizer.
    struct segment *update;
    struct all_reduce *all_reduces;
    uint64_t other_collective_duration;
    // Every launch call runs the compute function once.
    size_t launch_count;
};

struct plan make_plan(bool slow, void (*compute)(void *, bool), void *data);
