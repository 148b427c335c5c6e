// Custom kernels, fused operators and groups, as Triton, libnnopbase and ProcessGroupHCCL issue them.
#include "trainer/custom.h"

#include "abi/hccl.h"
#include "abi/operators.h"
#include "abi/torch.h"
#include "common/truth.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRITON_KERNEL "triton_poi_fused_add_0"
#define CUSTOM_OPERATOR "aclnnUnique"
#define FUSED_OPERATOR "aclnnMatmulAllReduce"

static bool has_custom_kernels;
static bool has_groups;
static struct npu_stream compute_stream;
static struct hccl_handle *fused_handle;

void prepare_custom_work(struct stream *compute) {
    compute_stream.stream = compute;
    has_custom_kernels = setting("STAND_IN_CUSTOM_KERNELS", 0);
    has_groups = setting("STAND_IN_GROUPS", 0);
    if (setting("STAND_IN_FUSED", 0)) {
        const char *run = getenv("TORCHELASTIC_RUN_ID");
        struct hccl_root_info root = {0};
        snprintf(root.name, sizeof root.name, "fused_%ld_%" PRIu64, setting("MASTER_PORT", 29500),
                 run != NULL ? hash_text(0, run, strlen(run)) : 0);
        if (HcclCommInitRootInfo(setting("WORLD_SIZE", 1), &root, setting("RANK", 0), &fused_handle) != 0) {
            die("cannot join communicator %s", root.name);
        }
    }
}

static void enqueue_named(const char *text, int (*invoke)(const struct cxx_function *)) {
    struct cxx_string name;
    set_string(&name, text);
    run_op_api_v2(&name, &(struct cxx_function){.invoke = invoke}, false);
}

static int launch_triton_kernel(UNUSED const struct cxx_function *function) {
    static struct kernel_function kernel = {.name = TRITON_KERNEL, .symbol = TRITON_KERNEL, .type = TASK_AIVEC};
    stand_in_origin()->operator_name = TRITON_KERNEL;
    return stand_in_launch_directly(&kernel, 30 * MICROSECOND, compute_stream.stream);
}

static int run_custom_operator(UNUSED const struct cxx_function *function) {
    static struct kernel_function kernel = {.name = CUSTOM_OPERATOR "_UniqueAiCpu_Unique", .type = TASK_AICPU};
    static struct executor executor = {
        .launch_count = 1,
        .launches = {{&kernel, {.duration = 10 * MICROSECOND}, .has_no_handle = true}},
        .reusable = true,
    };
    stand_in_origin()->operator_name = CUSTOM_OPERATOR;
    return stand_in_run_generated(&executor, compute_stream.stream);
}

void issue_custom_kernels(long count, bool with_operator) {
    for (long index = 0; has_custom_kernels && index < count; index++) {
        enqueue_named(TRITON_KERNEL, launch_triton_kernel);
    }
    if (has_custom_kernels && with_operator) {
        enqueue_named(CUSTOM_OPERATOR, run_custom_operator);
    }
}

static uint64_t meet_other_ranks(uint64_t start) {
    return stand_in_meet(fused_handle, start);
}

static int run_fused_operator(UNUSED const struct cxx_function *function) {
    static struct kernel_function kernel = {.name = "MatmulAllReduce", .type = TASK_MIX_AIC};
    static struct kernel_function server = {.name = "MatmulAllReduceMc2AicpuKernel", .type = TASK_AICPU};
    static struct executor executor = {
        .launch_count = 2,
        .launches = {{&kernel, {.duration = 2 * MILLISECOND, .meet = meet_other_ranks}, .has_no_handle = false},
                     {&server, {.serves_fused = true}, .has_no_handle = true}},
        .reusable = true,
    };
    stand_in_origin()->operator_name = FUSED_OPERATOR;
    return stand_in_run_generated(&executor, compute_stream.stream);
}

void issue_fused_operator(void) {
    if (fused_handle != NULL) {
        enqueue_named(FUSED_OPERATOR, run_fused_operator);
    }
}

static int call_group_edge(const struct cxx_function *function) {
    return function->captures[0] != NULL ? HcclGroupStart() : HcclGroupEnd();
}

static void enqueue_group_edge(bool is_start) {
    struct cxx_string name;
    set_string(&name, is_start ? "hcclGroupStart" : "hcclGroupEnd");
    struct cxx_function function = {.captures = {is_start ? &has_groups : NULL}, .invoke = call_group_edge};
    if (has_groups) {
        run_op_api_v3(&name, &function, false, &compute_stream);
    }
}

void start_group(void) {
    enqueue_group_edge(true);
}

void end_group(void) {
    enqueue_group_edge(false);
}

void leave_custom_work(void) {
    if (fused_handle != NULL) {
        HcclCommDestroy(fused_handle);
    }
}
