// Things that real jobs do besides training, and that are hard on a tracer. Each checks its own outcome.
#pragma once

#include <stdbool.h>

// Throws through Engine::execute, RunOpApiV2, CommonOpExecutorRun and HcclAllReduce, and catches.
void throw_and_catch(void);
// Forks a child that behaves like a data loader's worker and leaves through exit().
void fork_worker(void);
// Makes glibc interrupt every thread and wait for its answer.
void change_credentials(void);
// The mode is errno, kill or allow.
void install_seccomp_filter(const char *mode);

// With `sole`, the subscription must succeed and deliver every kernel. Without, this acts as torch_npu's client.
void start_mspti_client(bool sole);
void stop_mspti_client(long steps_run);
