// The device, as a schedule: no thread runs it.
//
// A task is settled, which fixes its start and end, as soon as all that it waits for is settled. That is usually
// at submission and ahead of time. It is retired, which logs and frees it, once the clock has passed its end.
// All times are raw host times.
#pragma once

#include "abi/runtime.h"

// The first member of a larger, allocated structure. Both callbacks run under the schedule's lock.
struct task {
    struct task *next;
    // Given the start, does the work and sets the end; or returns false, to be asked again later.
    bool (*settle)(struct task *task);
    // May be NULL.
    void (*retire)(struct task *task);
    uint32_t device;
    uint16_t stream_id;
    uint16_t id;
    // Takes the times of the task before it.
    bool shadows_previous;
    // Set by settle when the task can never succeed. Every later wait for the device then fails.
    bool failed;
    uint64_t submitted;
    uint64_t start;
    uint64_t end;
};

struct stream {
    struct stream *next;
    uint32_t device;
    uint16_t id;
    atomic_uint task_count;
    struct graph *capture;
    // Tasks in order: settled ones from first, the others from unsettled.
    struct task *first;
    struct task *unsettled;
    struct task *last;
    uint64_t latest_start;
    uint64_t latest_end;
};

struct stream *new_stream(uint32_t device);
// The stream, or for NULL the default one of the thread's device, or NULL when the thread has no device.
EXPORT struct stream *stand_in_resolve_stream(struct stream *stream);

// Gives the task its place and id on the stream, and reports its track to a profiler.
EXPORT void stand_in_announce_task(struct task *task, struct stream *stream, enum task_type type, uint64_t name_hash);
void number_task(struct task *task, struct stream *stream);
EXPORT void stand_in_submit_task(struct task *task, struct stream *stream);
// Settles and retires whatever can be.
EXPORT void stand_in_advance(void);
// Writes the task's begin and end to the device log.
EXPORT void stand_in_log_task(const struct task *task);

// Blocks until the time that end_of gives, which is called under the lock and gives NOT_SETTLED while unknown.
#define NOT_SETTLED UINT64_MAX
int wait_for_device(uint64_t (*end_of)(void *subject), void *subject);
uint64_t end_of_stream(void *stream);
uint64_t end_of_all_streams(void *unused);
