// The collectives. Each is one device task, which starts when its stream reaches it and ends a fixed time after
// the last rank has arrived.
#include "abi/driver.h"
#include "common/exceptions.h"
#include "common/truth.h"
#include "hccl/collective.h"
#include "runtime/schedule.h"

#include <string.h>

#if LAYERED
#define INNER(name) name##Inner
#else
#define INNER(name) name
#endif

#define BASE_DURATION (100 * MICROSECOND)
#define BYTES_PER_NANOSECOND 20
#define ALGORITHM "MESH-RING-NHR"
#define GROUP_CAPACITY 256

// By STAND_IN_COLLECTIVE_KERNELS.
enum carrier { NO_KERNEL, ON_AI_CPU, ON_VECTOR_CORES, NAMELESS };

// clang-format off
#define CARRIER(text, core) {.name = text, .symbol = text, .type = core}
#define CARRIERS(word) \
    CARRIER("RunAicpuRpcSrvLaunchV2_" word, TASK_AICPU), CARRIER("aiv_" word "_float", TASK_AIVEC)
// clang-format on

static struct {
    const char *api;
    const char *name;
    struct kernel_function ai_cpu_kernel;
    struct kernel_function vector_kernel;
} patterns[] = {
    [ALL_REDUCE] = {"HcclAllReduce", "hcom_allReduce_", CARRIERS("allreduce")},
    [REDUCE_SCATTER] = {"HcclReduceScatter", "hcom_reduceScatter_", CARRIERS("reduce_scatter")},
    [ALL_GATHER] = {"HcclAllGather", "hcom_allGather_", CARRIERS("all_gather")},
    [BROADCAST] = {"HcclBroadcast", "hcom_broadcast_", CARRIERS("broadcast")},
    [ALL_TO_ALL] = {"HcclAlltoAll", "hcom_alltoall_", CARRIERS("alltoall")},
    [ALL_TO_ALL_VARIABLE] = {"HcclAlltoAllV", "hcom_alltoallv_", CARRIERS("alltoallv")},
    [SEND] = {"HcclSend", "hcom_send_", CARRIERS("send")},
    [RECEIVE] = {"HcclRecv", "hcom_receive_", CARRIERS("receive")},
    [BATCH] = {"HcclBatchSendRecv", "hcom_batchSendRecv_", CARRIERS("batch_send_recv")},
};

static __thread struct {
    int depth;
    size_t count;
    struct deferred {
        struct collective collective;
        struct stream *stream;
        struct origin origin;
        uint64_t called;
    } *calls;
} group;

struct collective_task {
    struct task task;
    struct collective collective;
    struct origin origin;
    uint64_t position;
    // Of a batch, which involves only its peers and so has no position.
    struct batch batch;
    uint64_t places[BATCH_ITEM_LIMIT];
    uint32_t thread;
    uint64_t call_start;
    // 0 until the host has reported the collective. It does not end before that, or a profiler would lose it.
    _Atomic uint64_t call_end;
    // In a group: when its own call queued it.
    uint64_t deferred_at;
    bool posted;
    bool lost;
};

static uint64_t byte_count(const struct collective *collective) {
    return collective->count * element_size(collective->type);
}

static uint64_t hash_of(const char *text) {
    return MsprofGetHashId(text, strlen(text));
}

// What all ranks must agree on. A send meets a receive.
static uint64_t signature(const struct collective *collective) {
    bool has_one_size = collective->pattern != ALL_TO_ALL_VARIABLE;
    return (has_one_size ? collective->count << 8 : 0) | (collective->pattern == RECEIVE ? SEND : collective->pattern);
}

static bool settle_collective(struct task *task) {
    struct collective_task *self = (struct collective_task *)task;
    struct communicator *communicator = self->collective.communicator;
    bool moves_data = self->origin.collective_duration == 0;
    if (self->call_end == 0 || communicator->settled_count != self->position) {
        return false;
    }
    if (!self->posted) {
        if (moves_data) {
            contribute(&self->collective, self->position);
        }
        post_arrival(communicator, self->position, later(task->start, self->call_end), signature(&self->collective));
        self->posted = true;
    }
    uint64_t arrival = last_arrival(communicator, self->position);
    if (self->position >= communicator->doomed_from) {
        task->failed = true;
        task->end = later(task->start, raw_now());
    } else if (arrival == 0) {
        return false;
    } else if (moves_data) {
        gather_result(&self->collective, self->position);
        task->end = arrival + BASE_DURATION + byte_count(&self->collective) / BYTES_PER_NANOSECOND;
    } else {
        task->end = arrival + self->origin.collective_duration;
    }
    // Ranks finish a few microseconds apart.
    task->end += communicator->rank % 4 * 2 * MICROSECOND;
    communicator->settled_count++;
    return true;
}

