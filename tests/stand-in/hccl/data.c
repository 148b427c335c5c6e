// Moves and reduces the data of collectives, so that real torch computes real gradients.
#include "hccl/collective.h"

#include <string.h>

static const struct {
    const char *name;
    size_t size;
} data_types[] = {
    {"int8", 1},   {"int16", 2}, {"int32", 4},  {"fp16", 2},   {"fp32", 4}, {"int64", 8},
    {"uint64", 8}, {"uint8", 1}, {"uint16", 2}, {"uint32", 4}, {"fp64", 8}, {"bf16", 2},
};

size_t element_size(int type) {
    return (size_t)type < COUNT_OF(data_types) ? data_types[type].size : 0;
}

const char *data_type_name(int type) {
    return data_types[type].name;
}

static size_t block_size(const struct collective *collective) {
    return collective->count * element_size(collective->type);
}

static bool sends_block_per_rank(const struct collective *collective) {
    return collective->pattern == REDUCE_SCATTER || collective->pattern == ALL_TO_ALL;
}

static bool reduces(const struct collective *collective) {
    return collective->pattern == ALL_REDUCE || collective->pattern == REDUCE_SCATTER;
}

static size_t contribution_size(const struct collective *collective) {
    return block_size(collective) * (sends_block_per_rank(collective) ? collective->communicator->size : 1);
}

bool can_move_data(const struct collective *collective) {
    int type = collective->type;
    return collective->pattern != ALL_TO_ALL_VARIABLE && contribution_size(collective) <= LARGEST_CONTRIBUTION &&
           (!reduces(collective) || type == HCCL_FP32 || type == HCCL_INT32 || type == HCCL_INT64);
}

void contribute(const struct collective *collective, uint64_t position) {
    const struct communicator *communicator = collective->communicator;
    memcpy(contribution(communicator, communicator->rank, position), collective->send, contribution_size(collective));
}

#define DEFINE_REDUCE(name, element)                                                         \
    static void name(element *total, const element *values, uint64_t count, int reduction) { \
        for (uint64_t index = 0; index < count; index++) {                                   \
            if (reduction == HCCL_SUM) {                                                     \
                total[index] += values[index];                                               \
            } else if (reduction == HCCL_PRODUCT) {                                          \
                total[index] *= values[index];                                               \
            } else if ((values[index] > total[index]) == (reduction == HCCL_MAX)) {          \
                total[index] = values[index];                                                \
            }                                                                                \
        }                                                                                    \
    }

DEFINE_REDUCE(reduce_fp32, float)
DEFINE_REDUCE(reduce_int32, int32_t)
DEFINE_REDUCE(reduce_int64, int64_t)

static void reduce(const struct collective *collective, const void *block) {
    if (collective->type == HCCL_FP32) {
        reduce_fp32(collective->receive, block, collective->count, collective->reduction);
    } else if (collective->type == HCCL_INT32) {
        reduce_int32(collective->receive, block, collective->count, collective->reduction);
    } else {
        reduce_int64(collective->receive, block, collective->count, collective->reduction);
    }
}

void gather_result(const struct collective *collective, uint64_t position) {
    const struct communicator *communicator = collective->communicator;
    size_t size = block_size(collective);
    if (collective->pattern == SEND) {
        return;
    }
    if (collective->pattern == BROADCAST || collective->pattern == RECEIVE) {
        memcpy(collective->receive, contribution(communicator, collective->root, position), size);
        return;
    }
    size_t own_offset = sends_block_per_rank(collective) ? communicator->rank * size : 0;
    for (uint32_t rank = 0; rank < communicator->size; rank++) {
        const char *block = (char *)contribution(communicator, rank, position) + own_offset;
        if (reduces(collective) && rank > 0) {
            reduce(collective, block);
        } else {
            memcpy((char *)collective->receive + rank * size, block, size);
        }
    }
}
