// Kernel tasks, as launches and graphs share them.
#pragma once

#include "runtime/reports.h"

struct kernel_task {
    struct task task;
    struct kernel_function *function;
    uint64_t duration;
    void (*compute)(void *data, bool runs_again);
    void *data;
    uint64_t (*meet)(uint64_t start);
    // It was launched with no function handle, so the runtime knows no name for it.
    bool is_nameless;
    bool is_in_graph;
    // For the truth log.
    bool is_fused;
    uint64_t launch;
    int64_t step;
    const char *operator_name;
};

uint64_t new_launch_id(void);
// Reports a launching call that ends now, to the profiler and the truth log.
void finish_launch(enum runtime_call call, uint64_t launch, uint64_t begin);
uint64_t reported_name_hash(const struct kernel_task *kernel);

// Takes the kernel into the graph in place of running it.
void capture_kernel(struct graph *graph, struct kernel_task *kernel);
// Reports the tracks of all captured kernels.
void announce_graphs(void);
