// Passes a profiler's commands down to CANN's libraries, and their reports up to the profiler's hooks.
#include "abi/driver.h"
#include "abi/profiling.h"
#include "common/generation.h"
#include "common/truth.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTROL_SWITCH 1
// No profiler uses this seed, so none can name a hash that was made before it was loaded.
#define OWN_HASH_SEED 0x51

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *_Atomic hooks[HOOK_COUNT];
static _Atomic uint64_t active_switches;
static module_callback *modules[16];
static size_t module_count;
static bool open_devices[DEVICE_COUNT];

static atomic_bool destroyed;

// The real library's singletons go at exit(), while other threads still run.
static void destroy_singletons(void) {
    destroyed = true;
    long linger_ms = setting("STAND_IN_SLOW_EXIT_MS", 0);
    if (linger_ms > 0) {
        puts("exiting");
        fflush(stdout);
        sleep_for(linger_ms * MILLISECOND);
    }
}

__attribute__((constructor)) static void build_singletons(void) {
    atexit(destroy_singletons);
}

static void announce_device(uint32_t device, bool open) {
    device_hook *hook = hooks[HOOK_DEVICE];
    if (ANNOUNCES_DEVICES && hook != NULL) {
        struct device_state state = {.device = device, .open = open};
        hook(&state, sizeof state);
    }
}

// libmspti registers its hash function from a constructor, so this marks its loading.
static void log_first_profiler(void) {
    static atomic_flag logged = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&logged)) {
        stand_in_truth("mspti_loaded", "\"time\":%" PRIu64, realtime_now());
        stand_in_truth_flush();
    }
}

int MsprofRegisterProfileCallback(int32_t type, void *hook, UNUSED uint32_t size) {
    if (type < 0 || type >= HOOK_COUNT || (hook == NULL && !ANNOUNCES_DEVICES)) {
        return -1;
    }
    hooks[type] = hook;
    if (type == HOOK_HASH) {
        log_first_profiler();
    }
    for (uint32_t device = 0; type == HOOK_DEVICE && device < DEVICE_COUNT; device++) {
        if (open_devices[device]) {
            announce_device(device, true);
        }
    }
    return 0;
}

#if !ANNOUNCES_DEVICES
EXPORT int profRegCtrlCallback(UNUSED void *callback) {
    return 0;
}

EXPORT int profRegReporterCallback(UNUSED void *callback) {
    return 0;
}
#endif

int profSetProfCommand(struct profiler_command *command, uint32_t size) {
    if (destroyed) {
        fputs("stand-in libprofapi: a command came after its singletons were destroyed\n", stderr);
        abort();
    }
    if (command == NULL || size != sizeof *command) {
        return -1;
    }
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < module_count; index++) {
        modules[index](CONTROL_SWITCH, command, size);
    }
    bool was_on = active_switches != 0;
    if (command->type == COMMAND_START) {
        active_switches |= command->switches;
    } else if (command->type == COMMAND_STOP) {
        active_switches &= ~command->switches;
    }
    if (was_on != (active_switches != 0)) {
        stand_in_truth("profiling", "\"on\":%s,\"time\":%" PRIu64, was_on ? "false" : "true", realtime_now());
        stand_in_truth_flush();
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

bool stand_in_profiling(uint64_t switches) {
    return (active_switches & switches) != 0;
}

int MsprofRegisterCallback(UNUSED uint32_t module, module_callback *callback) {
    pthread_mutex_lock(&lock);
    bool fits = module_count < COUNT_OF(modules);
    if (fits) {
        modules[module_count++] = callback;
    }
    pthread_mutex_unlock(&lock);
    return fits ? 0 : -1;
}

int MsprofNotifySetDevice(UNUSED uint32_t chip, uint32_t device, bool open) {
    open_devices[device] = open;
    announce_device(device, open);
    return 0;
}

int MsprofReportApi(uint32_t aging, const struct api_report *report) {
    api_hook *hook = hooks[HOOK_API];
    return hook != NULL ? hook(aging, report) : 0;
}

int MsprofReportCompactInfo(uint32_t aging, const struct compact_report *report, uint32_t size) {
    compact_hook *hook = hooks[HOOK_COMPACT];
    return hook != NULL ? hook(aging, report, size) : 0;
}

int MsprofRegTypeInfo(uint16_t level, uint32_t type, const char *name) {
    type_name_hook *hook = hooks[HOOK_TYPE_NAME];
    return hook != NULL ? hook(level, type, name, strlen(name)) : 0;
}

uint64_t MsprofGetHashId(const char *text, size_t length) {
    hash_hook *hook = hooks[HOOK_HASH];
    return hook != NULL ? hook(text, length) : hash_text(OWN_HASH_SEED, text, length);
}

EXPORT uint64_t MsprofSysCycleTime(void) {
    return raw_now();
}
