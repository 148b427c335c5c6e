// Loading, subscribing and enabling. Failures underneath are hidden: the caller gets success and no records.
#include "mspti/internal.h"

#include <stdlib.h>
#include <string.h>

#define POLLER_STOP_TIME (100 * MILLISECOND)

#if GENERATION == CANN_A
#define NEWEST_KIND KIND_EXTERNAL_CORRELATION
#elif GENERATION <= CANN_D
#define NEWEST_KIND KIND_COMMUNICATION
#else
#define NEWEST_KIND KIND_RUNTIME_API
#endif

static const uint64_t switches_of_kind[KIND_LIMIT] = {
    [KIND_KERNEL] = SWITCH_TASK_TRACK | SWITCH_TASK_TIME,
    [KIND_API] = SWITCH_TASK_TIME | SWITCH_ACL_API,
    [KIND_COMMUNICATION] = SWITCH_TASK_TRACK | SWITCH_TASK_TIME | SWITCH_HCCL | SWITCH_ACL_API,
    [KIND_ACL_API] = SWITCH_TASK_TIME | SWITCH_ACL_API,
    [KIND_NODE_API] = SWITCH_TASK_TIME | SWITCH_ACL_API,
    [KIND_RUNTIME_API] = SWITCH_RUNTIME_API,
};

static pthread_mutex_t subscriber_lock = PTHREAD_MUTEX_INITIALIZER;
static void *_Atomic subscriber;
static atomic_bool enabled[KIND_LIMIT];

static pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;
// Neither is ever cleared, not even between captures.
static bool known_devices[DEVICE_COUNT];
static uint64_t switches;

bool is_enabled(int kind) {
    return enabled[kind];
}

bool is_subscribed(void) {
    return subscriber != NULL;
}

static void send_command(uint32_t type, uint32_t device) {
    struct profiler_command command = {.switches = switches, .device_count = 1, .devices = {device}, .type = type};
    if (switches != 0) {
        PROFAPI(profSetProfCommand)(&command, sizeof command);
    }
}

// The host starts to report before the channel opens, so a kernel can end in between and stay waiting.
static void start_kind(uint32_t device, int kind) {
    switches |= switches_of_kind[kind];
    send_command(COMMAND_START, device);
    if (kind == KIND_KERNEL || kind == KIND_COMMUNICATION) {
        open_channel(device, CHANNEL_TASKS);
    } else if (kind == KIND_MARKER) {
        open_channel(device, CHANNEL_MARKERS);
    }
}

void learn_device(uint32_t device) {
    pthread_mutex_lock(&device_lock);
    if (device < DEVICE_COUNT && !known_devices[device]) {
        known_devices[device] = true;
        for (int kind = 1; kind < KIND_LIMIT; kind++) {
            if (enabled[kind]) {
                start_kind(device, kind);
            }
        }
    }
    pthread_mutex_unlock(&device_lock);
}

static void stop_devices(void) {
    pthread_mutex_lock(&device_lock);
    for (uint32_t device = 0; device < DEVICE_COUNT; device++) {
        if (known_devices[device]) {
            send_command(COMMAND_STOP, device);
        }
    }
    close_channels();
    pthread_mutex_unlock(&device_lock);
}

static int on_device_state(struct device_state *state, UNUSED uint32_t size) {
    if (state->open) {
        learn_device(state->device);
    }
    return 0;
}

static void set_hook(int type, void *hook) {
    PROFAPI(MsprofRegisterProfileCallback)(type, hook, sizeof hook);
}

static void set_report_hooks(bool on) {
    set_hook(HOOK_API, on ? on_api_report : NULL);
    set_hook(HOOK_COMPACT, on ? on_compact_report : NULL);
    if (ANNOUNCES_DEVICES) {
        set_hook(HOOK_DEVICE, on ? on_device_state : NULL);
    }
}

static void enable_marker_tool(int tool) {
    __typeof__(ProfEnableMstxFunc) *enable = optional_lower_function("libprofapi.so", "ProfEnableMstxFunc");
    if (enable != NULL) {
        enable(tool);
    }
}

