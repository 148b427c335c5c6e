// ProcessGroupHCCL: numbers each collective, and ties its stream to the compute stream with events.
#include "abi/acl.h"
#include "abi/torch.h"
#include "common/truth.h"

#define MANGLED_WORK(constructor) \
    "_ZN8c10d_npu16ProcessGroupHCCL8WorkHCCL" constructor "ERKSt6vectorIN3c106DeviceESaIS4_EEiN4c10d6OpTypeEmb"

struct work {
    int rank;
    uint8_t type;
    uint64_t sequence;
};

typedef void work_constructor(struct work *work, const struct cxx_vector *devices, int rank, uint8_t type,
                              uint64_t sequence, bool debug_desynchronization);

EXPORT __attribute__((noipa)) work_constructor construct_work __asm__(MANGLED_WORK("C1"));
EXPORT __attribute__((alias(MANGLED_WORK("C1")))) work_constructor construct_work_base __asm__(MANGLED_WORK("C2"));

void construct_work(struct work *work, UNUSED const struct cxx_vector *devices, int rank, uint8_t type,
                    uint64_t sequence, UNUSED bool debug_desynchronization) {
    *work = (struct work){rank, type, sequence};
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
}

void stand_in_group_wait(struct process_group *group, struct stream *compute) {
    enqueue_event(wait_for_event, group->finished, compute);
}
