// aclnn operators: libopapi.so over libnnopbase.so.
//
// An operator's first phase plans the work into an executor; its second phase launches that.
#pragma once

#include "abi/runtime.h"

#define LAUNCHES_PER_OPERATOR 3

struct executor {
    size_t launch_count;
    struct planned_launch {
        struct kernel_function *function;
        struct kernel_arguments arguments;
        // By rtAicpuKernelLaunchExWithArgs.
        bool has_no_handle;
    } launches[LAUNCHES_PER_OPERATOR];
    // Otherwise running it frees it.
    bool reusable;
    bool throws;
};

typedef int operator_function(void *workspace, uint64_t size, struct executor *executor, struct stream *stream);

EXPORT void InitL2Phase2Context(const char *name,
                                struct executor *executor) __asm__("_Z19InitL2Phase2ContextPKcP13aclOpExecutor");
EXPORT operator_function CommonOpExecutorRun __asm__("_Z19CommonOpExecutorRunPvmP13aclOpExecutorS_");
// Runs a generated or custom operator, and is not told its name.
EXPORT int NnopbaseRunWithWorkspace(struct executor *executor, struct stream *stream, void *workspace, uint64_t size);

EXPORT int stand_in_launch_with_handle(struct planned_launch *planned, struct stream *stream);
// In libopapi.so: the second phase of such an operator, and a launch that passes through no operator.
EXPORT int stand_in_run_generated(struct executor *executor, struct stream *stream);
EXPORT int stand_in_launch_directly(struct kernel_function *function, uint64_t duration, struct stream *stream);

// An executor for one launch of the function, whose duration follows from its name.
EXPORT struct executor *stand_in_plan_kernel(struct kernel_function *function, void (*compute)(void *, bool),
                                             void *data);

// Defines the second phase of an operator. Given no executor, it launches one kernel that computes nothing.
#define DEFINE_OPERATOR(operation)                                                                                  \
    EXPORT int aclnn##operation(void *workspace, uint64_t size, struct executor *executor, struct stream *stream) { \
        static struct kernel_function kernel = {.name = KERNEL_NAME(operation), .type = TASK_AIVEC};                \
        if (executor == NULL) {                                                                                     \
            executor = stand_in_plan_kernel(&kernel, NULL, NULL);                                                   \
        }                                                                                                           \
        InitL2Phase2Context("aclnn" #operation, executor);                                                          \
        return CommonOpExecutorRun(workspace, size, executor, stream);                                              \
    }

#define KERNEL_NAME(operation) "aclnn" #operation "_" #operation "AiCore_" #operation

// The operators of libopapi.so. The others that real torch knows are generated from its wheel.
// clang-format off
#define OPERATORS(X) \
    X(AdaptiveAvgPool2d) X(AdaptiveAvgPool2dBackward) X(Add) X(Addmm) X(Cast) X(Convolution) X(ConvolutionBackward) \
    X(DropoutDoMask) X(DropoutGenMaskV2) X(Expand) X(Flatten) X(ForeachAddcmulScalarV2) X(ForeachAddScalarV2) \
    X(ForeachDivScalarList) X(ForeachLerpScalar) X(ForeachMulScalarV2) X(ForeachSqrt) X(ForeachZeroInplace) \
    X(InplaceAdd) X(InplaceAddcdiv) X(InplaceCopy) X(InplaceDivs) X(InplaceFillScalar) X(InplaceMuls) X(InplaceOne) \
    X(InplaceZero) X(Inverse) X(LogSoftmax) X(LogSoftmaxBackward) X(MaxPool2dWithMask) X(MaxPool2dWithMaskBackward) \
    X(Mm) X(MseLoss) X(MseLossBackward) X(Muls) X(NLLLoss) X(NLLLossBackward) X(ReduceSum) X(Relu) X(RmsNorm) \
    X(SwiGlu) X(ThresholdBackward)
// clang-format on

#define DECLARE_OPERATOR(operation) EXPORT operator_function aclnn##operation;
OPERATORS(DECLARE_OPERATOR)
