// Functions with the names of CANN's own, meant for LD_PRELOAD. A search by name alone finds these too.
//
// Before CANN 9.0 the set-device wrapper is the only way in which the library learns of a device.
#include "abi/acl.h"
#include "abi/hccl.h"
#include "mspti/internal.h"

#define WRAP(library, name, parameters, arguments) \
    int name parameters {                          \
        return LOWER(library, name) arguments;     \
    }

#define WRAP_COLLECTIVE(name, parameters, arguments) WRAP("libhccl.so", name, parameters, arguments)
HCCL_COLLECTIVES(WRAP_COLLECTIVE)

#if LAYERED

int aclrtSetDevice(int32_t device) {
    int32_t driver_device;
    int result = LOWER("libascendcl.so", aclrtSetDevice)(device);
    if (!ANNOUNCES_DEVICES && result == 0 &&
        LOWER("libascendcl.so", aclrtGetLogicDevIdByUserDevId)(device, &driver_device) == 0) {
        learn_device(driver_device);
    }
    return result;
}

// clang-format off
WRAP("libascendcl.so", aclrtSynchronizeStream, (struct stream *stream), (stream))
WRAP("libascendcl.so", aclrtMalloc, (void **memory, size_t size, int policy), (memory, size, policy))
WRAP("libascendcl.so", aclrtMemcpy, (void *to, size_t capacity, const void *from, size_t size, int kind),
     (to, capacity, from, size, kind))
WRAP("libascendcl.so", aclrtMemcpyAsync,
     (void *to, size_t capacity, const void *from, size_t size, int kind, struct stream *stream),
     (to, capacity, from, size, kind, stream))
WRAP("libascendcl.so", aclrtLaunchKernelWithHostArgs,
     (struct kernel_function *function, uint32_t blocks, struct stream *stream, void *configuration,
      struct kernel_arguments *arguments, size_t size, void *placeholders, size_t placeholder_count),
     (function, blocks, stream, configuration, arguments, size, placeholders, placeholder_count))
// clang-format on

#else

int rtSetDevice(int32_t device) {
    int32_t driver_device;
    int result = LOWER("libruntime.so", rtSetDevice)(device);
    if (result == 0 && LOWER("libruntime.so", rtGetVisibleDeviceIdByLogicDeviceId)(device, &driver_device) == 0) {
        learn_device(driver_device);
    }
    return result;
}

// clang-format off
WRAP("libruntime.so", rtStreamSynchronize, (struct stream *stream), (stream))
WRAP("libruntime.so", rtMemcpyAsync,
     (void *to, uint64_t capacity, const void *from, uint64_t size, int kind, struct stream *stream),
     (to, capacity, from, size, kind, stream))
WRAP("libruntime.so", rtKernelLaunchWithHandleV2,
     (struct kernel_function *function, uint64_t tiling_key, uint32_t blocks, struct kernel_arguments *arguments,
      void *descriptor, struct stream *stream, void *configuration),
     (function, tiling_key, blocks, arguments, descriptor, stream, configuration))
// clang-format on

#endif