static bool settle_batch(struct task *task) {
    struct collective_task *self = (struct collective_task *)task;
    struct communicator *communicator = self->collective.communicator;
    if (self->call_end == 0) {
        return false;
    }
    for (size_t index = 0; index < self->batch.count && !self->posted; index++) {
        const struct hccl_transfer *item = &self->batch.items[index];
        size_t size = item->count * element_size(item->type);
        self->places[index] = post_transfer(communicator, item, size, later(task->start, self->call_end));
    }
    self->posted = true;
    uint64_t last = 0;
    for (size_t index = 0; index < self->batch.count; index++) {
        const struct hccl_transfer *item = &self->batch.items[index];
        uint64_t met = finish_transfer(communicator, item, item->count * element_size(item->type), self->places[index]);
        if (met == 0) {
            return false;
        }
        last = later(last, met);
    }
    task->end = last + BASE_DURATION;
    return true;
}

static void retire_collective(struct task *task) {
    const struct collective_task *self = (struct collective_task *)task;
    const struct collective *collective = &self->collective;
    if (task->failed) {
        return;
    }
    collective->communicator->finished_count++;
    stand_in_log_task(task);
    uint64_t offset = realtime_offset();
    uint64_t call_start = self->deferred_at != 0 ? self->deferred_at : self->call_start;
    uint64_t call_end = self->deferred_at != 0 ? self->deferred_at : self->call_end;
    stand_in_truth(
        "collective",
        "\"name\":\"%s\",\"api\":\"%s\",\"tid\":%u,\"call_start\":%" PRIu64 ",\"call_end\":%" PRIu64
        ",\"communicator\":\"%s\",\"count\":%" PRIu64 ",\"data_type\":\"%s\",\"bytes\":%" PRIu64
        ",\"sequence\":%s,\"device\":%u,\"stream\":%u,\"start\":%" PRIu64 ",\"end\":%" PRIu64 ",\"step\":%s%s",
        patterns[collective->pattern].name, patterns[collective->pattern].api, self->thread, call_start + offset,
        call_end + offset, collective->communicator->name, collective->count, data_type_name(collective->type),
        byte_count(collective), stand_in_json_number(self->origin.sequence).text, task->device, task->stream_id,
        stand_in_device_time(task->start) + offset, stand_in_device_time(task->end) + offset,
        stand_in_json_number(self->origin.step).text, self->lost ? ",\"lost\":true" : "");
}

static void launch_carrying_kernel(enum pattern pattern, enum carrier carrier, struct stream *stream) {
    struct kernel_function *function =
        carrier == ON_VECTOR_CORES ? &patterns[pattern].vector_kernel : &patterns[pattern].ai_cpu_kernel;
    struct kernel_arguments arguments = {.data = function, .carries_collective = true};
    stand_in_origin()->operator_name = patterns[pattern].api;
    if (carrier == NAMELESS) {
        rtAicpuKernelLaunchExWithArgs(0, function->name, 1, &arguments, NULL, stream, 0);
    } else {
        rtKernelLaunchWithHandleV2(function, 0, 1, &arguments, NULL, stream, NULL);
    }
}

// Without the description a profiler sees the call but makes no record of the collective.
static void report_collective(const struct collective_task *self, uint64_t end) {
    const struct collective *collective = &self->collective;
    report_api(LEVEL_NODE, REPORT_NODE_LAUNCH, hash_of(patterns[collective->pattern].name), self->call_start, end);
    struct compact_report description = {
        .magic = REPORT_MAGIC,
        .level = LEVEL_NODE,
        .type = REPORT_COLLECTIVE,
        .thread = self->thread,
        .payload_size = sizeof description.collective,
        .time = self->call_start + 1,
        .collective = {.data_type = collective->type,
                       .algorithm_hash = hash_of(ALGORITHM),
                       .count = collective->count,
                       .communicator_hash = hash_of(collective->communicator->name)},
    };
    if (!self->lost) {
        MsprofReportCompactInfo(AGING, &description, sizeof description);
    }
}

static bool should_lose_next(void) {
    static _Atomic uint64_t count;
    long every = setting("STAND_IN_LOSE_COLLECTIVE_EVERY", 0);
    return every > 0 && ++count % every == 0;
}

