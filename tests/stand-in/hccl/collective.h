// One collective call, and how its data moves.
#pragma once

#include "hccl/communicator.h"

enum pattern {
    ALL_REDUCE,
    REDUCE_SCATTER,
    ALL_GATHER,
    BROADCAST,
    ALL_TO_ALL,
    ALL_TO_ALL_VARIABLE,
    SEND,
    RECEIVE,
    BATCH,
};

struct batch {
    size_t count;
    struct hccl_transfer items[BATCH_ITEM_LIMIT];
};

struct collective {
    enum pattern pattern;
    struct communicator *communicator;
    const void *send;
    void *receive;
    uint64_t count;
    int type;
    int reduction;
    uint32_t root;
};

// 0 for an unknown type.
size_t element_size(int type);
const char *data_type_name(int type);
bool can_move_data(const struct collective *collective);
void contribute(const struct collective *collective, uint64_t position);
// Fills the receive buffer, once every rank has contributed.
void gather_result(const struct collective *collective, uint64_t position);
