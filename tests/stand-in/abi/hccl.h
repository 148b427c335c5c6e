// HCCL: communicators and collectives. A row of the table is X(name, parameters, the same as arguments).
#pragma once

#include "abi/runtime.h"

enum { HCCL_ERROR_PARAMETER = 1, HCCL_ERROR_POINTER = 2, HCCL_ERROR_UNSUPPORTED = 5, HCCL_ERROR_TIMEOUT = 9 };
enum { HCCL_INT32 = 2, HCCL_FP16 = 3, HCCL_FP32 = 4, HCCL_INT64 = 5, HCCL_BF16 = 11 };
enum { HCCL_SUM, HCCL_PRODUCT, HCCL_MAX, HCCL_MIN, HCCL_REDUCTION_COUNT };

#define HCCL_NAME_SIZE 128

struct hccl_handle;

struct hccl_root_info {
    char name[HCCL_NAME_SIZE];
    char rest[3980];
};

struct hccl_transfer {
    enum { HCCL_SEND, HCCL_RECEIVE } direction;
    void *buffer;
    uint64_t count;
    int type;
    uint32_t peer;
};

// clang-format off
#define HCCL_COLLECTIVES(X) \
    X(HcclAllReduce, \
      (void *send, void *receive, uint64_t count, int type, int reduction, struct hccl_handle *handle, \
       struct stream *stream), \
      (send, receive, count, type, reduction, handle, stream)) \
    X(HcclReduceScatter, \
      (void *send, void *receive, uint64_t count, int type, int reduction, struct hccl_handle *handle, \
       struct stream *stream), \
      (send, receive, count, type, reduction, handle, stream)) \
    X(HcclAllGather, \
      (void *send, void *receive, uint64_t count, int type, struct hccl_handle *handle, struct stream *stream), \
      (send, receive, count, type, handle, stream)) \
    X(HcclBroadcast, \
      (void *buffer, uint64_t count, int type, uint32_t root, struct hccl_handle *handle, struct stream *stream), \
      (buffer, count, type, root, handle, stream)) \
    X(HcclSend, \
      (void *buffer, uint64_t count, int type, uint32_t peer, struct hccl_handle *handle, struct stream *stream), \
      (buffer, count, type, peer, handle, stream)) \
    X(HcclRecv, \
      (void *buffer, uint64_t count, int type, uint32_t peer, struct hccl_handle *handle, struct stream *stream), \
      (buffer, count, type, peer, handle, stream)) \
    X(HcclBatchSendRecv, \
      (const struct hccl_transfer *items, uint32_t item_count, struct hccl_handle *handle, struct stream *stream), \
      (items, item_count, handle, stream)) \
    X(HcclAlltoAll, \
      (void *send, uint64_t count, int type, void *receive, UNUSED uint64_t receive_count, UNUSED int receive_type, \
       struct hccl_handle *handle, struct stream *stream), \
      (send, count, type, receive, receive_count, receive_type, handle, stream)) \
    X(HcclAlltoAllV, \
      (void *send, const uint64_t *counts, const uint64_t *offsets, int type, void *receive, \
       const uint64_t *receive_counts, const uint64_t *receive_offsets, int receive_type, \
       struct hccl_handle *handle, struct stream *stream), \
      (send, counts, offsets, type, receive, receive_counts, receive_offsets, receive_type, handle, stream))
// clang-format on

#define DECLARE_COLLECTIVE(name, parameters, arguments) EXPORT int name parameters;
HCCL_COLLECTIVES(DECLARE_COLLECTIVE)

// Between these, a thread's collectives are only queued. The outermost end launches them, with the sends and
// receives of each communicator as one batch.
EXPORT int HcclGroupStart(void);
EXPORT int HcclGroupEnd(void);

EXPORT int HcclGetRootInfo(struct hccl_root_info *root);
EXPORT int HcclCommInitRootInfo(uint32_t size, const struct hccl_root_info *root, uint32_t rank,
                                struct hccl_handle **handle);
EXPORT int HcclCommDestroy(struct hccl_handle *handle);
EXPORT int HcclGetCommName(struct hccl_handle *handle, char *name);
EXPORT int HcclGetRankId(struct hccl_handle *handle, uint32_t *rank);
EXPORT int HcclGetRankSize(struct hccl_handle *handle, uint32_t *size);

// A word that all ranks of the communicator share, zero at first. It outlives the communicator.
EXPORT _Atomic uint64_t *stand_in_shared_word(struct hccl_handle *handle);
// How many of its collectives the device has finished. The count outlives the communicator.
EXPORT const _Atomic uint64_t *stand_in_finished_count(struct hccl_handle *handle);
// For a fused kernel that starts at this time: when the last rank's started, or 0 until that is known.
EXPORT uint64_t stand_in_meet(struct hccl_handle *handle, uint64_t start);
