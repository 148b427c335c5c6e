// libprofapi.so: the switchboard between CANN's libraries and a profiler, and the reports that cross it.
#pragma once

#include "common/support.h"

enum {
    SWITCH_ACL_API = 0x1,
    SWITCH_HCCL = 0x20,
    SWITCH_RUNTIME_API = 0x100,
    SWITCH_TASK_TIME = 0x800,
    SWITCH_TASK_TRACK = 0x4000000,
};
enum { LEVEL_RUNTIME = 5000, LEVEL_HCCL = 5500, LEVEL_NODE = 10000, LEVEL_ACL = 20000 };
enum { REPORT_NODE_LAUNCH = 5, REPORT_COLLECTIVE = 10, REPORT_TASK_TRACK = 802 };
enum { REPORT_MAGIC = 0x5A5A };
// Ordinary tasks age: they run once. A graph's tasks do not.
enum { PERSISTENT = 0, AGING = 1 };
enum { COMMAND_START = 1, COMMAND_STOP = 2 };
enum { HOOK_COMPACT = 4, HOOK_API = 9, HOOK_TYPE_NAME = 11, HOOK_HASH = 12, HOOK_DEVICE = 16, HOOK_COUNT = 32 };

enum task_type {
    TASK_AICORE = 0,
    TASK_AICPU = 1,
    TASK_EVENT_RECORD = 2,
    TASK_EVENT_WAIT = 3,
    TASK_COPY = 5,
    TASK_MARKER = 28,
    TASK_COLLECTIVE = 52,
    TASK_AIVEC = 66,
    TASK_MIX_AIC = 108,
    TASK_MIX_AIV = 109,
};

struct profiler_command {
    uint64_t switches;
    uint64_t more_switches;
    uint32_t device_count;
    uint32_t devices[64];
    uint32_t model;
    uint32_t type;
    uint8_t rest[5140];
};
_Static_assert(sizeof(struct profiler_command) == 5424 && offsetof(struct profiler_command, type) == 280, "command");

struct device_state {
    uint32_t chip;
    uint32_t device;
    bool open;
};

struct api_report {
    uint16_t magic;
    uint16_t level;
    uint32_t type;
    uint32_t thread;
    uint64_t begin;
    uint64_t end;
    uint64_t name_hash;
};
_Static_assert(sizeof(struct api_report) == 40, "API report");

struct task_track {
    uint16_t device;
    uint16_t stream;
    uint32_t task;
    uint64_t type;
    uint64_t name_hash;
};

struct __attribute__((packed)) collective_description {
    uint8_t flags;
    uint8_t data_type;
    uint64_t algorithm_hash;
    uint64_t count;
    uint64_t communicator_hash;
};

struct compact_report {
    uint16_t magic;
    uint16_t level;
    uint32_t type;
    uint32_t thread;
    uint32_t payload_size;
    uint64_t time;
    union {
        struct task_track track;
        struct collective_description collective;
        uint8_t payload[40];
    };
};
_Static_assert(sizeof(struct compact_report) == 64, "compact report");

typedef int compact_hook(uint32_t aging, const struct compact_report *report, uint32_t size);
typedef int api_hook(uint32_t aging, const struct api_report *report);
typedef int type_name_hook(uint16_t level, uint32_t type, const char *name, size_t length);
typedef uint64_t hash_hook(const char *text, size_t length);
typedef int device_hook(struct device_state *state, uint32_t size);
typedef int module_callback(uint32_t kind, void *command, uint32_t size);

// For the profiler.
EXPORT int MsprofRegisterProfileCallback(int32_t type, void *hook, uint32_t size);
EXPORT int profSetProfCommand(struct profiler_command *command, uint32_t size);

// For the libraries that report.
EXPORT int MsprofRegisterCallback(uint32_t module, module_callback *callback);
EXPORT int MsprofNotifySetDevice(uint32_t chip, uint32_t device, bool open);
EXPORT int MsprofReportApi(uint32_t aging, const struct api_report *report);
EXPORT int MsprofReportCompactInfo(uint32_t aging, const struct compact_report *report, uint32_t size);
EXPORT int MsprofRegTypeInfo(uint16_t level, uint32_t type, const char *name);
EXPORT uint64_t MsprofGetHashId(const char *text, size_t length);
// Whether any of these switches is on.
EXPORT bool stand_in_profiling(uint64_t switches);

static inline void report_api(uint16_t level, uint32_t type, uint64_t name_hash, uint64_t begin, uint64_t end) {
    struct api_report report = {REPORT_MAGIC, level, type, thread_id(), begin, end, name_hash};
    MsprofReportApi(AGING, &report);
}
