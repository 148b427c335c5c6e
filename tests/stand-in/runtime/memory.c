// Device memory, which is host memory, and copies.
#include "common/truth.h"
#include "runtime/reports.h"

#include <stdlib.h>
#include <string.h>

#define ALIGNMENT 512
#define DEVICE_MEMORY (UINT64_C(32) << 30)
#define BYTES_PER_NANOSECOND 20

struct copy_task {
    struct task task;
    void *to;
    const void *from;
    uint64_t size;
};

static int allocate_aligned(void **memory, uint64_t size) {
    return size <= DEVICE_MEMORY && posix_memalign(memory, ALIGNMENT, size) == 0 ? 0 : ERROR_OUT_OF_MEMORY;
}

int rtMalloc(void **memory, uint64_t size, UNUSED uint32_t type, UNUSED uint16_t module) {
    uint64_t begin = raw_now();
    int result = allocate_aligned(memory, size);
    report_call(CALL_ALLOCATE, begin);
    return result;
}

int rtFree(void *memory) {
    uint64_t begin = raw_now();
    free(memory);
    report_call(CALL_FREE, begin);
    return 0;
}

int rtMallocHost(void **memory, uint64_t size, UNUSED uint16_t module) {
    return allocate_aligned(memory, size);
}

int rtFreeHost(void *memory) {
    free(memory);
    return 0;
}

int rtMemGetInfo(size_t *available, size_t *total) {
    *available = DEVICE_MEMORY;
    *total = DEVICE_MEMORY;
    return 0;
}

int rtMemset(void *memory, uint64_t capacity, uint32_t value, uint64_t size) {
    if (size > capacity) {
        return ERROR_PARAMETER;
    }
    memset(memory, value, size);
    return 0;
}

static void log_copy(const char *api, uint64_t size, int kind, uint64_t begin, uint64_t end) {
    if (stand_in_truth_wanted()) {
        uint64_t offset = realtime_offset();
        stand_in_truth("copy",
                       "\"api\":\"%s\",\"bytes\":%" PRIu64 ",\"kind\":%d,\"tid\":%u,\"start\":%" PRIu64
                       ",\"end\":%" PRIu64 ",\"step\":%s",
                       api, size, kind, thread_id(), begin + offset, end + offset,
                       stand_in_json_number(stand_in_origin()->step).text);
    }
}

int rtMemcpy(void *to, uint64_t capacity, const void *from, uint64_t size, int kind) {
    uint64_t begin = raw_now();
    if (size > capacity) {
        return ERROR_PARAMETER;
    }
    memmove(to, from, size);
    log_copy("aclrtMemcpy", size, kind, begin, report_call(CALL_COPY, begin));
    return 0;
}

static bool settle_copy(struct task *task) {
    const struct copy_task *copy = (struct copy_task *)task;
    memmove(copy->to, copy->from, copy->size);
    task->end = task->start + MICROSECOND + copy->size / BYTES_PER_NANOSECOND;
    return true;
}

int rtMemcpyAsync(void *to, uint64_t capacity, const void *from, uint64_t size, int kind, struct stream *stream) {
    uint64_t begin = raw_now();
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL || size > capacity) {
        return ERROR_PARAMETER;
    }
    struct copy_task *copy = allocate(sizeof *copy);
    *copy = (struct copy_task){.task.settle = settle_copy, .to = to, .from = from, .size = size};
    stand_in_announce_task(&copy->task, stream, TASK_COPY, 0);
    stand_in_submit_task(&copy->task, stream);
    log_copy("aclrtMemcpyAsync", size, kind, begin, report_call(CALL_COPY_ASYNC, begin));
    return 0;
}
