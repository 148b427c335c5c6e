// The operators that the model is made of, in the order in which each phase repeats them.
#pragma once

#include "abi/operators.h"

struct kernel_kind {
    const char *name;
    enum task_type type;
    // Launched by the same runtime call as the kernel after it.
    bool is_prologue;
};

struct operator_kind {
    const char *api;
    operator_function *run;
    // The aten operator or backward node that calls it.
    const char *caller;
    struct kernel_kind kernels[LAUNCHES_PER_OPERATOR];
};

// The first operator of each phase has no kernel, and the second has one.
struct phase {
    const struct operator_kind *operators;
    size_t count;
};

extern const struct phase forward_phase;
extern const struct phase backward_phase;
extern const struct phase update_phase;
