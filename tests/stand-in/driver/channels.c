// The profiling channels, through which device logs reach the host.
//
// Entries lag: they become readable only when enough have gathered, a period has passed, or the channel is
// flushed or stopped. A channel that nobody reads overflows, silently.
#include "abi/driver.h"

#include <stdlib.h>
#include <string.h>

#define CAPACITY (64u << 20)
#define PUBLISH_THRESHOLD (64u << 10)
#define PUBLISH_PERIOD (40 * MILLISECOND)
#define POLL_INTERVAL (10 * MILLISECOND)
#define DEVICE_REPLY_TIME (50 * MILLISECOND)

static const uint32_t channel_ids[] = {CHANNEL_MARKERS, CHANNEL_TASKS};

// Offsets into the data, which is NULL while the channel is closed: consumed <= published <= written.
struct channel {
    char *data;
    uint64_t consumed;
    uint64_t published;
    uint64_t written;
    uint64_t published_at;
    bool stopping;
    bool announced;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct channel channels[DEVICE_COUNT][COUNT_OF(channel_ids)];
static atomic_int open_count;
static bool hold_until_stop;
static void (*_Atomic collector)(void);

static struct channel *find_channel(uint32_t device, uint32_t id) {
    for (size_t index = 0; device < DEVICE_COUNT && index < COUNT_OF(channel_ids); index++) {
        if (channel_ids[index] == id) {
            return &channels[device][index];
        }
    }
    return NULL;
}

// Must be called without the lock, as the collector writes to channels.
static void collect(void) {
    if (collector != NULL) {
        collector();
    }
}

static void publish(struct channel *channel) {
    channel->published = channel->written;
    channel->published_at = raw_now();
    channel->announced = false;
    pthread_cond_broadcast(&changed);
}

void stand_in_channel_set_collector(void (*collect)(void)) {
    collector = collect;
}

void stand_in_channel_write(uint32_t device, uint32_t id, const void *entries, size_t size) {
    if (open_count == 0) {
        return;
    }
    struct channel *channel = find_channel(device, id);
    pthread_mutex_lock(&lock);
    if (channel->data != NULL && !channel->stopping && channel->written + size <= CAPACITY) {
        memcpy(channel->data + channel->written, entries, size);
        channel->written += size;
        if (!hold_until_stop && channel->written - channel->published >= PUBLISH_THRESHOLD) {
            publish(channel);
        }
    }
    pthread_mutex_unlock(&lock);
}

int prof_drv_get_channels(UNUSED uint32_t device, struct channel_list *list) {
    *list = (struct channel_list){.count = COUNT_OF(channel_ids)};
    for (size_t index = 0; index < COUNT_OF(channel_ids); index++) {
        list->channels[index].id = channel_ids[index];
    }
    return 0;
}

int prof_drv_start(uint32_t device, uint32_t id, UNUSED struct channel_parameters *parameters) {
    struct channel *channel = find_channel(device, id);
    if (channel == NULL || (id == CHANNEL_TASKS && setting("STAND_IN_BUSY_CHANNEL", 0))) {
        return -1;
    }
    sleep_for(setting("STAND_IN_OPEN_CHANNEL_MS", 0) * MILLISECOND);
    collect();
    pthread_mutex_lock(&lock);
    bool busy = channel->data != NULL;
    if (!busy) {
        hold_until_stop = setting("STAND_IN_HOLD_DEVICE_LOG", 0);
        *channel = (struct channel){.data = allocate(CAPACITY), .published_at = raw_now()};
        open_count++;
    }
    pthread_mutex_unlock(&lock);
    return busy ? -1 : 0;
}

static int list_ready_channels(struct ready_channel *ready, int capacity) {
    int count = 0;
    for (uint32_t device = 0; device < DEVICE_COUNT; device++) {
        for (size_t index = 0; index < COUNT_OF(channel_ids) && count < capacity; index++) {
            struct channel *channel = &channels[device][index];
            if (channel->data != NULL && !hold_until_stop && raw_now() - channel->published_at >= PUBLISH_PERIOD) {
                publish(channel);
            }
            if (channel->published > channel->consumed && !channel->announced) {
                channel->announced = true;
                ready[count++] = (struct ready_channel){device, channel_ids[index]};
            }
        }
    }
    return count;
}

int prof_channel_poll(struct ready_channel *ready, int capacity, int seconds) {
    uint64_t deadline = raw_now() + seconds * SECOND;
    int result = 0;
    while (result == 0 && raw_now() < deadline) {
        collect();
        pthread_mutex_lock(&lock);
        result = open_count == 0 ? POLL_NO_CHANNEL_OPEN : list_ready_channels(ready, capacity);
        if (result == 0) {
            wait_at_most(&changed, &lock, POLL_INTERVAL);
        }
        pthread_mutex_unlock(&lock);
    }
    return result;
}

// Once all that was published has been read, what is left moves to the front.
static void reclaim_space(struct channel *channel) {
    channel->written -= channel->consumed;
    memmove(channel->data, channel->data + channel->consumed, channel->written);
    channel->consumed = 0;
    channel->published = 0;
    pthread_cond_broadcast(&changed);
}

int prof_channel_read(uint32_t device, uint32_t id, char *buffer, uint32_t capacity) {
    struct channel *channel = find_channel(device, id);
    if (channel == NULL) {
        return -1;
    }
    pthread_mutex_lock(&lock);
    uint64_t unread = channel->published - channel->consumed;
    uint32_t size = unread < capacity ? unread : capacity;
    if (size > 0) {
        memcpy(buffer, channel->data + channel->consumed, size);
        channel->consumed += size;
        if (size == unread) {
            reclaim_space(channel);
        }
    }
    pthread_mutex_unlock(&lock);
    return size;
}

int halProfDataFlush(uint32_t device, uint32_t id, uint32_t *unread) {
    struct channel *channel = find_channel(device, id);
    if (channel == NULL) {
        return -1;
    }
    collect();
    pthread_mutex_lock(&lock);
    if (!hold_until_stop) {
        publish(channel);
    }
    *unread = channel->published - channel->consumed;
    pthread_mutex_unlock(&lock);
    return 0;
}

int prof_stop(uint32_t device, uint32_t id) {
    struct channel *channel = find_channel(device, id);
    if (channel == NULL || channel->data == NULL) {
        return -1;
    }
    collect();
    pthread_mutex_lock(&lock);
    channel->stopping = true;
    publish(channel);
    uint64_t deadline = raw_now() + SECOND;
    while (channel->published > channel->consumed && raw_now() < deadline) {
        wait_at_most(&changed, &lock, POLL_INTERVAL);
    }
    free(channel->data);
    *channel = (struct channel){0};
    open_count--;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    // The marker channel is stopped first. A delay there would give queued kernels time to finish and be logged.
    if (id == CHANNEL_TASKS) {
        sleep_for(DEVICE_REPLY_TIME);
    }
    return 0;
}