static void submit(const struct collective *collective, const struct batch *batch, struct stream *stream,
                   uint64_t deferred_at) {
    struct collective_task *self = allocate(sizeof *self);
    self->task.retire = retire_collective;
    self->collective = *collective;
    self->origin = *stand_in_origin();
    if (batch != NULL) {
        self->task.settle = settle_batch;
        self->batch = *batch;
    } else {
        self->task.settle = settle_collective;
        self->position = collective->communicator->submitted_count++;
    }
    self->thread = thread_id();
    self->deferred_at = deferred_at;
    self->lost = should_lose_next();
    self->call_start = raw_now();

    bool profiled = stand_in_profiling(SWITCH_TASK_TIME);
    stand_in_announce_task(&self->task, stream, TASK_COLLECTIVE, 0);
    stand_in_submit_task(&self->task, stream);
    if (profiled) {
        report_api(LEVEL_HCCL, 1, hash_of(patterns[collective->pattern].name), self->call_start, raw_now());
    }
    enum carrier carrier = setting("STAND_IN_COLLECTIVE_KERNELS", NO_KERNEL);
    if (carrier != NO_KERNEL) {
        launch_carrying_kernel(collective->pattern, carrier, stream);
    }
    uint64_t end = raw_now();
    if (profiled) {
        report_collective(self, end);
    }
    self->call_end = end;
    stand_in_advance();
}

static int run(struct collective collective, struct hccl_handle *handle, struct stream *stream) {
    // An unknown reduction stands for the errors that HCCL raises as exceptions on some chips.
    if (collective.reduction < 0 || collective.reduction >= HCCL_REDUCTION_COUNT) {
        stand_in_throw();
    }
    stream = stand_in_resolve_stream(stream);
    if (handle == NULL || stream == NULL) {
        return HCCL_ERROR_POINTER;
    }
    collective.communicator = communicator_of(handle);
    if (element_size(collective.type) == 0 || collective.root >= collective.communicator->size) {
        return HCCL_ERROR_PARAMETER;
    }
    if (stand_in_origin()->collective_duration == 0 && !can_move_data(&collective)) {
        return HCCL_ERROR_UNSUPPORTED;
    }
    if (collective.count == 0) {
        return 0;
    }
    if (group.depth == 0) {
        submit(&collective, NULL, stream, 0);
    } else if (group.count < GROUP_CAPACITY) {
        group.calls[group.count++] = (struct deferred){collective, stream, *stand_in_origin(), raw_now()};
    } else {
        return HCCL_ERROR_UNSUPPORTED;
    }
    return 0;
}

static int submit_batch(struct communicator *communicator, const struct batch *batch, struct stream *stream) {
    struct collective whole = {.pattern = BATCH, .communicator = communicator, .type = batch->items[0].type};
    if (communicator->size > BATCH_RANK_LIMIT) {
        return HCCL_ERROR_UNSUPPORTED;
    }
    for (size_t index = 0; index < batch->count; index++) {
        if (batch->items[index].peer >= communicator->size || element_size(batch->items[index].type) == 0) {
            return HCCL_ERROR_PARAMETER;
        }
        whole.count += batch->items[index].count;
    }
    submit(&whole, batch, stream, 0);
    return 0;
}

static bool is_transfer(const struct deferred *call) {
    return call->collective.pattern == SEND || call->collective.pattern == RECEIVE;
}

// Of the first transfer, and all the later ones on its communicator, which are marked as done by a count of 0.
static int submit_group_batch(struct deferred *first) {
    struct batch batch = {0};
    for (struct deferred *call = first; call < group.calls + group.count; call++) {
        struct collective *transfer = &call->collective;
        if (!is_transfer(call) || transfer->communicator != first->collective.communicator) {
            continue;
        }
        if (batch.count == BATCH_ITEM_LIMIT) {
            return HCCL_ERROR_UNSUPPORTED;
        }
        batch.items[batch.count++] = (struct hccl_transfer){transfer->pattern == SEND ? HCCL_SEND : HCCL_RECEIVE,
                                                            transfer->receive, transfer->count, transfer->type,
                                                            transfer->root};
        transfer->count = 0;
    }
    return submit_batch(first->collective.communicator, &batch, first->stream);
}

int HcclGroupStart(void) {
    if (group.calls == NULL) {
        group.calls = allocate(GROUP_CAPACITY * sizeof *group.calls);
    }
    group.depth++;
    return 0;
}

int HcclGroupEnd(void) {
    if (group.depth == 0) {
        return HCCL_ERROR_UNSUPPORTED;
    }
    if (--group.depth > 0) {
        return 0;
    }
    int result = 0;
    for (struct deferred *call = group.calls; call < group.calls + group.count && result == 0; call++) {
        *stand_in_origin() = call->origin;
        if (!is_transfer(call)) {
            submit(&call->collective, NULL, call->stream, call->called);
        } else if (call->collective.count != 0) {
            result = submit_group_batch(call);
        }
    }
    group.count = 0;
    return result;
}

