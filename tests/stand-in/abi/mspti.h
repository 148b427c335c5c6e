// libmspti.so: its functions and records. Records are packed, and padded at the end to a multiple of 8 bytes.
#pragma once

#include "common/support.h"

enum {
    MSPTI_OK = 0,
    MSPTI_INVALID_PARAMETER = 1,
    MSPTI_MULTIPLE_SUBSCRIBERS = 2,
    MSPTI_END_OF_BUFFER = 3,
    MSPTI_NEEDS_PRELOAD = 6,
    MSPTI_INNER_ERROR = 999,
};

enum {
    KIND_MARKER = 1,
    KIND_KERNEL = 2,
    KIND_API = 3,
    KIND_HCCL = 4,
    KIND_MEMCPY = 7,
    KIND_EXTERNAL_CORRELATION = 8,
    KIND_COMMUNICATION = 9,
    KIND_ACL_API = 10,
    KIND_NODE_API = 11,
    KIND_RUNTIME_API = 12,
    KIND_LIMIT,
};

// The flag of a marker that has a stream is the plain one shifted by MARKER_DEVICE_SHIFT.
enum { MARKER_INSTANT = 1, MARKER_START = 2, MARKER_END = 4, MARKER_DEVICE_SHIFT = 3 };
enum { SOURCE_HOST = 0, SOURCE_DEVICE = 1 };

#define RECORD __attribute__((packed, aligned(8)))

struct RECORD kernel_record {
    uint32_t kind;
    uint64_t start;
    uint64_t end;
    uint32_t device;
    uint32_t stream;
    uint64_t correlation;
    const char *type;
    const char *name;
    uint32_t padding;
};
_Static_assert(sizeof(struct kernel_record) == 56, "kernel record");

struct RECORD api_record {
    uint32_t kind;
    uint64_t start;
    uint64_t end;
    uint32_t process;
    uint32_t thread;
    uint64_t correlation;
    const char *name;
    uint32_t padding;
};
_Static_assert(sizeof(struct api_record) == 48, "API record");

struct RECORD communication_record {
    uint32_t kind;
    uint32_t data_type;
    uint64_t count;
    uint32_t device;
    uint32_t stream;
    uint64_t start;
    uint64_t end;
    const char *algorithm;
    const char *name;
    const char *communicator;
    uint64_t correlation;
};
_Static_assert(sizeof(struct communication_record) == 72, "communication record");

struct RECORD marker_record {
    uint32_t kind;
    uint32_t flag;
    uint32_t source;
    uint64_t time;
    uint64_t id;
    uint32_t process_or_device;
    uint32_t thread_or_stream;
    const char *name;
    const char *domain;
    uint32_t padding;
};
_Static_assert(sizeof(struct marker_record) == 56, "marker record");

typedef void buffer_request(uint8_t **buffer, size_t *size, size_t *record_limit);
typedef void buffer_complete(uint8_t *buffer, size_t size, size_t valid_size);

EXPORT int msptiSubscribe(void **subscriber, void *callback, void *user_data);
EXPORT int msptiUnsubscribe(void *subscriber);
EXPORT int msptiActivityRegisterCallbacks(buffer_request *request, buffer_complete *complete);
EXPORT int msptiActivityEnable(int kind);
EXPORT int msptiActivityDisable(int kind);
EXPORT int msptiActivityFlushAll(uint32_t flags);
EXPORT int msptiActivityGetNextRecord(uint8_t *buffer, size_t valid_size, void **record);
