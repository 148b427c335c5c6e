// libascend_hal.so: the device's clock and profiling channels.
#pragma once

#include "common/support.h"

#define DEVICE_COUNT 8

enum { CHANNEL_MARKERS = 44, CHANNEL_TASKS = 50 };
enum { INFO_VERSION = 1, INFO_COUNTER = 13, INFO_COUNTER_KHZ = 25 };
enum { POLL_NO_CHANNEL_OPEN = -4 };
enum { LOG_BEGIN = 0, LOG_END = 1 };
enum { MARKER_ENTRY_TYPE = 10, MARKER_TAG = 11 };

struct channel_list {
    uint32_t chip;
    uint32_t count;
    struct {
        char name[32];
        uint32_t type;
        uint32_t id;
    } channels[160];
};
_Static_assert(sizeof(struct channel_list) == 6408, "channel list");

struct channel_parameters {
    uint32_t type;
    uint32_t period;
    uint32_t real_time;
    void *configuration;
    uint32_t configuration_size;
};

struct ready_channel {
    uint32_t device;
    uint32_t channel;
};

struct task_entry {
    uint16_t edge;
    uint16_t reserved;
    uint16_t stream;
    uint16_t task;
    uint64_t counter;
    uint8_t rest[48];
};
_Static_assert(sizeof(struct task_entry) == 64, "task entry");

struct marker_entry {
    uint8_t mode;
    uint8_t type;
    uint8_t reserved[6];
    uint64_t counter;
    uint64_t id;
    uint64_t flag;
    uint16_t stream;
    uint16_t task;
    uint16_t tag;
};
_Static_assert(sizeof(struct marker_entry) == 40, "marker entry");

EXPORT int drvGetDevNum(uint32_t *count);
EXPORT int drvGetDevIDs(uint32_t *ids, uint32_t capacity);
EXPORT int halGetAPIVersion(int32_t *version);
EXPORT int halGetDeviceInfo(uint32_t device, int32_t module, int32_t info, int64_t *value);
EXPORT int prof_drv_get_channels(uint32_t device, struct channel_list *list);
EXPORT int prof_drv_start(uint32_t device, uint32_t channel, struct channel_parameters *parameters);
EXPORT int prof_channel_poll(struct ready_channel *ready, int capacity, int seconds);
EXPORT int prof_channel_read(uint32_t device, uint32_t channel, char *buffer, uint32_t capacity);
EXPORT int prof_stop(uint32_t device, uint32_t channel);
EXPORT int halProfDataFlush(uint32_t device, uint32_t channel, uint32_t *unread);

// The device's side, for the runtime.

// A raw host time as the device will log it: skewed, and rounded to the counter's tick.
EXPORT uint64_t stand_in_device_time(uint64_t time);
// The counter value that the device logs at a raw host time.
EXPORT uint64_t stand_in_device_counter(uint32_t device, uint64_t time);
// Adds entries to a channel, if it is open.
EXPORT void stand_in_channel_write(uint32_t device, uint32_t channel, const void *entries, size_t size);
// Names the function that writes the entries of all tasks that have ended. The driver calls it before it looks.
EXPORT void stand_in_channel_set_collector(void (*collect)(void));
