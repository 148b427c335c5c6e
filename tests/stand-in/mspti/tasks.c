// Records that wait for the device log to give them their times.
//
// They are found by device, stream and 16-bit task id, oldest first, and never expire. A kernel whose log entry
// is missed therefore lends its name and number to the next kernel with that id, even in a later capture.
#include "mspti/internal.h"

#include <stdlib.h>

#define BUCKET_COUNT 65536

struct waiting {
    struct waiting *next;
    uint64_t key;
    bool persistent;
    uint64_t begin_counter;
    union {
        struct kernel_record kernel;
        struct communication_record collective;
    };
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct waiting *buckets[BUCKET_COUNT];

static uint64_t key_of(uint32_t kind, uint32_t device, uint16_t stream, uint16_t task) {
    return (uint64_t)kind << 48 | (uint64_t)device << 32 | (uint64_t)stream << 16 | task;
}

// The link that points to the oldest entry with this key, or else the empty link at the end of its bucket.
static struct waiting **find(uint64_t key) {
    struct waiting **link = &buckets[key % BUCKET_COUNT];
    while (*link != NULL && (*link)->key != key) {
        link = &(*link)->next;
    }
    return link;
}

static void remove_entry(struct waiting **link) {
    struct waiting *entry = *link;
    *link = entry->next;
    free(entry);
}

static void append(const struct waiting *entry) {
    struct waiting **link = &buckets[entry->key % BUCKET_COUNT];
    while (*link != NULL) {
        link = &(*link)->next;
    }
    *link = duplicate(entry, sizeof *entry);
}

void await_kernel(const struct task_track *track, const struct kernel_record *record, bool persistent) {
    uint64_t key = key_of(KIND_KERNEL, track->device, track->stream, track->task);
    pthread_mutex_lock(&lock);
    if (!persistent || *find(key) == NULL) {
        append(&(struct waiting){.key = key, .persistent = persistent, .kernel = *record});
    }
    pthread_mutex_unlock(&lock);
}

// Unlike a kernel, a collective replaces what an earlier one left behind.
void await_collective(const struct task_track *track, const struct communication_record *record) {
    uint64_t key = key_of(KIND_COMMUNICATION, track->device, track->stream, track->task);
    pthread_mutex_lock(&lock);
    if (*find(key) != NULL) {
        remove_entry(find(key));
    }
    append(&(struct waiting){.key = key, .collective = *record});
    pthread_mutex_unlock(&lock);
}

// Applies a log entry to the record that waits for it, and copies that out if it is now complete.
static bool apply_entry(uint32_t kind, uint32_t device, const struct task_entry *entry, struct waiting *complete) {
    if (!is_enabled(kind)) {
        return false;
    }
    pthread_mutex_lock(&lock);
    struct waiting **link = find(key_of(kind, device, entry->stream, entry->task));
    bool ended = *link != NULL && entry->edge == LOG_END && (*link)->begin_counter != 0;
    if (ended) {
        *complete = **link;
        if (!complete->persistent) {
            remove_entry(link);
        }
    } else if (*link != NULL && entry->edge == LOG_BEGIN) {
        (*link)->begin_counter = entry->counter;
    }
    pthread_mutex_unlock(&lock);
    return ended;
}

void on_task_entry(uint32_t device, const struct task_entry *entry) {
    struct waiting complete;
    if (apply_entry(KIND_KERNEL, device, entry, &complete)) {
        complete.kernel.start = realtime_of_counter(device, complete.begin_counter);
        complete.kernel.end = realtime_of_counter(device, entry->counter);
        emit_record(&complete.kernel, sizeof complete.kernel);
    }
    if (apply_entry(KIND_COMMUNICATION, device, entry, &complete)) {
        complete.collective.start = realtime_of_counter(device, complete.begin_counter);
        complete.collective.end = realtime_of_counter(device, entry->counter);
        emit_record(&complete.collective, sizeof complete.collective);
    }
}
