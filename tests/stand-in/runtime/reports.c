// Reports calls and tasks to a profiler, and names their types at every start of one.
#include "runtime/reports.h"

#include "runtime/kernels.h"

#define RUNTIME_MODULE 7

static const struct {
    uint32_t type;
    const char *name;
} type_names[] = {
    {TASK_AICORE, "KERNEL_AICORE"},
    {TASK_AICPU, "KERNEL_AICPU"},
    {TASK_AIVEC, "KERNEL_AIVEC"},
    {TASK_MIX_AIC, "KERNEL_MIX_AIC"},
    {TASK_MIX_AIV, "KERNEL_MIX_AIV"},
    {TASK_EVENT_RECORD, "EVENT_RECORD"},
    {TASK_EVENT_WAIT, "EVENT_WAIT"},
    {TASK_COPY, "MEMCPY_ASYNC"},
    {TASK_MARKER, "PROFILER_TRACE_EX"},
    {TASK_COLLECTIVE, "FFTS_PLUS"},
    {CALL_LAUNCH, "LaunchKernelV2"},
    {CALL_LAUNCH_WITH_HANDLE, "KernelLaunchWithHandle"},
    {CALL_LAUNCH_AICPU, "CpuKernelLaunchExWithArgs"},
    {CALL_GRAPH_EXECUTE, "ModelExecute"},
    {CALL_STREAM_SYNCHRONIZE, "StreamSynchronize"},
    {CALL_DEVICE_SYNCHRONIZE, "DeviceSynchronize"},
    {CALL_EVENT_SYNCHRONIZE, "EventSynchronize"},
    {CALL_EVENT_RECORD, "EventRecord"},
    {CALL_EVENT_WAIT, "StreamWaitEvent"},
    {CALL_COPY, "MemCopySync"},
    {CALL_COPY_ASYNC, "MemcpyAsync"},
    {CALL_ALLOCATE, "DevMalloc"},
    {CALL_FREE, "DevFree"},
};

static const char *type_name(uint32_t type) {
    for (size_t index = 0; index < COUNT_OF(type_names); index++) {
        if (type_names[index].type == type) {
            return type_names[index].name;
        }
    }
    die("runtime type %u has no name", type);
}

const char *call_name(enum runtime_call call) {
    return type_name(call);
}

const char *task_type_name(enum task_type type) {
    return type_name(type);
}

uint64_t report_call(enum runtime_call call, uint64_t begin) {
    uint64_t end = raw_now();
    if (stand_in_profiling(SWITCH_RUNTIME_API)) {
        report_api(LEVEL_RUNTIME, call, 0, begin, end);
    }
    return end;
}

void report_track(const struct task *task, uint32_t aging, uint32_t thread, enum task_type type, uint64_t name_hash) {
    struct compact_report report = {
        .magic = REPORT_MAGIC,
        .level = LEVEL_RUNTIME,
        .type = REPORT_TASK_TRACK,
        .thread = thread,
        .payload_size = sizeof report.track,
        .time = raw_now(),
        .track = {task->device, task->stream_id, task->id, type, name_hash},
    };
    MsprofReportCompactInfo(aging, &report, sizeof report);
}

// Runs before the command's switches take effect.
static int on_command(UNUSED uint32_t kind, void *data, UNUSED uint32_t size) {
    const struct profiler_command *command = data;
    if (command->type != COMMAND_START) {
        return 0;
    }
    for (size_t index = 0; index < COUNT_OF(type_names); index++) {
        MsprofRegTypeInfo(LEVEL_RUNTIME, type_names[index].type, type_names[index].name);
    }
    if ((command->switches & SWITCH_TASK_TRACK) && !stand_in_profiling(SWITCH_TASK_TRACK)) {
        announce_graphs();
    }
    return 0;
}

__attribute__((constructor)) static void register_module(void) {
    MsprofRegisterCallback(RUNTIME_MODULE, on_command);
}
