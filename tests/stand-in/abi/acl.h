// ACL's runtime interface, as one table from which declarations, forwarders and implementations are made.
//
// A row is X(name, parameters, the same as arguments, the runtime call that does the work).
#pragma once

#include "abi/runtime.h"

// clang-format off
#define ACL_COMMON_FUNCTIONS(X) \
    X(aclrtGetDeviceCount, (uint32_t *count), (count), rtGetDeviceCount(count)) \
    X(aclrtSetDevice, (int32_t device), (device), rtSetDevice(device)) \
    X(aclrtResetDevice, (int32_t device), (device), rtDeviceReset(device)) \
    X(aclrtGetDevice, (int32_t *device), (device), rtGetDevice(device)) \
    X(aclrtGetCurrentContext, (void **context), (context), rtCtxGetCurrent(context)) \
    X(aclrtSetCurrentContext, (void *context), (context), rtCtxSetCurrent(context)) \
    X(aclrtSynchronizeDevice, (void), (), rtDeviceSynchronize()) \
    X(aclrtSynchronizeDeviceWithTimeout, (UNUSED int32_t timeout), (timeout), rtDeviceSynchronize()) \
    X(aclrtCreateStream, (struct stream **stream), (stream), rtStreamCreate(stream, 0)) \
    X(aclrtCreateStreamWithConfig, (struct stream **stream, uint32_t priority, UNUSED uint32_t flags), \
      (stream, priority, flags), rtStreamCreate(stream, priority)) \
    X(aclrtDestroyStream, (struct stream *stream), (stream), rtStreamDestroy(stream)) \
    X(aclrtDestroyStreamForce, (struct stream *stream), (stream), rtStreamDestroy(stream)) \
    X(aclrtStreamGetId, (struct stream *stream, int32_t *id), (stream, id), rtGetStreamId(stream, id)) \
    X(aclrtSynchronizeStream, (struct stream *stream), (stream), rtStreamSynchronize(stream)) \
    X(aclrtSynchronizeStreamWithTimeout, (struct stream *stream, UNUSED int32_t timeout), (stream, timeout), \
      rtStreamSynchronize(stream)) \
    X(aclrtCreateEventWithFlag, (struct event **event, UNUSED uint32_t flags), (event, flags), rtEventCreate(event)) \
    X(aclrtCreateEventExWithFlag, (struct event **event, UNUSED uint32_t flags), (event, flags), \
      rtEventCreate(event)) \
    X(aclrtDestroyEvent, (struct event *event), (event), rtEventDestroy(event)) \
    X(aclrtRecordEvent, (struct event *event, struct stream *stream), (event, stream), rtEventRecord(event, stream)) \
    X(aclrtStreamWaitEvent, (struct stream *stream, struct event *event), (stream, event), \
      rtStreamWaitEvent(stream, event)) \
    X(aclrtQueryEventStatus, (struct event *event, int *complete), (event, complete), \
      rtEventQueryStatus(event, complete)) \
    X(aclrtSynchronizeEvent, (struct event *event), (event), rtEventSynchronize(event)) \
    X(aclrtMalloc, (void **memory, size_t size, int policy), (memory, size, policy), \
      rtMalloc(memory, size, policy, 0)) \
    X(aclrtMallocAlign32, (void **memory, size_t size, int policy), (memory, size, policy), \
      rtMalloc(memory, size, policy, 0)) \
    X(aclrtFree, (void *memory), (memory), rtFree(memory)) \
    X(aclrtMallocHost, (void **memory, size_t size), (memory, size), rtMallocHost(memory, size, 0)) \
    X(aclrtFreeHost, (void *memory), (memory), rtFreeHost(memory)) \
    X(aclrtGetMemInfo, (UNUSED int kind, size_t *available, size_t *total), (kind, available, total), \
      rtMemGetInfo(available, total)) \
    X(aclrtMemset, (void *memory, size_t capacity, int32_t value, size_t size), (memory, capacity, value, size), \
      rtMemset(memory, capacity, value, size)) \
    X(aclrtMemcpy, (void *to, size_t capacity, const void *from, size_t size, int kind), \
      (to, capacity, from, size, kind), rtMemcpy(to, capacity, from, size, kind)) \
    X(aclrtMemcpyAsync, (void *to, size_t capacity, const void *from, size_t size, int kind, struct stream *stream), \
      (to, capacity, from, size, kind, stream), rtMemcpyAsync(to, capacity, from, size, kind, stream)) \
    X(aclrtProfTrace, (const struct device_marker *marker, int32_t size, struct stream *stream), \
      (marker, size, stream), rtProfTrace(marker, size, stream)) \
    X(aclmdlRICaptureBegin, (struct stream *stream, int mode), (stream, mode), rtStreamBeginCapture(stream, mode)) \
    X(aclmdlRICaptureEnd, (struct stream *stream, struct graph **graph), (stream, graph), \
      rtStreamEndCapture(stream, graph)) \
    X(aclmdlRICaptureGetInfo, (struct stream *stream, int *status, struct graph **graph), (stream, status, graph), \
      rtStreamGetCaptureInfo(stream, status, graph)) \
    X(aclmdlRIExecuteAsync, (struct graph *graph, struct stream *stream), (graph, stream), \
      rtModelExecute(graph, stream, 0))

#if LAYERED
#define ACL_FUNCTIONS(X) \
    ACL_COMMON_FUNCTIONS(X) \
    X(aclrtGetLogicDevIdByUserDevId, (int32_t device, int32_t *driver_device), (device, driver_device), \
      rtGetVisibleDeviceIdByLogicDeviceId(device, driver_device)) \
    X(aclrtGetPrimaryCtxState, (int32_t device, uint32_t *flags, int32_t *active), (device, flags, active), \
      rtsGetPrimaryCtxState(device, flags, active)) \
    X(aclrtLaunchKernelWithHostArgs, \
      (struct kernel_function *function, uint32_t blocks, struct stream *stream, void *configuration, \
       struct kernel_arguments *arguments, size_t size, void *placeholders, size_t placeholder_count), \
      (function, blocks, stream, configuration, arguments, size, placeholders, placeholder_count), \
      rtsLaunchKernelWithHostArgs(function, blocks, stream, configuration, arguments, size, placeholders, \
                                  placeholder_count))
#else
#define ACL_FUNCTIONS(X) ACL_COMMON_FUNCTIONS(X)
#endif
// clang-format on

#define DECLARE_ACL_FUNCTION(name, parameters, arguments, call) EXPORT int name parameters;
ACL_FUNCTIONS(DECLARE_ACL_FUNCTION)

EXPORT int aclInit(const char *configuration);
EXPORT int aclFinalize(void);
