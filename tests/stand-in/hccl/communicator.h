// A communicator: ranks that meet in shared memory.
//
// Every rank posts its arrival at each collective, in order. A rank is never more than one collective ahead of
// another, so two alternating places per rank suffice.
#pragma once

#include "abi/hccl.h"

#define LARGEST_CONTRIBUTION (UINT64_C(4) << 20)

// Batches of transfers are imitated only in small communicators, and move only the start of their data.
#define BATCH_RANK_LIMIT 8
#define BATCH_ITEM_LIMIT 8

struct meeting_place;

struct communicator {
    char name[HCCL_NAME_SIZE];
    uint32_t rank;
    uint32_t size;
    _Atomic uint64_t submitted_count;
    uint64_t settled_count;
    _Atomic uint64_t finished_count;
    // The first collective that a rank which has left never reached.
    _Atomic uint64_t doomed_from;
    struct meeting_place *place;
    int file;
    pthread_t watcher;
    atomic_bool closing;
};

// Crashes, as the real library does, when the handle has been destroyed.
struct communicator *communicator_of(struct hccl_handle *handle);

// Where a rank's data for a collective lies.
void *contribution(const struct communicator *communicator, uint32_t rank, uint64_t position);
void post_arrival(struct communicator *communicator, uint64_t position, uint64_t time, uint64_t signature);
// When the last rank arrived; or 0 while one is missing, and for ever if their signatures differ.
uint64_t last_arrival(const struct communicator *communicator, uint64_t position);
// Announces one end of a transfer. Returns its place among those between these two ranks in this direction.
uint64_t post_transfer(struct communicator *communicator, const struct hccl_transfer *transfer, size_t size,
                       uint64_t time);
// When the later end was announced, or 0 while it is missing. A receive then has its data.
uint64_t finish_transfer(struct communicator *communicator, const struct hccl_transfer *transfer, size_t size,
                         uint64_t place);
