// Issues collectives as ProcessGroupHCCL does. They have realistic counts but move no data.
#include "trainer/distributed.h"

#include "abi/acl.h"
#include "abi/hccl.h"
#include "common/truth.h"
#include "trainer/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STOP_REQUESTED 1

struct group {
    struct process_group *torch;
    struct hccl_handle *handle;
};

static struct group gradient_group;
static struct group other_group;
// With --pipeline: the ranks of this stage, and this rank with its partner in the other.
static struct group stage_group;
static struct group pair_group;
// With --grid: this rank's row and its column, as in tensor and data parallelism.
static struct group row_group;
static struct group column_group;
static struct stream *compute_stream;
static uint64_t *counts_per_rank;
static char buffer[512];

// Every rank must come to the same name without talking to the others.
static void join(struct group *group, long index, long first_step, long size, long rank) {
    const char *address = getenv("MASTER_ADDR");
    const char *run = getenv("TORCHELASTIC_RUN_ID");
    run = run != NULL ? run : "";
    uint64_t stamp = hash_text(first_step << 16 | index, run, strlen(run)) % UINT64_C(10000000000000000);
    struct hccl_root_info root = {0};
    snprintf(root.name, sizeof root.name, "%.64s_%ld_0_%" PRIu64, address != NULL ? address : "127.0.0.1",
             setting("MASTER_PORT", 29500), stamp);
    group->torch = allocate(sizeof *group->torch);
    group->torch->rank = rank;
    int result = HcclCommInitRootInfo(size, &root, rank, &group->handle);
    if (result != 0) {
        die("rank %d cannot join communicator %s: error %d", group->torch->rank, root.name, result);
    }
    group->torch->size = size;
    stand_in_group_start(group->torch, index, stand_in_finished_count(group->handle));
    aclrtCreateStreamWithConfig(&group->torch->stream.stream, 0, 0);
    aclrtCreateEventWithFlag(&group->torch->input_ready, 0);
    aclrtCreateEventWithFlag(&group->torch->finished, 0);
}

void join_process_groups(struct stream *compute, long first_step) {
    compute_stream = compute;
    long world_size = setting("WORLD_SIZE", 1);
    long own = setting("RANK", 0);
    join(&gradient_group, 0, first_step, world_size, own);
    if (options.all_collectives || options.variable_all_to_all || strcmp(options.hang_how, "group") == 0) {
        join(&other_group, 1, first_step, world_size, own);
    }
    if (options.pipeline) {
        if (world_size % 2 != 0) {
            die("--pipeline needs an even number of ranks");
        }
        join(&stage_group, 2 + own % 2, first_step, world_size / 2, own / 2);
        join(&pair_group, 4 + own / 2, first_step, 2, own % 2);
        // The pair's communicator belongs to the process group of all ranks.
        pair_group.torch->rank = own;
    }
    if (options.grid > 0) {
        long row = own / options.grid, column = own % options.grid;
        join(&row_group, 1000 + row, first_step, options.grid, column);
        join(&column_group, 2000 + column, first_step, world_size / options.grid, row);
    }
    counts_per_rank = allocate(world_size * sizeof *counts_per_rank);
    for (long rank = 0; rank < world_size; rank++) {
        counts_per_rank[rank] = 4096;
    }
}

void leave_process_groups(void) {
    struct group *groups[] = {&gradient_group, &other_group, &stage_group, &pair_group, &row_group, &column_group};
    for (size_t index = 0; index < COUNT_OF(groups); index++) {
        if (groups[index]->handle != NULL) {
            HcclCommDestroy(groups[index]->handle);
        }
    }
}

// The shared word holds twice the number of steps that any rank has begun, plus STOP_REQUESTED.
bool agree_to_run(long step, bool stop_requested) {
    _Atomic uint64_t *word = stand_in_shared_word(gradient_group.handle);
    uint64_t state = stop_requested ? (*word |= STOP_REQUESTED) : *word;
    while (state / 2 <= (uint64_t)step) {
        if (state & STOP_REQUESTED) {
            return false;
        }
        if (atomic_compare_exchange_weak(word, &state, 2 * (step + 1))) {
            break;
        }
    }
    return true;
}

static int all_reduce(const struct cxx_function *function) {
    const struct all_reduce *planned = function->captures[0];
    return HcclAllReduce(buffer, buffer, planned->count, HCCL_FP32, HCCL_SUM, gradient_group.handle,
                         gradient_group.torch->stream.stream);
}

static int all_gather(UNUSED const struct cxx_function *function) {
    return HcclAllGather(buffer, buffer, 262144, HCCL_BF16, other_group.handle, other_group.torch->stream.stream);
}

static int reduce_scatter(UNUSED const struct cxx_function *function) {
    return HcclReduceScatter(buffer, buffer, 131072, HCCL_FP16, HCCL_SUM, other_group.handle,
                             other_group.torch->stream.stream);
}

static int broadcast(UNUSED const struct cxx_function *function) {
    return HcclBroadcast(buffer, 1024, HCCL_INT64, 0, other_group.handle, other_group.torch->stream.stream);
}

static int all_to_all(UNUSED const struct cxx_function *function) {
    return HcclAlltoAll(buffer, 65536, HCCL_INT32, buffer, 65536, HCCL_INT32, other_group.handle,
                        other_group.torch->stream.stream);
}

static int variable_all_to_all(UNUSED const struct cxx_function *function) {
    const uint64_t *counts = counts_per_rank;
    return HcclAlltoAllV(buffer, counts, counts, HCCL_BF16, buffer, counts, counts, HCCL_BF16, other_group.handle,
                         other_group.torch->stream.stream);
}

