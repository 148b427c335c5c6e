// Devices, contexts and streams.
//
// A job numbers its devices by position in ASCEND_RT_VISIBLE_DEVICES; logs and reports use the driver's numbers.
#include "abi/driver.h"
#include "common/truth.h"
#include "runtime/reports.h"

#include <stdlib.h>

// The primary context of a device; the only kind there is.
struct context {
    uint32_t driver_device;
    // NULL until the device is opened.
    struct stream *_Atomic default_stream;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t listed = PTHREAD_ONCE_INIT;
static struct context contexts[DEVICE_COUNT];
static int32_t visible_count;
static __thread struct context *current;

static void list_visible_devices(void) {
    const char *list = getenv("ASCEND_RT_VISIBLE_DEVICES");
    if (list == NULL) {
        list = "0,1,2,3,4,5,6,7";
    }
    while (visible_count < DEVICE_COUNT) {
        char *end;
        unsigned long device = strtoul(list, &end, 10);
        if (end == list || device >= DEVICE_COUNT) {
            break;
        }
        contexts[visible_count++].driver_device = device;
        list = *end == ',' ? end + 1 : end;
    }
}

static struct context *context_of(int32_t device) {
    pthread_once(&listed, list_visible_devices);
    return device >= 0 && device < visible_count ? &contexts[device] : NULL;
}

// The real runtime keeps threads that wait for work which a healthy job never has.
static void wait_for_nothing(UNUSED void *argument) {
    pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    pthread_mutex_lock(&idle_lock);
    for (;;) {
        wait_on(&never, &idle_lock);
    }
}

static void open_device(struct context *context) {
    context->default_stream = new_stream(context->driver_device);
    stand_in_channel_set_collector(stand_in_advance);
    stand_in_truth_set_collector(stand_in_advance);
    start_thread("RT_RECYCLE", wait_for_nothing, NULL);
    stand_in_truth("device_open", "\"device\":%u,\"tid\":%u,\"time\":%" PRIu64, context->driver_device, thread_id(),
                   realtime_now());
    stand_in_truth_flush();
    MsprofNotifySetDevice(0, context->driver_device, true);
}

int rtGetDeviceCount(uint32_t *count) {
    pthread_once(&listed, list_visible_devices);
    *count = visible_count;
    return 0;
}

int rtSetDevice(int32_t device) {
    struct context *context = context_of(device);
    if (context == NULL) {
        return ERROR_NO_SUCH_DEVICE;
    }
    pthread_mutex_lock(&lock);
    if (context->default_stream == NULL) {
        open_device(context);
    }
    pthread_mutex_unlock(&lock);
    current = context;
    return 0;
}

int rtDeviceReset(int32_t device) {
    return context_of(device) != NULL ? 0 : ERROR_NO_SUCH_DEVICE;
}

int rtGetDevice(int32_t *device) {
    if (current == NULL) {
        return ERROR_NO_CONTEXT;
    }
    *device = current - contexts;
    return 0;
}

int rtGetVisibleDeviceIdByLogicDeviceId(int32_t device, int32_t *driver_device) {
    struct context *context = context_of(device);
    if (context == NULL) {
        return ERROR_NO_SUCH_DEVICE;
    }
    *driver_device = context->driver_device;
    return 0;
}

int rtGetPriCtxByDeviceId(int32_t device, void **primary) {
    struct context *context = context_of(device);
    if (context == NULL) {
        return ERROR_NO_SUCH_DEVICE;
    }
    *primary = context->default_stream != NULL ? context : NULL;
    return 0;
}

#if LAYERED
int rtsGetPrimaryCtxState(int32_t device, UNUSED uint32_t *flags, int32_t *active) {
    struct context *context = context_of(device);
    if (context == NULL) {
        return ERROR_NO_SUCH_DEVICE;
    }
    *active = context->default_stream != NULL;
    return 0;
}
#endif

int rtCtxGetCurrent(void **context) {
    *context = current;
    return current != NULL ? 0 : ERROR_NO_CONTEXT;
}

int rtCtxSetCurrent(void *context) {
    if (context == NULL) {
        return ERROR_PARAMETER;
    }
    current = context;
    return 0;
}

int rtDeviceSynchronize(void) {
    uint64_t begin = raw_now();
    int result = wait_for_device(end_of_all_streams, NULL);
    report_call(CALL_DEVICE_SYNCHRONIZE, begin);
    return result;
}

struct stream *stand_in_resolve_stream(struct stream *stream) {
    return stream != NULL || current == NULL ? stream : current->default_stream;
}

int rtStreamCreate(struct stream **stream, UNUSED int32_t priority) {
    if (current == NULL) {
        return ERROR_NO_CONTEXT;
    }
    *stream = new_stream(current->driver_device);
    return 0;
}

// A stream stays in the schedule, as it may still hold tasks.
int rtStreamDestroy(UNUSED struct stream *stream) {
    return 0;
}

int rtGetStreamId(struct stream *stream, int32_t *id) {
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL) {
        return ERROR_NO_CONTEXT;
    }
    *id = stream->id;
    return 0;
}

int rtStreamSynchronize(struct stream *stream) {
    uint64_t begin = raw_now();
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL) {
        return ERROR_NO_CONTEXT;
    }
    int result = wait_for_device(end_of_stream, stream);
    report_call(CALL_STREAM_SYNCHRONIZE, begin);
    return result;
}
