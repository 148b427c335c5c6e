// libruntime.so: devices, streams, events, memory and launches. Every function returns 0 or an error code.
#pragma once

#include "abi/profiling.h"
#include "common/generation.h"

enum {
    ERROR_PARAMETER = 107000,
    ERROR_NO_SUCH_DEVICE = 107001,
    ERROR_NO_CONTEXT = 107002,
    ERROR_OUT_OF_MEMORY = 207001,
    ERROR_TASK_FAILED = 507048,
};
enum { COPY_HOST_TO_DEVICE = 1, COPY_DEVICE_TO_HOST = 2 };

struct stream;
struct event;
struct graph;

// What a function handle points to.
struct kernel_function {
    // What libnnopbase calls its launches. The operator's type follows the last underscore.
    const char *name;
    enum task_type type;
    uint64_t tiling_key;
    // What the runtime calls it. If NULL, it is made of the type, a hash and the key, as in CANN's binaries.
    const char *symbol;
    // The runtime hashes the symbol when it first reports the kernel.
    uint64_t reported_hash;
    // libnnopbase hashes the name when it first runs the kernel, and caches that.
    uint64_t cached_hash;
};

// What a launch's argument block holds.
struct kernel_arguments {
    uint64_t duration;
    // Run in stream order; may be NULL. A kernel of a graph runs again, and so still needs its data.
    void (*compute)(void *data, bool runs_again);
    void *data;
    // A second kernel that the same call puts ahead of this one, or NULL.
    struct kernel_function *prologue;
    uint64_t prologue_duration;
    // The kernel runs alongside the collective submitted just before it, and carries it out.
    bool carries_collective;
    // It runs alongside the fused kernel submitted just before it, and moves its data.
    bool serves_fused;
    // Makes it a fused kernel. Given its start, says when the last rank's started, or 0 until that is known.
    uint64_t (*meet)(uint64_t start);
};

struct __attribute__((packed)) device_marker {
    uint64_t id;
    uint64_t flag;
    uint16_t tag;
};

EXPORT int rtGetDeviceCount(uint32_t *count);
EXPORT int rtSetDevice(int32_t device);
EXPORT int rtDeviceReset(int32_t device);
EXPORT int rtGetDevice(int32_t *device);
EXPORT int rtGetVisibleDeviceIdByLogicDeviceId(int32_t device, int32_t *driver_device);
EXPORT int rtGetPriCtxByDeviceId(int32_t device, void **primary);
EXPORT int rtsGetPrimaryCtxState(int32_t device, uint32_t *flags, int32_t *active);
EXPORT int rtCtxGetCurrent(void **context);
EXPORT int rtCtxSetCurrent(void *context);
EXPORT int rtDeviceSynchronize(void);

EXPORT int rtStreamCreate(struct stream **stream, int32_t priority);
EXPORT int rtStreamDestroy(struct stream *stream);
EXPORT int rtGetStreamId(struct stream *stream, int32_t *id);
EXPORT int rtStreamSynchronize(struct stream *stream);

EXPORT int rtEventCreate(struct event **event);
EXPORT int rtEventDestroy(struct event *event);
EXPORT int rtEventRecord(struct event *event, struct stream *stream);
EXPORT int rtStreamWaitEvent(struct stream *stream, struct event *event);
EXPORT int rtEventQueryStatus(struct event *event, int *complete);
EXPORT int rtEventSynchronize(struct event *event);

EXPORT int rtMalloc(void **memory, uint64_t size, uint32_t type, uint16_t module);
EXPORT int rtFree(void *memory);
EXPORT int rtMallocHost(void **memory, uint64_t size, uint16_t module);
EXPORT int rtFreeHost(void *memory);
EXPORT int rtMemGetInfo(size_t *available, size_t *total);
EXPORT int rtMemset(void *memory, uint64_t capacity, uint32_t value, uint64_t size);
EXPORT int rtMemcpy(void *to, uint64_t capacity, const void *from, uint64_t size, int kind);
EXPORT int rtMemcpyAsync(void *to, uint64_t capacity, const void *from, uint64_t size, int kind, struct stream *stream);

EXPORT int rtsLaunchKernelWithHostArgs(struct kernel_function *function, uint32_t blocks, struct stream *stream,
                                       void *configuration, struct kernel_arguments *arguments, uint32_t size,
                                       void *placeholders, uint32_t placeholder_count);
EXPORT int rtKernelLaunchWithHandleV2(struct kernel_function *function, uint64_t tiling_key, uint32_t blocks,
                                      struct kernel_arguments *arguments, void *descriptor, struct stream *stream,
                                      void *configuration);
EXPORT int rtAicpuKernelLaunchExWithArgs(uint32_t type, const char *name, uint32_t blocks,
                                         struct kernel_arguments *arguments, void *descriptor, struct stream *stream,
                                         uint32_t flags);
EXPORT int rtProfTrace(const struct device_marker *marker, int32_t size, struct stream *stream);

EXPORT int rtStreamBeginCapture(struct stream *stream, int mode);
EXPORT int rtStreamEndCapture(struct stream *stream, struct graph **graph);
EXPORT int rtStreamGetCaptureInfo(struct stream *stream, int *status, struct graph **graph);
EXPORT int rtModelExecute(struct graph *graph, struct stream *stream, uint32_t flags);
