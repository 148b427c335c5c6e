// What the runtime tells a profiler.
#pragma once

#include "runtime/schedule.h"

enum runtime_call {
    CALL_LAUNCH = 1000,
    CALL_LAUNCH_WITH_HANDLE,
    CALL_LAUNCH_AICPU,
    CALL_GRAPH_EXECUTE,
    CALL_STREAM_SYNCHRONIZE,
    CALL_DEVICE_SYNCHRONIZE,
    CALL_EVENT_SYNCHRONIZE,
    CALL_EVENT_RECORD,
    CALL_EVENT_WAIT,
    CALL_COPY,
    CALL_COPY_ASYNC,
    CALL_ALLOCATE,
    CALL_FREE,
};

const char *call_name(enum runtime_call call);
const char *task_type_name(enum task_type type);
// Reports a call that ends now, and returns that time.
uint64_t report_call(enum runtime_call call, uint64_t begin);
void report_track(const struct task *task, uint32_t aging, uint32_t thread, enum task_type type, uint64_t name_hash);
