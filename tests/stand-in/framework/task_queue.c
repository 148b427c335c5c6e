// torch_npu's task queue: callers enqueue, and acl_thread calls CANN. With TASK_QUEUE_ENABLE=0 the caller does both.
#include "abi/acl.h"
#include "abi/torch.h"
#include "common/truth.h"

#define CAPACITY 4096

struct entry {
    struct cxx_function function;
    struct origin origin;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t entry_added = PTHREAD_COND_INITIALIZER;
static pthread_cond_t queue_emptied = PTHREAD_COND_INITIALIZER;
static struct entry entries[CAPACITY];
static uint64_t added_count;
static uint64_t finished_count;
static bool enabled;
static int32_t queue_device;

static void require_success(int result) {
    if (result != 0) {
        die("a call to CANN failed with error %d", result);
    }
}

static void consume(UNUSED void *argument) {
    require_success(aclrtSetDevice(queue_device));
    pthread_mutex_lock(&lock);
    for (;;) {
        while (finished_count == added_count) {
            pthread_cond_broadcast(&queue_emptied);
            wait_on(&entry_added, &lock);
        }
        const struct entry *entry = &entries[finished_count % CAPACITY];
        pthread_mutex_unlock(&lock);
        *stand_in_origin() = entry->origin;
        require_success(entry->function.invoke(&entry->function));
        pthread_mutex_lock(&lock);
        finished_count++;
    }
}

void stand_in_start_queue(int32_t device) {
    queue_device = device;
    enabled = setting("TASK_QUEUE_ENABLE", 1) != 0;
    if (enabled) {
        start_thread("acl_thread", consume, NULL);
    }
}

void stand_in_enqueue(const struct cxx_function *function) {
    if (!enabled) {
        require_success(function->invoke(function));
        return;
    }
    pthread_mutex_lock(&lock);
    while (added_count - finished_count == CAPACITY) {
        wait_on(&queue_emptied, &lock);
    }
    entries[added_count++ % CAPACITY] = (struct entry){*function, *stand_in_origin()};
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&entry_added);
}

void stand_in_drain_queue(void) {
    pthread_mutex_lock(&lock);
    while (finished_count != added_count) {
        wait_on(&queue_emptied, &lock);
    }
    pthread_mutex_unlock(&lock);
}

static void run_later(void *function) {
    stand_in_enqueue(function);
}

// Does not wait for the queue, so it suits only functions that launch nothing.
static void run_now(void *argument) {
    const struct cxx_function *function = argument;
    require_success(function->invoke(function));
}

void run_op_api_v2(const struct cxx_string *name, const struct cxx_function *function, bool synchronous) {
    stand_in_recorded_call(SCOPE_OPERATOR, name->data, synchronous ? run_now : run_later, (void *)function);
}

void run_op_api_v3(const struct cxx_string *name, const struct cxx_function *function, bool synchronous,
                   UNUSED struct npu_stream *stream) {
    stand_in_recorded_call(SCOPE_OPERATOR, name->data, synchronous ? run_now : run_later, (void *)function);
}

bool npu_synchronize_device(UNUSED bool check_error) {
    stand_in_drain_queue();
    require_success(aclrtSynchronizeDeviceWithTimeout(-1));
    return true;
}

static void restore_device(UNUSED int32_t device) {}

// From torch_npu 2.8 on, the next two functions never return: they end with a jump to a device guard's virtual method.
static void (*volatile guard_method)(int32_t) = restore_device;

void npu_stream_synchronize(const struct npu_stream *stream) {
    stand_in_drain_queue();
    require_success(aclrtSynchronizeStreamWithTimeout(stream->stream, -1));
    guard_method(queue_device);
}

void npu_graph_replay(struct npu_graph *graph) {
    stand_in_drain_queue();
    require_success(aclmdlRIExecuteAsync(graph->graph, graph->stream));
    guard_method(queue_device);
}
