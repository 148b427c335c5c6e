// The job's own use of libmspti.
//
// Like torch_npu's client it registers its callbacks even when it could not subscribe, and frees every buffer
// that it is handed, whoever allocated it.
#include "abi/acl.h"
#include "abi/mspti.h"
#include "trainer/checks.h"
#include "trainer/habits.h"
#include "trainer/options.h"

#include <dlfcn.h>
#include <stdlib.h>

#define BUFFER_SIZE (2 << 20)
#define MSPTI(name) ((__typeof__(name) *)dlsym(library, #name))

static void *library;
static void *subscriber;
static bool is_sole_client;
static atomic_long kernel_count;

static void give_buffer(uint8_t **buffer, size_t *size, size_t *record_limit) {
    *buffer = malloc(BUFFER_SIZE);
    *size = BUFFER_SIZE;
    *record_limit = 0;
}

static void take_buffer(uint8_t *buffer, UNUSED size_t size, size_t valid_size) {
    __typeof__(msptiActivityGetNextRecord) *next_record = MSPTI(msptiActivityGetNextRecord);
    for (void *record; next_record(buffer, valid_size, &record) == MSPTI_OK;) {
        kernel_count += *(uint32_t *)record == KIND_KERNEL;
    }
    free(buffer);
}

// Old generations learn of a device only from their own wrapper.
static void reveal_device(void) {
    int (*set_device)(int32_t) = dlsym(library, LAYERED ? "aclrtSetDevice" : "rtSetDevice");
    uint32_t device_count;
    aclrtGetDeviceCount(&device_count);
    set_device(setting("LOCAL_RANK", 0) % later(device_count, 1));
}

void start_mspti_client(bool sole) {
    library = dlopen("libmspti.so", RTLD_LAZY);
    if (library == NULL) {
        die("%s", dlerror());
    }
    void *handle;
    int result = MSPTI(msptiSubscribe)(&handle, NULL, NULL);
    MSPTI(msptiActivityRegisterCallbacks)(give_buffer, take_buffer);
    if (result == MSPTI_OK) {
        subscriber = handle;
        is_sole_client = sole;
        reveal_device();
        MSPTI(msptiActivityEnable)(KIND_KERNEL);
    } else if (sole) {
        fail_check("msptiSubscribe returned %d", result);
    }
}

void stop_mspti_client(long steps_run) {
    if (subscriber == NULL) {
        return;
    }
    MSPTI(msptiUnsubscribe)(subscriber);
    MSPTI(msptiActivityDisable)(KIND_KERNEL);
    MSPTI(msptiActivityFlushAll)(1);
    if (is_sole_client && kernel_count < steps_run * options.kernels) {
        fail_check("the job's own MSPTI client got %ld of %ld kernels", (long)kernel_count,
                   steps_run * options.kernels);
    }
}
