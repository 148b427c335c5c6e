// Issues collectives as ProcessGroupHCCL does. They have realistic counts but move no data.
#include "trainer/distributed.h"

#include "abi/acl.h"
#include "abi/hccl.h"
#include "common/truth.h"
#include "trainer/options.h"

#include <stdio.h>
#include <stdlib.h>

#define STOP_REQUESTED 1

struct group {
    struct process_group torch;
    struct hccl_handle *handle;
};

static struct group gradient_group;
static struct group other_group;
static struct stream *compute_stream;
static uint64_t *counts_per_rank;
static char buffer[512];

// Every rank must come to the same name without talking to the others.
static void join(struct group *group, int index, long first_step) {
    const char *address = getenv("MASTER_ADDR");
    const char *run = getenv("TORCHELASTIC_RUN_ID");
    run = run != NULL ? run : "";
    uint64_t stamp = hash_text(2 * first_step + index, run, strlen(run)) % UINT64_C(10000000000000000);
    struct hccl_root_info root = {0};
    snprintf(root.name, sizeof root.name, "%.64s_%ld_0_%" PRIu64, address != NULL ? address : "127.0.0.1",
             setting("MASTER_PORT", 29500), stamp);
    group->torch.rank = setting("RANK", 0);
    int result = HcclCommInitRootInfo(setting("WORLD_SIZE", 1), &root, group->torch.rank, &group->handle);
    if (result != 0) {
        die("rank %d cannot join communicator %s: error %d", group->torch.rank, root.name, result);
    }
    aclrtCreateStreamWithConfig(&group->torch.stream.stream, 0, 0);
    aclrtCreateEventWithFlag(&group->torch.input_ready, 0);
    aclrtCreateEventWithFlag(&group->torch.finished, 0);
}

void join_process_groups(struct stream *compute, long first_step) {
    compute_stream = compute;
    join(&gradient_group, 0, first_step);
    if (options.all_collectives || options.variable_all_to_all) {
        join(&other_group, 1, first_step);
    }
    long world_size = setting("WORLD_SIZE", 1);
    counts_per_rank = allocate(world_size * sizeof *counts_per_rank);
    for (long rank = 0; rank < world_size; rank++) {
        counts_per_rank[rank] = 4096;
    }
}

void leave_process_groups(void) {
    HcclCommDestroy(gradient_group.handle);
    if (other_group.handle != NULL) {
        HcclCommDestroy(other_group.handle);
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
                         gradient_group.torch.stream.stream);
}

static int all_gather(UNUSED const struct cxx_function *function) {
    return HcclAllGather(buffer, buffer, 262144, HCCL_BF16, other_group.handle, other_group.torch.stream.stream);
}

static int reduce_scatter(UNUSED const struct cxx_function *function) {
    return HcclReduceScatter(buffer, buffer, 131072, HCCL_FP16, HCCL_SUM, other_group.handle,
                             other_group.torch.stream.stream);
}

static int broadcast(UNUSED const struct cxx_function *function) {
    return HcclBroadcast(buffer, 1024, HCCL_INT64, 0, other_group.handle, other_group.torch.stream.stream);
}

static int all_to_all(UNUSED const struct cxx_function *function) {
    return HcclAlltoAll(buffer, 65536, HCCL_INT32, buffer, 65536, HCCL_INT32, other_group.handle,
                        other_group.torch.stream.stream);
}

static int variable_all_to_all(UNUSED const struct cxx_function *function) {
    const uint64_t *counts = counts_per_rank;
    return HcclAlltoAllV(buffer, counts, counts, HCCL_BF16, buffer, counts, counts, HCCL_BF16, other_group.handle,
                         other_group.torch.stream.stream);
}

void issue_all_reduce(const struct all_reduce *planned) {
    stand_in_origin()->collective_duration = planned->duration;
    struct cxx_function function = {.captures = {(void *)planned}, .invoke = all_reduce};
    stand_in_group_run(&gradient_group.torch, compute_stream, WORK_ALL_REDUCE, "HcclAllreduce", &function);
}

static void issue_other(enum work_type type, const char *name, int (*invoke)(const struct cxx_function *)) {
    stand_in_group_run(&other_group.torch, compute_stream, type, name, &(struct cxx_function){.invoke = invoke});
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
}

void wait_for_collectives(void) {
    if (options.collectives > 0) {
        stand_in_group_wait(&gradient_group.torch, compute_stream);
    }
    if (other_group.handle != NULL) {
        stand_in_group_wait(&other_group.torch, compute_stream);
    }
}

void issue_invalid_all_reduce(UNUSED void *unused) {
    HcclAllReduce(buffer, buffer, 0, HCCL_FP32, HCCL_REDUCTION_COUNT, gradient_group.handle,
                  gradient_group.torch.stream.stream);
}
