//! What the names that training stacks give to their groups mean.

/// The use of a group that a name states.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Tensor,
    Pipeline,
    Data,
    Expert,
    Context,
    DataWithContext,
    /// The part of data parallelism that shards the parameters.
    Shards,
    ShardsWithContext,
    /// The part of data parallelism that copies the shards.
    Replicas,
}

impl Role {
    /// The name may be MindSpeed's or vLLM's, Megatron's description, or that of an axis of torch's device mesh.
    pub fn of(name: &str) -> Option<Self> {
        let role = match name.trim_start_matches("mesh_").to_ascii_lowercase().as_str() {
            "tp" | "tensor" | "tensor_model_parallel_group" => Self::Tensor,
            "pp" | "pipeline" | "pipeline_model_parallel_group" => Self::Pipeline,
            "dp" | "data" | "data_parallel_group" => Self::Data,
            "ep" | "exp" | "expert" | "expert_model_parallel_group" => Self::Expert,
            "cp" | "context" | "context_parallel_group" => Self::Context,
            "dp_cp" | "data_parallel_group_with_cp" => Self::DataWithContext,
            "dp_shard" | "shard" => Self::Shards,
            "dp_shard_cp" | "fsdp" => Self::ShardsWithContext,
            "dp_replicate" | "replicate" => Self::Replicas,
            _ => return None,
        };
        Some(role)
    }
}
