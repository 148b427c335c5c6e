// Events, and the device markers, which likewise take no time on a stream.
//
// An event can be recorded many times. A wait refers to the recording that was the latest when it was made.
#include "abi/driver.h"
#include "runtime/reports.h"

#include <stdlib.h>

struct recording {
    atomic_int references;
    _Atomic uint64_t time;
};

struct event {
    struct recording *latest;
};

struct event_task {
    struct task task;
    struct recording *recording;
};

struct marker_task {
    struct task task;
    struct device_marker marker;
};

// Guards which recording is each event's latest.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct recording *new_recording(uint64_t time, int references) {
    struct recording *recording = allocate(sizeof *recording);
    recording->references = references;
    recording->time = time;
    return recording;
}

static struct recording *hold_latest(struct event *event) {
    pthread_mutex_lock(&lock);
    struct recording *recording = event->latest;
    recording->references++;
    pthread_mutex_unlock(&lock);
    return recording;
}

static void release(struct recording *recording) {
    if (--recording->references == 0) {
        free(recording);
    }
}

static bool settle_record(struct task *task) {
    task->end = task->start;
    ((struct event_task *)task)->recording->time = task->end;
    return true;
}

static bool settle_wait(struct task *task) {
    task->end = later(task->start, ((struct event_task *)task)->recording->time);
    return task->end != NOT_SETTLED;
}

static void retire_event_task(struct task *task) {
    release(((struct event_task *)task)->recording);
}

static void submit_event_task(struct stream *stream, enum task_type type, struct recording *recording) {
    struct event_task *event_task = allocate(sizeof *event_task);
    event_task->task.settle = type == TASK_EVENT_RECORD ? settle_record : settle_wait;
    event_task->task.retire = retire_event_task;
    event_task->recording = recording;
    stand_in_announce_task(&event_task->task, stream, type, 0);
    stand_in_submit_task(&event_task->task, stream);
}

int rtEventCreate(struct event **event) {
    *event = allocate(sizeof **event);
    (*event)->latest = new_recording(0, 1);
    return 0;
}

int rtEventDestroy(struct event *event) {
    release(event->latest);
    free(event);
    return 0;
}

int rtEventRecord(struct event *event, struct stream *stream) {
    uint64_t begin = raw_now();
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL) {
        return ERROR_NO_CONTEXT;
    }
    struct recording *recording = new_recording(NOT_SETTLED, 2);
    pthread_mutex_lock(&lock);
    release(event->latest);
    event->latest = recording;
    pthread_mutex_unlock(&lock);
    submit_event_task(stream, TASK_EVENT_RECORD, recording);
    report_call(CALL_EVENT_RECORD, begin);
    return 0;
}

int rtStreamWaitEvent(struct stream *stream, struct event *event) {
    uint64_t begin = raw_now();
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL) {
        return ERROR_NO_CONTEXT;
    }
    submit_event_task(stream, TASK_EVENT_WAIT, hold_latest(event));
    report_call(CALL_EVENT_WAIT, begin);
    return 0;
}

int rtEventQueryStatus(struct event *event, int *complete) {
    struct recording *recording = hold_latest(event);
    *complete = recording->time <= raw_now();
    release(recording);
    return 0;
}

static uint64_t time_of_recording(void *recording) {
    return ((struct recording *)recording)->time;
}

int rtEventSynchronize(struct event *event) {
    uint64_t begin = raw_now();
    struct recording *recording = hold_latest(event);
    int result = wait_for_device(time_of_recording, recording);
    release(recording);
    report_call(CALL_EVENT_SYNCHRONIZE, begin);
    return result;
}

static bool settle_marker(struct task *task) {
    task->end = task->start;
    return true;
}

static void retire_marker(struct task *task) {
    const struct device_marker *marker = &((struct marker_task *)task)->marker;
    struct marker_entry entry = {
        .type = MARKER_ENTRY_TYPE,
        .counter = stand_in_device_counter(task->device, task->end),
        .id = marker->id,
        .flag = marker->flag,
        .stream = task->stream_id,
        .task = task->id,
        .tag = marker->tag,
    };
    stand_in_channel_write(task->device, CHANNEL_MARKERS, &entry, sizeof entry);
}

int rtProfTrace(const struct device_marker *marker, int32_t size, struct stream *stream) {
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL || size != sizeof *marker) {
        return ERROR_PARAMETER;
    }
    struct marker_task *marker_task = allocate(sizeof *marker_task);
    marker_task->task.settle = settle_marker;
    marker_task->task.retire = retire_marker;
    marker_task->marker = *marker;
    stand_in_announce_task(&marker_task->task, stream, TASK_MARKER, 0);
    stand_in_submit_task(&marker_task->task, stream);
    return 0;
}
