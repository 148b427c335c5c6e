//! The kernels of a transformer, as the vendor's profiler names them.

use crate::schedule::Direction;

/// The number of tokens in the usual micro-batch.
pub const TOKENS: f64 = 4096.0;
/// The size of the usual micro-batch's activations.
pub const ACTIVATION_BYTES: f64 = TOKENS * 4096.0 * 2.0;

/// One place in the model at which a kernel runs.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Kernel {
    /// The name in the forward pass, and in the backward pass.
    names: [&'static str; 2],
    pub operator: &'static str,
    /// The shapes of its inputs, after the number of tokens.
    pub shapes: &'static str,
    /// Its part of a layer's computing.
    percent: u8,
}

const fn kernel(
    names: [&'static str; 2],
    operator: &'static str,
    shapes: &'static str,
    percent: u8,
) -> Kernel {
    Kernel {
        names,
        operator,
        shapes,
        percent,
    }
}

const PRODUCT: [&str; 2] = [
    "aclnnMatmul_MatMulCommon_MatMulV2",
    "aclnnMatmul_MatMulV3Common_MatMulV3",
];
const GROUPED_PRODUCT: [&str; 2] = [
    "aclnnGroupedMatmulV4_GroupedMatmul_GroupedMatmul",
    "aclnnGroupedMatmulAdd_GroupedMatmulAdd_GroupedMatmulAdd",
];

pub const NORM: Kernel = kernel(
    [
        "aclnnRmsNorm_RmsNorm_RmsNorm",
        "aclnnRmsNormGrad_RmsNormGrad_RmsNormGrad",
    ],
    "npu::npu_rms_norm",
    "4096;4096",
    4,
);
pub const QUERY_KEY_VALUE: Kernel = kernel(PRODUCT, "aten::matmul", "4096;6144,4096", 14);
pub const ATTENTION: Kernel = kernel(
    [
        "aclnnFlashAttentionScore_FlashAttentionScore_FlashAttentionScore",
        "aclnnFlashAttentionScoreGrad_FlashAttentionScoreGrad_FlashAttentionScoreGrad",
    ],
    "npu::npu_fusion_attention",
    "32,128",
    30,
);
pub const PROJECTION: Kernel = kernel(PRODUCT, "aten::matmul", "4096;4096,4096", 9);
pub const UP: Kernel = kernel(PRODUCT, "aten::matmul", "4096;12288,4096", 26);
pub const ACTIVATION: Kernel = kernel(
    [
        "aclnnSwiGlu_SwiGlu_SwiGlu",
        "aclnnSwiGluGrad_SwiGluGrad_SwiGluGrad",
    ],
    "npu::npu_swiglu",
    "12288",
    4,
);
pub const DOWN: Kernel = kernel(PRODUCT, "aten::matmul", "6144;4096,6144", 13);

pub const ROUTER: Kernel = kernel(
    [
        "aclnnMoeTokenPermute_MoeTokenPermute_MoeTokenPermute",
        "aclnnMoeTokenPermuteGrad_MoeTokenPermuteGrad_MoeTokenPermuteGrad",
    ],
    "npu::npu_moe_token_permute",
    "4096",
    3,
);
pub const EXPERT_UP: Kernel = kernel(
    GROUPED_PRODUCT,
    "npu::npu_grouped_matmul",
    "4096;4,4096,12288",
    24,
);
pub const EXPERT_DOWN: Kernel = kernel(GROUPED_PRODUCT, "npu::npu_grouped_matmul", "6144;4,6144,4096", 12);

pub const EMBEDDING: Kernel = kernel(
    [
        "aclnnEmbedding_GatherV2AiCore_GatherV2",
        "aclnnEmbeddingDenseBackward_EmbeddingDenseGrad_EmbeddingDenseGrad",
    ],
    "aten::embedding",
    "1;151936,4096",
    1,
);
pub const LOGITS: Kernel = kernel(PRODUCT, "aten::matmul", "4096;151936,4096", 80);
pub const CROSS_ENTROPY: Kernel = kernel(
    [
        "aclnnLogSoftmax_LogSoftmaxAiCore_LogSoftmaxV2",
        "aclnnLogSoftmaxBackward_LogSoftmaxGradAiCore_LogSoftmaxGrad",
    ],
    "aten::log_softmax",
    "151936",
    20,
);

pub const GRADIENT_NORM: Kernel = kernel(["aclnnNorm_LpNormV2AiCore_LpNormV2"; 2], "aten::norm", "12288", 2);
pub const OPTIMIZER: Kernel = kernel(
    ["aclnnApplyAdamWV2_ApplyAdamWV2_ApplyAdamWV2"; 2],
    "npu::npu_apply_adam_w",
    "12288",
    10,
);
pub const UNKNOWN_EXCHANGE: Kernel = kernel(["two_stage_sum_bf16"; 2], "custom::two_stage_sum", "4096", 0);

impl Kernel {
    pub fn name(&self, direction: Direction) -> &'static str {
        self.names[direction as usize]
    }

    /// Its time, in units of one layer's forward pass.
    pub fn cost(&self, direction: Direction) -> f64 {
        let forward = f64::from(self.percent) / 100.0;
        match direction {
            Direction::Forward => forward,
            Direction::Backward => 2.0 * forward,
        }
    }

    /// This matrix product, fused with the all-reduce after it.
    pub fn fused(self, is_known: bool) -> Self {
        let (name, operator) = if is_known {
            (
                "aclnnMatmulAllReduce_MatmulAllReduce_MatmulAllReduce",
                "npu::npu_mm_all_reduce_base",
            )
        } else {
            ("tiled_linear_kernel", "custom::tiled_linear")
        };
        Self {
            names: [name; 2],
            operator,
            ..self
        }
    }
}
