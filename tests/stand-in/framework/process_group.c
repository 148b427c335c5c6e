// ProcessGroupHCCL: numbers each collective, ties its stream to the compute stream with events, and lists it until
// the watchdog sees it finished.
#include "abi/acl.h"
#include "abi/torch.h"
#include "common/truth.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MANGLED_WORK(constructor) \
    "_ZN8c10d_npu16ProcessGroupHCCL8WorkHCCL" constructor "ERKSt6vectorIN3c106DeviceESaIS4_EEiN4c10d6OpTypeEmb"

#define MANGLED_GROUP "8c10d_npu16ProcessGroupHCCL"
#define WATCHDOG_PERIOD SECOND

EXPORT const void *const group_table[4] __asm__("_ZTVN" MANGLED_GROUP "E") = {0};
EXPORT const void *const work_table[4] __asm__("_ZTVN" MANGLED_GROUP "8WorkHCCLE") = {0};
EXPORT uint64_t sequence_of(const struct process_group *group) __asm__("_ZN" MANGLED_GROUP
                                                                       "25getSequenceNumberForGroupEv");

// Last enqueued, started and completed.
struct group_status {
    int64_t sequences[3];
    struct cxx_string names[3];
    size_t sizes[6];
};

struct listed_work {
    struct cxx_list links;
    struct work work;
};

static const char *const type_names[] = {
    [WORK_BROADCAST] = "BROADCAST", [WORK_ALL_REDUCE] = "ALLREDUCE",           [WORK_ALL_GATHER] = "_ALLGATHER_BASE",
    [WORK_SEND] = "SEND",           [WORK_REDUCE_SCATTER] = "REDUCE_SCATTER", [WORK_ALL_TO_ALL] = "ALLTOALL_BASE",
    [WORK_RECEIVE] = "RECV",
};

typedef void work_constructor(struct work *work, const struct cxx_vector *devices, int rank, uint8_t type,
                              uint64_t sequence, bool debug_desynchronization);

EXPORT __attribute__((noipa)) work_constructor construct_work __asm__(MANGLED_WORK("C1"));
EXPORT __attribute__((alias(MANGLED_WORK("C1")))) work_constructor construct_work_base __asm__(MANGLED_WORK("C2"));

void construct_work(struct work *work, UNUSED const struct cxx_vector *devices, int rank, uint8_t type,
                    uint64_t sequence, UNUSED bool debug_desynchronization) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *work = (struct work){.table = work_table + 2, .rank = rank, .type = type, .sequence = sequence};
    work->timeout_ms = 30 * 60 * 1000;
    work->start_time = now.tv_sec * SECOND + now.tv_nsec;
}

uint64_t sequence_of(const struct process_group *group) {
    return group->sequence;
}

static void watch(void *argument) {
    struct process_group *group = argument;
    pthread_mutex_lock(&group->lock);
    for (uint64_t removed = 0;; wait_at_most(&group->work_added, &group->lock, WATCHDOG_PERIOD)) {
        for (; removed < *group->finished_count && group->unfinished.next != &group->unfinished; removed++) {
            struct listed_work *oldest = (struct listed_work *)group->unfinished.next;
            group->status->sequences[2] = oldest->work.sequence;
            set_string(&group->status->names[2], type_names[oldest->work.type]);
            group->unfinished.next = oldest->links.next;
            oldest->links.next->previous = &group->unfinished;
            free(oldest);
        }
    }
}

void stand_in_group_start(struct process_group *group, long name, const _Atomic uint64_t *finished_count) {
    char text[16];
    snprintf(text, sizeof text, "%d", (int)name);
    set_string(&group->name, text);
    group->table = group_table + 2;
    group->unfinished = (struct cxx_list){&group->unfinished, &group->unfinished};
    group->finished_count = finished_count;
    // As std::make_shared lays it out.
    group->status_owner = allocate(16 + sizeof *group->status);
    group->status = (struct group_status *)((char *)group->status_owner + 16);
    for (int index = 0; index < 3; index++) {
        group->status->sequences[index] = -1;
        set_string(&group->status->names[index], "");
    }
    start_thread("hccl_watchdog_t", watch, group);
}

static void list_work(struct process_group *group, const struct work *work) {
    struct listed_work *listed = allocate(sizeof *listed);
    pthread_mutex_lock(&group->lock);
    *listed = (struct listed_work){{&group->unfinished, group->unfinished.previous}, *work};
    group->unfinished.previous->next = &listed->links;
    group->unfinished.previous = &listed->links;
    group->status->sequences[0] = work->sequence;
    set_string(&group->status->names[0], type_names[work->type]);
    pthread_mutex_unlock(&group->lock);
}

static int record_event(const struct cxx_function *function) {
    return aclrtRecordEvent(function->captures[0], function->captures[1]);
}

static int wait_for_event(const struct cxx_function *function) {
    return aclrtStreamWaitEvent(function->captures[1], function->captures[0]);
}

static void enqueue_event(int (*invoke)(const struct cxx_function *), struct event *event, struct stream *stream) {
    stand_in_enqueue(&(struct cxx_function){.captures = {event, stream}, .invoke = invoke});
}

void stand_in_group_run(struct process_group *group, struct stream *compute, enum work_type type, const char *name,
                        const struct cxx_function *function) {
    enqueue_event(record_event, group->input_ready, compute);
    enqueue_event(wait_for_event, group->input_ready, group->stream.stream);

    struct work work;
    // A send or a receive repeats the number before it.
    group->sequence += type != WORK_SEND && type != WORK_RECEIVE;
    construct_work(&work, &(struct cxx_vector){0}, group->rank, type, group->sequence, false);
    stand_in_origin()->sequence = work.sequence;
    struct cxx_string name_string;
    set_string(&name_string, name);
    run_op_api_v3(&name_string, function, false, &group->stream);

    enqueue_event(record_event, group->finished, group->stream.stream);
    list_work(group, &work);
}

void stand_in_group_wait(struct process_group *group, struct stream *compute) {
    enqueue_event(wait_for_event, group->finished, compute);
}
