// Issues the planned work through the torch libraries.
//
// Every launch folds the batch into one word of device memory. The host can compute the same, so a launch that is
// lost, repeated or run on damaged data shows in the result.
#include "trainer/step.h"

#include "abi/acl.h"
#include "abi/mstx.h"
#include "common/truth.h"
#include "trainer/checks.h"
#include "trainer/custom.h"
#include "trainer/distributed.h"
#include "trainer/hang.h"
#include "trainer/options.h"
#include "trainer/ranges.h"

#include <stdlib.h>

#define BATCH_WORDS 8192
#define WORKSPACE_SIZE (2 << 20)
// What Python does between an optimizer's last operator and the end of its range.
#define OPTIMIZER_EPILOGUE (100 * MICROSECOND)
#define OPTIMIZER_RANGE "Optimizer.step#AdamW.step"

static struct device_memory {
    uint64_t result;
    uint64_t batch[BATCH_WORDS];
} *device_memory;

static long rank;
static struct plan plan;
static struct npu_stream compute;
static uint64_t *host_batch;
static struct npu_graph *forward_graphs;
static size_t issued_all_reduces;
static uint64_t step_start;

static uint64_t fold(uint64_t result, uint64_t batch) {
    return (result ^ batch) * UINT64_C(0x9e3779b97f4a7c15) + (result >> 29);
}

static uint64_t batch_of(long step) {
    return (uint64_t)rank << 32 | (step + 1);
}

static void compute_kernel(void *data, UNUSED bool runs_again) {
    struct device_memory *memory = data;
    memory->result = fold(memory->result, memory->batch[0]);
}

static void enqueue(int (*invoke)(const struct cxx_function *)) {
    stand_in_enqueue(&(struct cxx_function){.invoke = invoke});
}

static int launch_operation(const struct cxx_function *function) {
    struct operation *operation = function->captures[0];
    return operation->kind->run(NULL, 0, &operation->executor, compute.stream);
}

static void issue_all_reduces_up_to(size_t count) {
    while (issued_all_reduces < count) {
        issue_all_reduce(&plan.all_reduces[issued_all_reduces++]);
    }
}

static void enqueue_operation(struct operation *operation) {
    struct cxx_string name;
    set_string(&name, operation->kind->api);
    run_op_api_v2(&name, &(struct cxx_function){.captures = {operation}, .invoke = launch_operation}, false);
}

static void run_operation(void *argument) {
    struct operation *operation = argument;
    host_work(operation->host_time);
    enqueue_operation(operation);
    issue_all_reduces_up_to(operation->all_reduces_due);
}

static void run_segment(const struct segment *segment) {
    for (struct operation *operation = segment->operations; operation < segment->operations + segment->count;
         operation++) {
        stand_in_recorded_call(SCOPE_OPERATOR, operation->kind->caller, run_operation, operation);
    }
}

static int copy_batch(UNUSED const struct cxx_function *function) {
    size_t size = sizeof device_memory->batch;
    return aclrtMemcpyAsync(device_memory->batch, size, host_batch, size, COPY_HOST_TO_DEVICE, compute.stream);
}

static void load_batch(void) {
    struct range range = open_range(LOADER_RANGE);
    host_work(plan.loader_time);
    stand_in_close_range(&range);
    enqueue(copy_batch);
}

static void log_marker(const char *name, uint64_t start) {
    stand_in_truth("marker", "\"name\":\"%s\",\"tid\":%u,\"start\":%" PRIu64 ",\"end\":%" PRIu64 ",\"step\":%" PRId64,
                   name, thread_id(), start, realtime_now(), stand_in_origin()->step);
}

static void mark_batch(void) {
    uint64_t start = realtime_now();
    mstxMarkA("batch ready", NULL);
    log_marker("batch ready", start);
}

// A range with a stream goes through the task queue, to keep its place among the kernels.
static struct {
    uint64_t id;
    uint64_t start;
} forward_marker;

static int start_forward_marker(UNUSED const struct cxx_function *function) {
    forward_marker.start = realtime_now();
    forward_marker.id = mstxRangeStartA("forward pass", compute.stream);
    return 0;
}

static int end_forward_marker(UNUSED const struct cxx_function *function) {
    mstxRangeEnd(forward_marker.id);
    log_marker("forward pass", forward_marker.start);
    return 0;
}

static void replay_forward(long batch) {
    npu_graph_replay(&forward_graphs[batch]);
    uint64_t host_time = 0;
    for (size_t index = 0; index < plan.forward[batch].count; index++) {
        host_time += plan.forward[batch].operations[index].host_time;
    }
    host_work(host_time);
}

static void run_forward(long step, long batch) {
    bool marked = options.markers && batch == 0;
    if (marked) {
        mark_batch();
        enqueue(start_forward_marker);
    }
    if (options.graph) {
        replay_forward(batch);
    } else {
        run_segment(&plan.forward[batch]);
    }
    if (marked) {
        enqueue(end_forward_marker);
    }
    if (rank == options.hang_rank && step == options.hang_at_step) {
        hang_forever();
    }
}

static void run_backward(const struct segment *segment) {
    struct backward_node *nodes = allocate(segment->count * sizeof *nodes);
    for (size_t index = 0; index < segment->count; index++) {
        struct operation *operation = &segment->operations[index];
        nodes[index] = (struct backward_node){operation->kind->caller, run_operation, operation};
    }
    struct cxx_vector roots = {nodes, nodes + segment->count, nodes + segment->count};
    struct cxx_vector none = {0};
    engine_execute(&plan, &roots, &none, false, false, true, &none);
    free(nodes);
}

