// A convolutional network with a few transformer operators, named as CANN names their launches.
#include "trainer/model.h"

#define API(operation) "aclnn" #operation, aclnn##operation

// clang-format off
static const struct operator_kind forward_operators[] = {
    {API(Flatten), "aten::flatten", {{0}}},
    {API(Cast), "aten::_to_copy", {{"aclnnCast_CastAiCore_Cast", TASK_AIVEC, false}}},
    {API(Convolution), "aten::convolution",
     {{"aclnnConvolution_TransData_TransData", TASK_AIVEC, false},
      {"aclnnConvolution_Conv2d_Conv2D", TASK_AICORE, false},
      {"aclnnConvolution_TransData_TransData", TASK_AIVEC, false}}},
    {API(Relu), "aten::relu", {{"aclnnRelu_Relu_Relu", TASK_AIVEC, false}}},
    {API(MaxPool2dWithMask), "aten::max_pool2d_with_indices",
     {{"aclnnMaxPool2dWithMask_MaxPoolWithArgmaxV1AiCore_MaxPoolWithArgmaxV1", TASK_AIVEC, false}}},
    {API(RmsNorm), "npu::npu_rms_norm", {{"RmsNorm", TASK_AIVEC, false}}},
    {API(AdaptiveAvgPool2d), "aten::_adaptive_avg_pool2d",
     {{"aclnnAdaptiveAvgPool2d_AdaptiveAvgPool2dAiCore_AdaptiveAvgPool2d", TASK_MIX_AIV, false}}},
    {API(DropoutGenMaskV2), "npu::dropout_gen_mask",
     {{"aclnnDropoutGenMaskV2_StatelessDropOutGenMaskAiCpu_StatelessDropOutGenMask", TASK_AICPU, false}}},
    {API(DropoutDoMask), "npu::dropout_do_mask",
     {{"aclnnDropoutDoMask_DropoutDoMask_DropOutDoMask", TASK_AIVEC, false}}},
    {API(Addmm), "aten::addmm", {{"aclnnAddmm_MatMulCommon_MatMulV2", TASK_AICORE, false}}},
    {API(SwiGlu), "npu::npu_swiglu", {{"SwiGlu", TASK_AIVEC, false}}},
    {API(Add), "aten::add", {{"aclnnAdd_AddAiCore_Add", TASK_AIVEC, false}}},
    {API(LogSoftmax), "aten::_log_softmax", {{"aclnnLogSoftmax_LogSoftmaxAiCore_LogSoftmaxV2", TASK_AIVEC, false}}},
    {API(NLLLoss), "aten::nll_loss_forward",
     {{"MemSet", TASK_AIVEC, true}, {"aclnnNLLLoss_NLLLossAiCore_NLLLoss", TASK_MIX_AIV, false}}},
};

static const struct operator_kind backward_operators[] = {
    {API(Expand), "SumBackward0", {{0}}},
    {API(NLLLossBackward), "NllLossBackward0",
     {{"aclnnNLLLossBackward_NLLLossGradAiCore_NLLLossGrad", TASK_AIVEC, false}}},
    {API(LogSoftmaxBackward), "LogSoftmaxBackward0",
     {{"aclnnLogSoftmaxBackward_LogSoftmaxGrad_LogSoftmaxGrad", TASK_AIVEC, false}}},
    {API(Mm), "AddmmBackward0", {{"aclnnMm_MatMulCommon_MatMulV2", TASK_AICORE, false}}},
    {API(Mm), "MmBackward0", {{"aclnnMm_MatMulV3Common_MatMulV3", TASK_MIX_AIC, false}}},
    {API(ReduceSum), "ExpandBackward0",
     {{"MemSet", TASK_AIVEC, true}, {"aclnnReduceSum_ReduceSumOpAiCore_ReduceSum", TASK_MIX_AIV, false}}},
    {API(ThresholdBackward), "ReluBackward0", {{"aclnnThresholdBackward_ReluGradAiCore_ReluGrad", TASK_AIVEC, false}}},
    {API(AdaptiveAvgPool2dBackward), "AdaptiveAvgPool2DBackward0",
     {{"aclnnAdaptiveAvgPool2dBackward_AdaptiveAvgPool2dGradAiCore_AdaptiveAvgPool2dGrad", TASK_AIVEC, false}}},
    {API(MaxPool2dWithMaskBackward), "MaxPool2DWithIndicesBackward0",
     {{"aclnnMaxPool2dWithMaskBackward_MaxPoolGradWithArgmaxV1AiCore_MaxPoolGradWithArgmaxV1", TASK_AIVEC, false}}},
    {API(ConvolutionBackward), "ConvolutionBackward0",
     {{"aclnnConvolutionBackward_TransData_TransData", TASK_AIVEC, false},
      {"aclnnConvolutionBackward_Conv2dBackpropInput_Conv2DBackpropInput", TASK_AICORE, false},
      {"aclnnConvolutionBackward_Conv2dBackpropFilter_Conv2DBackpropFilter", TASK_AICORE, false}}},
    {API(Muls), "MulBackward1", {{"aclnnMuls_MulAiCore_Mul", TASK_AIVEC, false}}},
    {API(InplaceCopy), "torch::autograd::AccumulateGrad",
     {{"aclnnInplaceCopy_TensorMoveAiCore_TensorMove", TASK_AIVEC, false}}},
};

static const struct operator_kind update_operators[] = {
    {API(Flatten), "aten::flatten", {{0}}},
    {API(ForeachMulScalarV2), "aten::_foreach_mul_",
     {{"aclnnForeachMulScalarV2_ForeachMulScalar_ForeachMulScalar", TASK_AIVEC, false}}},
    {API(ForeachLerpScalar), "aten::_foreach_lerp_",
     {{"aclnnForeachLerpScalar_ForeachLerpScalar_ForeachLerpScalar", TASK_AIVEC, false}}},
    {API(ForeachAddcmulScalarV2), "aten::_foreach_addcmul_",
     {{"aclnnForeachAddcmulScalarV2_ForeachAddcmulScalar_ForeachAddcmulScalar", TASK_AIVEC, false}}},
    {API(ForeachSqrt), "aten::_foreach_sqrt", {{"aclnnForeachSqrt_ForeachSqrt_ForeachSqrt", TASK_AIVEC, false}}},
    {API(ForeachDivScalarList), "aten::_foreach_div_",
     {{"aclnnForeachDivScalarList_ForeachDivScalarList_ForeachDivScalarList", TASK_AIVEC, false}}},
    {API(ForeachAddScalarV2), "aten::_foreach_add_",
     {{"aclnnForeachAddScalarV2_ForeachAddScalar_ForeachAddScalar", TASK_AIVEC, false}}},
    {API(InplaceAddcdiv), "aten::addcdiv_",
     {{"aclnnInplaceAddcdiv_CastAiCore_Cast", TASK_AIVEC, false},
      {"aclnnInplaceAddcdiv_AddcdivAiCore_Addcdiv", TASK_AIVEC, false}}},
    {API(InplaceAdd), "aten::add_", {{"aclnnInplaceAdd_AxpyAiCore_Axpy", TASK_AIVEC, false}}},
};
// clang-format on

const struct phase forward_phase = {forward_operators, COUNT_OF(forward_operators)};
const struct phase backward_phase = {backward_operators, COUNT_OF(backward_operators)};
const struct phase update_phase = {update_operators, COUNT_OF(update_operators)};
