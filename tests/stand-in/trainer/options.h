// The trainer's command line.
#pragma once

#include <stdbool.h>

#define NEVER (-1)

struct options {
    long steps;
    double step_ms;
    long kernels;
    long collectives;
    const char *truth;
    long ranks;
    bool spawn;
    long slow_rank;
    const char *slow_cause;
    long slow_percent;
    long stall_every;
    long hang_rank;
    long hang_at_step;
    const char *hang_how;
    long accumulate;
    long optimizers;
    bool nested_optimizer;
    bool no_optimizer;
    bool markers;
    bool throw_errors;
    bool all_collectives;
    bool variable_all_to_all;
    bool pipeline;
    long grid;
    bool collective_kernels;
    bool host_bound;
    bool graph;
    long fork_every;
    bool own_mspti;
    long own_mspti_at_step;
    long busy_threads;
    bool signals;
    bool no_idle_thread;
    bool poll;
    const char *seccomp;
    long exec_at_step;
    long setuid_every;
    bool usage;
};

// Set once, at start.
extern struct options options;

// Exits with status 2 on wrong usage.
void parse_options(int count, char **arguments);
