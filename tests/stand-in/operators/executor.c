// libnnopbase.so: launches what an executor holds.
//
// A kernel's name is hashed when it first runs and never again, so a profiler loaded later cannot name its launches.
#include "abi/acl.h"
#include "abi/operators.h"
#include "common/exceptions.h"
#include "common/truth.h"

#include <stdlib.h>
#include <string.h>

#define BLOCKS 40
#define NAMED_OPERATOR_LIMIT 2048
#define FIRST_OPERATOR_TYPE 0x50000

// An operator's type number is named to the first profiler that sees it, and to no later one.
static uint32_t operator_type(const char *name) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const char *names[NAMED_OPERATOR_LIMIT];
    pthread_mutex_lock(&lock);
    uint32_t index = 0;
    while (index < NAMED_OPERATOR_LIMIT - 1 && names[index] != NULL && names[index] != name) {
        index++;
    }
    if (names[index] == NULL) {
        names[index] = name;
        MsprofRegTypeInfo(LEVEL_ACL, FIRST_OPERATOR_TYPE + index, name);
    }
    pthread_mutex_unlock(&lock);
    return FIRST_OPERATOR_TYPE + index;
}

int stand_in_launch_with_handle(struct planned_launch *planned, struct stream *stream) {
#if LAYERED
    return aclrtLaunchKernelWithHostArgs(planned->function, BLOCKS, stream, NULL, &planned->arguments,
                                         sizeof planned->arguments, NULL, 0);
#else
    return rtKernelLaunchWithHandleV2(planned->function, planned->function->tiling_key, BLOCKS, &planned->arguments,
                                      NULL, stream, NULL);
#endif
}

static int launch_without_handle(struct planned_launch *planned, struct stream *stream) {
    const char *underscore = strrchr(planned->function->name, '_');
    planned->arguments.data = planned->function;
    return rtAicpuKernelLaunchExWithArgs(0, underscore != NULL ? underscore + 1 : planned->function->name, 1,
                                         &planned->arguments, NULL, stream, 0);
}

static int launch(struct planned_launch *planned, struct stream *stream) {
    struct kernel_function *function = planned->function;
    if (function->cached_hash == 0) {
        function->cached_hash = MsprofGetHashId(function->name, strlen(function->name));
    }
    uint64_t begin = raw_now();
    int result =
        planned->has_no_handle ? launch_without_handle(planned, stream) : stand_in_launch_with_handle(planned, stream);
    if (stand_in_profiling(SWITCH_TASK_TIME)) {
        report_api(LEVEL_NODE, REPORT_NODE_LAUNCH, function->cached_hash, begin, raw_now());
    }
    return result;
}

// Inlined, as its real callers return by themselves and do not end in a jump.
__attribute__((always_inline)) static inline int run(struct executor *executor, struct stream *stream) {
    uint64_t begin = raw_now();
    int result = 0;
    for (size_t index = 0; index < executor->launch_count && result == 0; index++) {
        result = launch(&executor->launches[index], stream);
    }
    if (stand_in_profiling(SWITCH_ACL_API)) {
        report_api(LEVEL_ACL, operator_type(stand_in_origin()->operator_name), 0, begin, raw_now());
    }
    if (!executor->reusable) {
        free(executor);
    }
    return result;
}

void InitL2Phase2Context(const char *name, UNUSED struct executor *executor) {
    stand_in_origin()->operator_name = name;
}

int CommonOpExecutorRun(UNUSED void *workspace, UNUSED uint64_t size, struct executor *executor,
                        struct stream *stream) {
    if (executor->throws) {
        stand_in_throw();
    }
    return run(executor, stream);
}

EXPORT __attribute__((noinline)) int NnopbaseExecutorRunWithWorkspace(struct executor *executor, struct stream *stream,
                                                                      UNUSED void *workspace, UNUSED uint64_t size) {
    return run(executor, stream);
}

// As the real one, it ends in a jump.
int NnopbaseRunWithWorkspace(struct executor *executor, struct stream *stream, void *workspace, uint64_t size) {
    return NnopbaseExecutorRunWithWorkspace(executor, stream, workspace, size);
}

struct executor *stand_in_plan_kernel(struct kernel_function *function, void (*compute)(void *, bool), void *data) {
    uint64_t duration = 2 * MICROSECOND + hash_text(0, function->name, strlen(function->name)) % (60 * MICROSECOND);
    struct executor *executor = allocate(sizeof *executor);
    executor->launch_count = 1;
    executor->launches[0] = (struct planned_launch){
        .function = function, .arguments = {.duration = duration, .compute = compute, .data = data}};
    return executor;
}
