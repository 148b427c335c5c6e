// Opens the driver's channels and reads them on a thread of its own. A channel that will not open is passed over.
#include "mspti/internal.h"

// A whole number of entries of either channel.
#define READ_SIZE (200 * 320)
#define POLL_SECONDS 1

static struct device {
    bool tasks_open;
    bool markers_open;
    int64_t counter_khz;
    int64_t anchor_counter;
    uint64_t anchor_time;
} devices[DEVICE_COUNT];

static pthread_t reader;
static atomic_bool reading;
// Sampled once per read, so that a change cannot fall between the two ends of a task.
static uint64_t clock_offset;

// The tightest of a few readings ties the device's counter to the host's raw clock.
static void anchor_clock(uint32_t id) {
    struct device *device = &devices[id];
    DRIVER(halGetDeviceInfo)(id, 0, INFO_COUNTER_KHZ, &device->counter_khz);
    uint64_t tightest = UINT64_MAX;
    for (int attempt = 0; attempt < 8; attempt++) {
        int64_t counter;
        uint64_t before = raw_now();
        DRIVER(halGetDeviceInfo)(id, 0, INFO_COUNTER, &counter);
        uint64_t width = raw_now() - before;
        if (width < tightest) {
            tightest = width;
            device->anchor_counter = counter;
            device->anchor_time = before + width / 2;
        }
    }
}

uint64_t realtime_of_counter(uint32_t id, uint64_t counter) {
    const struct device *device = &devices[id];
    __int128 ticks = (int64_t)counter - device->anchor_counter;
    return device->anchor_time + (int64_t)(ticks * MILLISECOND / device->counter_khz) + clock_offset;
}

static void drain(struct ready_channel ready) {
    static union {
        char bytes[READ_SIZE];
        struct task_entry tasks[READ_SIZE / sizeof(struct task_entry)];
        struct marker_entry markers[READ_SIZE / sizeof(struct marker_entry)];
    } data;
    int size;
    while ((size = DRIVER(prof_channel_read)(ready.device, ready.channel, data.bytes, READ_SIZE)) > 0) {
        clock_offset = realtime_offset();
        if (ready.channel == CHANNEL_TASKS) {
            for (size_t index = 0; index < size / sizeof(struct task_entry); index++) {
                on_task_entry(ready.device, &data.tasks[index]);
            }
        } else {
            for (size_t index = 0; index < size / sizeof(struct marker_entry); index++) {
                on_marker_entry(ready.device, &data.markers[index]);
            }
        }
    }
}

static void read_channels(UNUSED void *argument) {
    while (reading) {
        struct ready_channel ready[6];
        int count = DRIVER(prof_channel_poll)(ready, COUNT_OF(ready), POLL_SECONDS);
        if (count == POLL_NO_CHANNEL_OPEN) {
            sleep_for(MILLISECOND);
        }
        for (int index = 0; index < count; index++) {
            drain(ready[index]);
        }
    }
}

void start_reader(void) {
    reading = true;
    reader = start_thread("MsptiChannel", read_channels, NULL);
}

void stop_reader(void) {
    reading = false;
    pthread_join(reader, NULL);
}

void open_channel(uint32_t id, uint32_t channel) {
    struct device *device = &devices[id];
    bool *open = channel == CHANNEL_TASKS ? &device->tasks_open : &device->markers_open;
    if (!reading || *open) {
        return;
    }
    if (device->counter_khz == 0) {
        anchor_clock(id);
    }
    struct channel_parameters parameters = {.real_time = 1};
    *open = DRIVER(prof_drv_start)(id, channel, &parameters) == 0;
}

void close_channels(void) {
    for (uint32_t id = 0; id < DEVICE_COUNT; id++) {
        if (devices[id].markers_open) {
            DRIVER(prof_stop)(id, CHANNEL_MARKERS);
        }
        if (devices[id].tasks_open) {
            DRIVER(prof_stop)(id, CHANNEL_TASKS);
        }
        devices[id].markers_open = false;
        devices[id].tasks_open = false;
    }
}
