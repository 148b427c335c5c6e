// Settles and retires the tasks of all streams.
#include "runtime/schedule.h"

#include "abi/driver.h"
#include "runtime/reports.h"

#include <stdlib.h>

#define DISPATCH_LATENCY (8 * MICROSECOND)
#define GAP_BETWEEN_TASKS MICROSECOND
#define FIRST_STREAM_ID 2
// The device log gives the higher bits of a stream id another meaning.
#define STREAM_ID_LIMIT 2048

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t settled = PTHREAD_COND_INITIALIZER;
static struct stream *streams;
static uint32_t stream_count;
static uint16_t task_id_mask;
static bool device_failed;

__attribute__((constructor)) static void read_settings(void) {
    long bits = setting("STAND_IN_TASK_ID_BITS", 16);
    if (bits < 1 || bits > 16) {
        die("STAND_IN_TASK_ID_BITS must be from 1 to 16");
    }
    task_id_mask = (1u << bits) - 1;
}

struct stream *new_stream(uint32_t device) {
    struct stream *stream = allocate(sizeof *stream);
    pthread_mutex_lock(&lock);
    stream->device = device;
    stream->id = (FIRST_STREAM_ID + stream_count++) % STREAM_ID_LIMIT;
    stream->next = streams;
    streams = stream;
    pthread_mutex_unlock(&lock);
    return stream;
}

static bool settle_next(struct stream *stream) {
    struct task *task = stream->unsettled;
    if (task == NULL) {
        return false;
    }
    task->start = later(task->submitted + DISPATCH_LATENCY, stream->latest_end + GAP_BETWEEN_TASKS);
    if (!task->settle(task)) {
        return false;
    }
    if (task->shadows_previous) {
        task->start = stream->latest_start;
        task->end = stream->latest_end;
    }
    device_failed |= task->failed;
    stream->latest_start = task->start;
    stream->latest_end = task->end;
    stream->unsettled = task->next;
    return true;
}

static void retire_ended(struct stream *stream, uint64_t now) {
    while (stream->first != stream->unsettled && stream->first->end <= now) {
        struct task *task = stream->first;
        stream->first = task->next;
        if (task->retire != NULL) {
            task->retire(task);
        }
        free(task);
    }
}

static void advance(void) {
    // Settling one stream can release another, through an event.
    for (bool progress = true; progress;) {
        progress = false;
        for (struct stream *stream = streams; stream != NULL; stream = stream->next) {
            while (settle_next(stream)) {
                progress = true;
            }
        }
        if (progress) {
            pthread_cond_broadcast(&settled);
        }
    }
    uint64_t now = raw_now();
    for (struct stream *stream = streams; stream != NULL; stream = stream->next) {
        retire_ended(stream, now);
    }
}

void stand_in_advance(void) {
    pthread_mutex_lock(&lock);
    advance();
    pthread_mutex_unlock(&lock);
}

void number_task(struct task *task, struct stream *stream) {
    task->device = stream->device;
    task->stream_id = stream->id;
    task->id = stream->task_count++ & task_id_mask;
}

void stand_in_announce_task(struct task *task, struct stream *stream, enum task_type type, uint64_t name_hash) {
    number_task(task, stream);
    if (stand_in_profiling(SWITCH_TASK_TRACK)) {
        report_track(task, AGING, thread_id(), type, name_hash);
    }
}

void stand_in_submit_task(struct task *task, struct stream *stream) {
    pthread_mutex_lock(&lock);
    task->submitted = raw_now();
    if (stream->first == NULL) {
        stream->first = task;
    } else {
        stream->last->next = task;
    }
    stream->last = task;
    if (stream->unsettled == NULL) {
        stream->unsettled = task;
    }
    advance();
    pthread_mutex_unlock(&lock);
}

void stand_in_log_task(const struct task *task) {
    struct task_entry begin = {
        .edge = LOG_BEGIN,
        .stream = task->stream_id,
        .task = task->id,
        .counter = stand_in_device_counter(task->device, task->start),
    };
    struct task_entry entries[2] = {begin, begin};
    entries[1].edge = LOG_END;
    entries[1].counter = stand_in_device_counter(task->device, task->end);
    stand_in_channel_write(task->device, CHANNEL_TASKS, entries, sizeof entries);
}

uint64_t end_of_stream(void *subject) {
    struct stream *stream = subject;
    return stream->unsettled != NULL ? NOT_SETTLED : stream->latest_end;
}

uint64_t end_of_all_streams(UNUSED void *unused) {
    uint64_t end = 0;
    for (struct stream *stream = streams; stream != NULL; stream = stream->next) {
        end = later(end, end_of_stream(stream));
    }
    return end;
}

int wait_for_device(uint64_t (*end_of)(void *subject), void *subject) {
    pthread_mutex_lock(&lock);
    uint64_t end;
    while ((end = end_of(subject)) == NOT_SETTLED) {
        wait_on(&settled, &lock);
    }
    bool failed = device_failed;
    pthread_mutex_unlock(&lock);
    for (uint64_t now = raw_now(); now < end; now = raw_now()) {
        sleep_for(end - now);
    }
    stand_in_advance();
    return failed ? ERROR_TASK_FAILED : 0;
}