uint64_t stand_in_meet(struct hccl_handle *handle, uint64_t start) {
    struct communicator *communicator = communicator_of(handle);
    uint64_t position = communicator->settled_count;
    if (communicator->submitted_count == position) {
        communicator->submitted_count++;
        post_arrival(communicator, position, start, 1);
    }
    uint64_t arrival = position >= communicator->doomed_from ? start : last_arrival(communicator, position);
    communicator->settled_count += arrival != 0;
    return arrival;
}

EXPORT int INNER(HcclAllReduce)(void *send, void *receive, uint64_t count, int type, int reduction,
                                struct hccl_handle *handle, struct stream *stream) {
    return run((struct collective){ALL_REDUCE, NULL, send, receive, count, type, reduction, 0}, handle, stream);
}

EXPORT int INNER(HcclReduceScatter)(void *send, void *receive, uint64_t count, int type, int reduction,
                                    struct hccl_handle *handle, struct stream *stream) {
    return run((struct collective){REDUCE_SCATTER, NULL, send, receive, count, type, reduction, 0}, handle, stream);
}

EXPORT int INNER(HcclAllGather)(void *send, void *receive, uint64_t count, int type, struct hccl_handle *handle,
                                struct stream *stream) {
    return run((struct collective){ALL_GATHER, NULL, send, receive, count, type, HCCL_SUM, 0}, handle, stream);
}

EXPORT int INNER(HcclBroadcast)(void *buffer, uint64_t count, int type, uint32_t root, struct hccl_handle *handle,
                                struct stream *stream) {
    return run((struct collective){BROADCAST, NULL, buffer, buffer, count, type, HCCL_SUM, root}, handle, stream);
}

EXPORT int INNER(HcclAlltoAll)(void *send, uint64_t count, int type, void *receive, UNUSED uint64_t receive_count,
                               UNUSED int receive_type, struct hccl_handle *handle, struct stream *stream) {
    return run((struct collective){ALL_TO_ALL, NULL, send, receive, count, type, HCCL_SUM, 0}, handle, stream);
}

EXPORT int INNER(HcclAlltoAllV)(void *send, const uint64_t *counts, UNUSED const uint64_t *offsets, int type,
                                void *receive, UNUSED const uint64_t *receive_counts,
                                UNUSED const uint64_t *receive_offsets, UNUSED int receive_type,
                                struct hccl_handle *handle, struct stream *stream) {
    uint64_t total = 0;
    for (uint32_t rank = 0; handle != NULL && rank < communicator_of(handle)->size; rank++) {
        total += counts[rank];
    }
    return run((struct collective){ALL_TO_ALL_VARIABLE, NULL, send, receive, total, type, HCCL_SUM, 0}, handle, stream);
}

// Outside a group, torch_npu gives each pair of ranks a communicator of its own, in which the two meet as in any collective.
static int transfer(struct collective collective, struct hccl_handle *handle, struct stream *stream) {
    if (handle != NULL && group.depth == 0 && communicator_of(handle)->size != 2) {
        return HCCL_ERROR_UNSUPPORTED;
    }
    return run(collective, handle, stream);
}

EXPORT int INNER(HcclSend)(void *buffer, uint64_t count, int type, uint32_t peer, struct hccl_handle *handle,
                           struct stream *stream) {
    return transfer((struct collective){SEND, NULL, buffer, buffer, count, type, HCCL_SUM, peer}, handle, stream);
}

EXPORT int INNER(HcclRecv)(void *buffer, uint64_t count, int type, uint32_t peer, struct hccl_handle *handle,
                           struct stream *stream) {
    return transfer((struct collective){RECEIVE, NULL, buffer, buffer, count, type, HCCL_SUM, peer}, handle, stream);
}

EXPORT int INNER(HcclBatchSendRecv)(const struct hccl_transfer *items, uint32_t item_count, struct hccl_handle *handle,
                                    struct stream *stream) {
    stream = stand_in_resolve_stream(stream);
    if (items == NULL || handle == NULL || stream == NULL) {
        return HCCL_ERROR_POINTER;
    }
    if (item_count == 0 || item_count > BATCH_ITEM_LIMIT) {
        return HCCL_ERROR_UNSUPPORTED;
    }
    struct batch batch = {.count = item_count};
    memcpy(batch.items, items, item_count * sizeof *items);
    return submit_batch(communicator_of(handle), &batch, stream);
}