static void finish_collectives(void) {
    issue_all_reduces_up_to(options.collectives);
    start_group();
    issue_other_collectives(plan.other_collective_duration);
    end_group();
    issue_fused_operator();
    wait_for_collectives();
}

static int stall_queue(UNUSED const struct cxx_function *function) {
    sleep_for(setting("STAND_IN_QUEUE_LAG_US", 0) * MICROSECOND);
    return 0;
}

// Closes the range whose end is the end of the step, and with it the start of the next.
static void end_step(long step, const struct range *range) {
    uint64_t end_min = realtime_now();
    uint64_t end = stand_in_close_range(range);
    stand_in_truth("step", "\"step\":%ld,\"start\":%" PRIu64 ",\"end_min\":%" PRIu64 ",\"end\":%" PRIu64, step,
                   step_start, end_min, end);
    step_start = end;
    stand_in_origin()->step = step + 1;
}

static void run_optimizer(const struct segment *segment) {
    struct range inner = options.nested_optimizer ? open_range(OPTIMIZER_RANGE) : (struct range){0};
    run_segment(segment);
    host_work(OPTIMIZER_EPILOGUE);
    if (options.nested_optimizer) {
        stand_in_close_range(&inner);
    }
}

static void train(long step) {
    for (long batch = 0; batch < options.accumulate; batch++) {
        load_batch();
        for (long optimizer = 0; batch == 0 && optimizer < options.optimizers; optimizer++) {
            struct range range = open_range("Optimizer.zero_grad#AdamW.zero_grad");
            host_work(20 * MICROSECOND);
            stand_in_close_range(&range);
        }
        run_forward(step, batch);
        issue_grid(plan.other_collective_duration);
        run_backward(&plan.backward[batch]);
    }
    finish_collectives();
    if (step % 2 == 1) {
        enqueue(stall_queue);
    }
    for (long optimizer = 0; optimizer < options.optimizers; optimizer++) {
        struct range range = open_range(OPTIMIZER_RANGE);
        run_optimizer(&plan.update[optimizer]);
        if (optimizer == options.optimizers - 1) {
            issue_custom_kernels(step % 3, false);
            end_step(step, &range);
            issue_custom_kernels(step % 4, true);
        } else {
            stand_in_close_range(&range);
        }
    }
}

EXPORT __attribute__((noipa)) void serve_request(long step) {
    load_batch();
    run_forward(step, 0);
    finish_collectives();
    host_work(OPTIMIZER_EPILOGUE);
}

void run_step(long step) {
    issued_all_reduces = 0;
    host_batch[0] = batch_of(step);
    if (rank == 0 && options.stall_every != NEVER && (step + 1) % options.stall_every == 0) {
        host_work(5 * options.step_ms * MILLISECOND);
    }
    if (options.no_optimizer) {
        struct range range = open_range("serve");
        serve_request(step);
        end_step(step, &range);
    } else {
        train(step);
    }
}

uint64_t read_result(long step) {
    npu_stream_synchronize(&compute);
    uint64_t result;
    aclrtMemcpy(&result, sizeof result, &device_memory->result, sizeof result, COPY_DEVICE_TO_HOST);
    aclrtMemset(&device_memory->result, sizeof result, 0, sizeof result);
    uint64_t expected = 0;
    for (size_t launch = 0; launch < plan.launch_count; launch++) {
        expected = fold(expected, batch_of(step));
    }
    if (result != expected) {
        fail_check("step %ld computed %016" PRIx64 " and not %016" PRIx64, step, result, expected);
    }

    // A caching allocator seldom goes to the driver, but tests need an allocation in every step.
    void *workspace;
    if (aclrtMalloc(&workspace, WORKSPACE_SIZE, 0) == 0) {
        aclrtFree(workspace);
    }
    return result;
}

static void capture_forward_graphs(void) {
    forward_graphs = allocate(options.accumulate * sizeof *forward_graphs);
    for (long batch = 0; batch < options.accumulate; batch++) {
        aclmdlRICaptureBegin(compute.stream, 0);
        for (size_t index = 0; index < plan.forward[batch].count; index++) {
            enqueue_operation(&plan.forward[batch].operations[index]);
        }
        stand_in_drain_queue();
        aclmdlRICaptureEnd(compute.stream, &forward_graphs[batch].graph);
        forward_graphs[batch].stream = compute.stream;
    }
}

static void open_device(void) {
    uint32_t device_count;
    aclInit(NULL);
    aclrtGetDeviceCount(&device_count);
    int32_t device = setting("LOCAL_RANK", 0) % later(device_count, 1);
    if (aclrtSetDevice(device) != 0) {
        die("there is no device %d", device);
    }
    aclrtCreateStream(&compute.stream);
    if (aclrtMalloc((void **)&device_memory, sizeof *device_memory, 0) != 0 ||
        aclrtMallocHost((void **)&host_batch, sizeof device_memory->batch) != 0) {
        die("out of memory");
    }
    aclrtMemset(device_memory, sizeof *device_memory, 0, sizeof *device_memory);
    memset(host_batch, 0, sizeof device_memory->batch);
    stand_in_start_queue(device);
}

void prepare_training(long first_step) {
    rank = setting("RANK", 0);
    open_device();
    plan = make_plan(rank == options.slow_rank, compute_kernel, device_memory);
    if (options.graph) {
        capture_forward_graphs();
    }
    join_process_groups(compute.stream, first_step);
    prepare_custom_work(compute.stream);
    stand_in_origin()->step = first_step;
    step_start = realtime_now();
}

void finish_training(void) {
    npu_synchronize_device(true);
    leave_custom_work();
    leave_process_groups();
    aclFinalize();
}
