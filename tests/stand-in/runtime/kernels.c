// Kernel launches. A kernel's track is reported before it is submitted, and the call itself afterwards.
#include "runtime/kernels.h"

#include "abi/driver.h"
#include "common/truth.h"

#include <stdio.h>
#include <string.h>

// A trainer that replaces itself with exec keeps its pid, so its launch ids must not start again.
#define LAUNCH_IDS_PER_STEP 1000000

static _Atomic uint64_t launch_count;
static long lose_every;
static bool was_profiled_before;

__attribute__((constructor)) static void read_settings(void) {
    launch_count = setting("STAND_IN_FIRST_STEP", 0) * LAUNCH_IDS_PER_STEP;
    lose_every = setting("STAND_IN_LOSE_KERNEL_EVERY", 0);
    was_profiled_before = setting("STAND_IN_PROFILED_BEFORE", 0);
}

uint64_t new_launch_id(void) {
    return ++launch_count;
}

static const char *operator_type(const struct kernel_function *function) {
    const char *underscore = strrchr(function->name, '_');
    return underscore != NULL && strncmp(function->name, "aclnn", strlen("aclnn")) == 0 ? underscore + 1
                                                                                        : function->name;
}

static const char *make_symbol(const struct kernel_function *function) {
    const char *type = operator_type(function);
    char symbol[192];
    snprintf(symbol, sizeof symbol, "%.100s_%016" PRIx64 "%016" PRIx64 "_high_performance_%" PRIu64, type,
             hash_text(1, type, strlen(type)), hash_text(2, type, strlen(type)), function->tiling_key);
    return duplicate(symbol, sizeof symbol);
}

// A symbol is announced only once, to the first profiler.
uint64_t reported_name_hash(const struct kernel_task *kernel) {
    struct kernel_function *function = kernel->function;
    if (kernel->is_nameless) {
        return 0;
    }
    if (function->reported_hash == 0) {
        size_t length = strlen(function->symbol);
        function->reported_hash =
            was_profiled_before ? profiler_hash(function->symbol, length) : MsprofGetHashId(function->symbol, length);
    }
    return function->reported_hash;
}

static bool settle_kernel(struct task *task) {
    const struct kernel_task *kernel = (struct kernel_task *)task;
    uint64_t met = kernel->meet != NULL ? kernel->meet(task->start) : task->start;
    if (met == 0) {
        return false;
    }
    if (kernel->compute != NULL) {
        kernel->compute(kernel->data, kernel->is_in_graph);
    }
    task->end = met + kernel->duration;
    return true;
}

static void retire_kernel(struct task *task) {
    static uint64_t retired_count;
    const struct kernel_task *kernel = (struct kernel_task *)task;
    bool lost = lose_every > 0 && ++retired_count % lose_every == 0;
    if (!lost) {
        stand_in_log_task(task);
    }
    if (stand_in_truth_wanted()) {
        uint64_t offset = realtime_offset();
        const char *purpose = kernel->is_fused ? ",\"fused\":true" : task->shadows_previous ? ",\"collective\":true" : "";
        stand_in_truth("kernel",
                       "\"launch\":%" PRIu64 ",\"name\":\"%s\",\"symbol\":\"%s\",\"type\":\"%s\",\"device\":%u,"
                       "\"stream\":%u,\"start\":%" PRIu64 ",\"end\":%" PRIu64 ",\"step\":%s,\"operator\":\"%s\"%s%s",
                       kernel->launch, operator_type(kernel->function),
                       kernel->is_nameless ? "" : kernel->function->symbol, task_type_name(kernel->function->type),
                       task->device, task->stream_id, stand_in_device_time(task->start) + offset,
                       stand_in_device_time(task->end) + offset, stand_in_json_number(kernel->step).text,
                       kernel->operator_name, purpose, lost ? ",\"lost\":true" : "");
    }
}

static void start_kernel(struct kernel_function *function, const struct kernel_arguments *arguments, uint64_t launch,
                         bool is_nameless, struct stream *stream) {
    const struct origin *origin = stand_in_origin();
    if (function->symbol == NULL) {
        function->symbol = make_symbol(function);
    }
    struct kernel_task *kernel = allocate(sizeof *kernel);
    *kernel = (struct kernel_task){
        .task = {.settle = settle_kernel,
                 .retire = retire_kernel,
                 .shadows_previous = arguments->carries_collective || arguments->serves_fused},
        .function = function,
        .duration = arguments->duration,
        .compute = arguments->compute,
        .data = arguments->data,
        .meet = arguments->meet,
        .is_nameless = is_nameless,
        .is_fused = arguments->meet != NULL || arguments->serves_fused,
        .launch = launch,
        .step = origin->step,
        .operator_name = origin->operator_name != NULL ? origin->operator_name : "",
    };
    if (stream->capture != NULL) {
        capture_kernel(stream->capture, kernel);
        return;
    }
    number_task(&kernel->task, stream);
    if (stand_in_profiling(SWITCH_TASK_TRACK)) {
        report_track(&kernel->task, AGING, thread_id(), function->type, reported_name_hash(kernel));
    }
    stand_in_submit_task(&kernel->task, stream);
}

void finish_launch(enum runtime_call call, uint64_t launch, uint64_t begin) {
    uint64_t end = report_call(call, begin);
    if (stand_in_truth_wanted()) {
        uint64_t offset = realtime_offset();
        stand_in_truth("launch",
                       "\"launch\":%" PRIu64 ",\"tid\":%u,\"name\":\"%s\",\"start\":%" PRIu64 ",\"end\":%" PRIu64,
                       launch, thread_id(), call_name(call), begin + offset, end + offset);
    }
}

static int launch_kernel(enum runtime_call call, struct kernel_function *function,
                         const struct kernel_arguments *arguments, struct stream *stream) {
    uint64_t begin = raw_now();
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL) {
        return ERROR_NO_CONTEXT;
    }
    uint64_t launch = new_launch_id();
    if (arguments->prologue != NULL) {
        struct kernel_arguments prologue_arguments = {.duration = arguments->prologue_duration};
        start_kernel(arguments->prologue, &prologue_arguments, launch, false, stream);
    }
    start_kernel(function, arguments, launch, call == CALL_LAUNCH_AICPU, stream);
    finish_launch(call, launch, begin);
    return 0;
}

#if LAYERED
int rtsLaunchKernelWithHostArgs(struct kernel_function *function, UNUSED uint32_t blocks, struct stream *stream,
                                UNUSED void *configuration, struct kernel_arguments *arguments, UNUSED uint32_t size,
                                UNUSED void *placeholders, UNUSED uint32_t placeholder_count) {
    return launch_kernel(CALL_LAUNCH, function, arguments, stream);
}
#endif

int rtKernelLaunchWithHandleV2(struct kernel_function *function, UNUSED uint64_t tiling_key, UNUSED uint32_t blocks,
                               struct kernel_arguments *arguments, UNUSED void *descriptor, struct stream *stream,
                               UNUSED void *configuration) {
    return launch_kernel(CALL_LAUNCH_WITH_HANDLE, function, arguments, stream);
}

// These kernels have no handle, and so no name. Their callers pass the function in the data of the argument block.
int rtAicpuKernelLaunchExWithArgs(UNUSED uint32_t type, UNUSED const char *name, UNUSED uint32_t blocks,
                                  struct kernel_arguments *arguments, UNUSED void *descriptor, struct stream *stream,
                                  UNUSED uint32_t flags) {
    return launch_kernel(CALL_LAUNCH_AICPU, arguments->data, arguments, stream);
}
