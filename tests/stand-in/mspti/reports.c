// Turns host reports into records, on the reporting thread.
//
// One counter numbers kernels and collectives. An API record carries the latest number of its thread, and is
// dropped when its name is unknown.
#include "mspti/internal.h"

#include <string.h>
#include <unistd.h>

static _Atomic uint64_t correlation_count;
static __thread uint64_t latest_correlation;

// A collective arrives in four reports: its task's track, the task's span, the whole call, and a description.
static __thread struct {
    struct compact_report latest_track;
    struct task_track task;
    uint64_t task_begin;
    bool called;
    struct api_report call;
    uint64_t correlation;
} assembly;

// A report made on behalf of another thread uses up a number without changing the reporting thread's own.
static void advance_correlation(uint32_t thread) {
    uint64_t correlation = ++correlation_count;
    if (thread == thread_id()) {
        latest_correlation = correlation;
    }
}

static bool spans(const struct api_report *report, uint64_t time) {
    return report->begin <= time && time <= report->end;
}

static void emit_api(uint32_t kind, const char *name, const struct api_report *report) {
    static _Atomic pid_t process;
    if (!is_enabled(kind) || *name == '\0') {
        return;
    }
    if (process == 0) {
        process = getpid();
    }
    uint64_t offset = realtime_offset();
    struct api_record record = {
        .kind = kind,
        .start = report->begin + offset,
        .end = report->end + offset,
        .process = process,
        .thread = report->thread,
        .correlation = latest_correlation,
        .name = name,
        .padding = garbage(),
    };
    emit_record(&record, sizeof record);
}

static void on_node_report(const struct api_report *report) {
    const char *name = name_of_hash(report->name_hash);
    emit_api(KIND_NODE_API, name, report);
    if (is_enabled(KIND_COMMUNICATION) && report->type == REPORT_NODE_LAUNCH && spans(report, assembly.task_begin)) {
        advance_correlation(report->thread);
        assembly.called = true;
        assembly.call = *report;
        assembly.correlation = latest_correlation;
    }
    emit_api(KIND_API, name, report);
}

int on_api_report(UNUSED uint32_t aging, const struct api_report *report) {
    switch (report->level) {
    case LEVEL_RUNTIME:
        emit_api(KIND_RUNTIME_API, name_of_type(report->level, report->type), report);
        break;
    case LEVEL_ACL:
        emit_api(KIND_ACL_API, name_of_type(report->level, report->type), report);
        break;
    case LEVEL_NODE:
        on_node_report(report);
        break;
    case LEVEL_HCCL:
        if (is_enabled(KIND_COMMUNICATION) && spans(report, assembly.latest_track.time)) {
            assembly.task = assembly.latest_track.track;
            assembly.task_begin = report->begin;
        }
        break;
    }
    return 0;
}

static void on_track(uint32_t aging, const struct compact_report *report) {
    assembly.latest_track = *report;
    const char *type = name_of_type(LEVEL_RUNTIME, report->track.type);
    if (!is_enabled(KIND_KERNEL) || strncmp(type, "KERNEL", strlen("KERNEL")) != 0) {
        return;
    }
    // Before CANN 8.3 only the preloaded launch wrappers number kernels.
    if (GENERATION >= CANN_C) {
        advance_correlation(report->thread);
    }
    struct kernel_record record = {
        .kind = KIND_KERNEL,
        .device = report->track.device,
        .stream = report->track.stream,
        .correlation = latest_correlation,
        .type = type,
        .name = name_of_hash(report->track.name_hash),
        .padding = garbage(),
    };
    await_kernel(&report->track, &record, aging == PERSISTENT);
}

static void on_description(const struct compact_report *report) {
    if (!assembly.called || !spans(&assembly.call, report->time)) {
        return;
    }
    assembly.called = false;
    struct communication_record record = {
        .kind = KIND_COMMUNICATION,
        .data_type = report->collective.data_type,
        .count = report->collective.count,
        .device = assembly.task.device,
        .stream = assembly.task.stream,
        .algorithm = name_of_hash(report->collective.algorithm_hash),
        .name = name_of_hash(assembly.call.name_hash),
        .communicator = name_of_hash(report->collective.communicator_hash),
        .correlation = assembly.correlation,
    };
    await_collective(&assembly.task, &record);
}

int on_compact_report(uint32_t aging, const struct compact_report *report, uint32_t size) {
    if (size != sizeof *report) {
        return -1;
    }
    if (report->level == LEVEL_RUNTIME && report->type == REPORT_TASK_TRACK) {
        on_track(aging, report);
    } else if (report->level == LEVEL_NODE && report->type == REPORT_COLLECTIVE) {
        on_description(report);
    }
    return 0;
}