__attribute__((constructor)) static void attach_to_cann(void) {
    lower_function("libascendalog.so", "CheckLogLevelForC");
    set_hook(HOOK_HASH, remember_name);
    set_hook(HOOK_TYPE_NAME, remember_type_name);
    if (!ANNOUNCES_DEVICES) {
        lower_function("libprofapi.so", "profRegCtrlCallback");
        lower_function("libprofapi.so", "profRegReporterCallback");
        set_report_hooks(true);
    }
    __typeof__(ProfRegisterMstxFunc) *offer = optional_lower_function("libprofapi.so", "ProfRegisterMstxFunc");
    if (offer != NULL) {
        offer(inject_markers, MSTX_TOOL_MSPTI);
    }
    add_fragile_destructor();
}

int msptiSubscribe(void **handle, UNUSED void *callback, UNUSED void *user_data) {
    static pthread_once_t first_subscription = PTHREAD_ONCE_INIT;
    if (handle == NULL) {
        return MSPTI_INVALID_PARAMETER;
    }
    pthread_mutex_lock(&subscriber_lock);
    bool taken = subscriber != NULL;
    if (!taken) {
        pthread_once(&first_subscription, add_fragile_destructor);
        *handle = subscriber = allocate(1);
        sleep_for(setting("STAND_IN_SUBSCRIBE_MS", 0) * MILLISECOND);
        set_report_hooks(true);
        enable_marker_tool(MSTX_TOOL_MSPTI);
        start_reader();
    }
    pthread_mutex_unlock(&subscriber_lock);
    return taken ? MSPTI_MULTIPLE_SUBSCRIBERS : MSPTI_OK;
}

// Collection ends before the handle is looked at.
int msptiUnsubscribe(void *handle) {
    stop_devices();
    pthread_mutex_lock(&subscriber_lock);
    bool wrong_handle = subscriber != NULL && subscriber != handle;
    if (subscriber != NULL && !wrong_handle) {
        enable_marker_tool(MSTX_TOOL_PROFILER);
        set_report_hooks(false);
        stop_reader();
        sleep_for(POLLER_STOP_TIME);
        free(subscriber);
        subscriber = NULL;
    }
    pthread_mutex_unlock(&subscriber_lock);
    return wrong_handle ? MSPTI_INVALID_PARAMETER : MSPTI_OK;
}

static bool is_preloaded(void) {
    const char *preload = getenv("LD_PRELOAD");
    return preload != NULL && strstr(preload, "libmspti.so") != NULL;
}

int msptiActivityEnable(int kind) {
    if (kind < 1 || kind > NEWEST_KIND) {
        return MSPTI_INVALID_PARAMETER;
    }
    if (GENERATION >= CANN_E && kind >= KIND_HCCL && kind <= KIND_MEMCPY && !is_preloaded()) {
        return MSPTI_NEEDS_PRELOAD;
    }
    pthread_mutex_lock(&device_lock);
    enabled[kind] = true;
    for (uint32_t device = 0; device < DEVICE_COUNT; device++) {
        if (known_devices[device]) {
            start_kind(device, kind);
        }
    }
    pthread_mutex_unlock(&device_lock);
    return MSPTI_OK;
}

// Only a filter closes: what still lags in the driver is thrown away when it comes.
int msptiActivityDisable(int kind) {
    if (kind < 1 || kind > NEWEST_KIND) {
        return MSPTI_INVALID_PARAMETER;
    }
    enabled[kind] = false;
    return MSPTI_OK;
}

#if GENERATION >= CANN_F
EXPORT bool msptiActivityIsEnabled(int kind) {
    // torch_npu asks this long before anybody subscribes, which builds the object that will own the manager's thread.
    static pthread_once_t first_question = PTHREAD_ONCE_INIT;
    pthread_once(&first_question, add_fragile_destructor);
    return enabled[kind];
}
#endif