static int reduce_in_stage(UNUSED const struct cxx_function *function) {
    return HcclAllReduce(buffer, buffer, 8192, HCCL_FP32, HCCL_SUM, stage_group.handle,
                         stage_group.torch->stream.stream);
}

static int send_to_partner(UNUSED const struct cxx_function *function) {
    uint32_t peer = 1 - pair_group.torch->rank % 2;
    return HcclSend(buffer, 2048 << peer, HCCL_BF16, peer, pair_group.handle, pair_group.torch->stream.stream);
}

static int receive_from_partner(UNUSED const struct cxx_function *function) {
    uint32_t peer = 1 - pair_group.torch->rank % 2;
    return HcclRecv(buffer, 4096 >> peer, HCCL_BF16, peer, pair_group.handle, pair_group.torch->stream.stream);
}

// The first stage sends and then receives, and the second does the reverse.
static void issue_pipeline(void) {
    for (int turn = 0; turn < 2; turn++) {
        bool sends = turn == pair_group.torch->rank % 2;
        struct cxx_function function = {.invoke = sends ? send_to_partner : receive_from_partner};
        stand_in_group_run(pair_group.torch, compute_stream, sends ? WORK_SEND : WORK_RECEIVE,
                           sends ? "HcclSend" : "HcclRecv", &function);
    }
    stand_in_group_run(stage_group.torch, compute_stream, WORK_ALL_REDUCE, "HcclAllreduce",
                       &(struct cxx_function){.invoke = reduce_in_stage});
}

static int gather_in_grid(const struct cxx_function *function) {
    const struct group *group = function->captures[0];
    return HcclAllGather(buffer, buffer, 1 << 20, HCCL_BF16, group->handle, group->torch->stream.stream);
}

// A slow link slows every member of the groups that use it. Each of the two takes half of the delay.
static void issue_in_grid(struct group *group, bool has_slow_rank, uint64_t duration) {
    if (has_slow_rank && options.slow_rank != NEVER && strcmp(options.slow_cause, "link") == 0) {
        duration += options.step_ms * MILLISECOND * options.slow_percent / 200;
    }
    stand_in_origin()->collective_duration = duration;
    stand_in_group_run(group->torch, compute_stream, WORK_ALL_GATHER, "HcclAllgather",
                       &(struct cxx_function){.captures = {group}, .invoke = gather_in_grid});
    stand_in_group_wait(group->torch, compute_stream);
}

void issue_grid(uint64_t duration) {
    if (options.grid > 0) {
        long own = gradient_group.torch->rank;
        issue_in_grid(&row_group, own / options.grid == options.slow_rank / options.grid, duration);
        issue_in_grid(&column_group, own % options.grid == options.slow_rank % options.grid, duration);
    }
}

void issue_all_reduce(const struct all_reduce *planned) {
    stand_in_origin()->collective_duration = planned->duration;
    struct cxx_function function = {.captures = {(void *)planned}, .invoke = all_reduce};
    stand_in_group_run(gradient_group.torch, compute_stream, WORK_ALL_REDUCE, "HcclAllreduce", &function);
}

static void issue_other(enum work_type type, const char *name, int (*invoke)(const struct cxx_function *)) {
    stand_in_group_run(other_group.torch, compute_stream, type, name, &(struct cxx_function){.invoke = invoke});
}

void issue_other_collectives(uint64_t duration) {
    stand_in_origin()->collective_duration = duration;
    if (options.all_collectives) {
        issue_other(WORK_ALL_GATHER, "HcclAllgather", all_gather);
        issue_other(WORK_REDUCE_SCATTER, "HcclReduceScatter", reduce_scatter);
        issue_other(WORK_BROADCAST, "HcclBroadcast", broadcast);
        issue_other(WORK_ALL_TO_ALL, "HcclAlltoAll", all_to_all);
    }
    if (options.variable_all_to_all) {
        issue_other(WORK_ALL_TO_ALL, "HcclAlltoAllV", variable_all_to_all);
    }
    if (options.pipeline) {
        issue_pipeline();
    }
}

void wait_for_collectives(void) {
    if (options.collectives > 0) {
        stand_in_group_wait(gradient_group.torch, compute_stream);
    }
    if (other_group.handle != NULL) {
        stand_in_group_wait(other_group.torch, compute_stream);
    }
    if (options.pipeline) {
        stand_in_group_wait(pair_group.torch, compute_stream);
        stand_in_group_wait(stage_group.torch, compute_stream);
    }
}

static int stray_broadcast(const struct cxx_function *function) {
    const struct group *group = function->captures[0];
    return HcclBroadcast(buffer, 16, HCCL_INT64, 0, group->handle, group->torch->stream.stream);
}

void issue_stray_broadcast(bool is_in_other_group) {
    struct group *group = is_in_other_group ? &other_group : &gradient_group;
    stand_in_origin()->collective_duration = MILLISECOND;
    stand_in_group_run(group->torch, compute_stream, WORK_BROADCAST, "HcclBroadcast",
                       &(struct cxx_function){.captures = {group}, .invoke = stray_broadcast});
    npu_stream_synchronize(&group->torch->stream);
}

void issue_invalid_all_reduce(UNUSED void *unused) {
    HcclAllReduce(buffer, buffer, 0, HCCL_FP32, HCCL_REDUCTION_COUNT, gradient_group.handle,
                  gradient_group.torch->stream.stream);
}
