//! What a kernel's name says: the type of its operator, and whether it computes, communicates or does both.
//!
//! MSPTI names a kernel by its binary's symbol, such as `Axpy_233851a3…_high_performance_210000000`, which changes
//! with the data types and the tiling. The vendor's profiler names it by its launch, such as `aclnnAdd_AxpyAiCore_Axpy`.

use borsh::{BorshDeserialize, BorshSerialize};

use super::key;
use super::name::Name;
use super::slice::{Category, Slice};

/// What a kernel spends its time on.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Eq, PartialEq)]
pub enum Purpose {
    /// The kernel only computes.
    Computing,
    /// The kernel carries out a collective, which includes waiting for the other ranks.
    Communication,
    /// The kernel alternates between computing and communicating, in a way that cannot be seen from outside.
    Fused,
}

/// MSPTI's kernel type for a kernel that runs on the AI CPU.
pub const AI_CPU: &str = "KERNEL_AICPU";

const COLLECTIVE_PREFIXES: [&str; 3] = ["aiv_", "RunAicpu", "HcclLaunch"];
const COLLECTIVE_SUFFIXES: [&str; 2] = ["AicpuKernel", "AivKernel"];
/// The AI CPU kernel that moves a fused operator's data: its symbol, and the name of its launch.
const FUSED_SERVERS: [&str; 2] = ["RunAicpuKfc", "Mc2AicpuKernel"];
/// A type that names one of these collectives and a matrix product is fused.
/// Types are compared in lower case, because the vendor's spelling varies.
const FUSED_COLLECTIVES: [&str; 4] = ["allreduce", "allgather", "reducescatter", "alltoall"];
/// The fused types that have no matrix product in their name.
const OTHER_FUSED: [&str; 9] = [
    "moedistribute",
    "distributebarrier",
    "attentiontoffn",
    "ffntoattention",
    "dispatchffncombine",
    "dispatchgmmcombine",
    "moedispatchnormal",
    "moecombinenormal",
    "notifydispatch",
];
/// The hash in a symbol has at least this many hexadecimal digits.
const MIN_HASH_LENGTH: usize = 32;

impl Purpose {
    /// The purpose that a name shows. The name may be a symbol, a launch's name, a type or an operator's name.
    pub fn of_name(name: &str) -> Self {
        let op_type = type_in(name).to_ascii_lowercase();
        let type_has_any = |words: &[&str]| words.iter().any(|word| op_type.contains(word));
        if is_fused_server(name)
            || (op_type.contains("matmul") && type_has_any(&FUSED_COLLECTIVES))
            || type_has_any(&OTHER_FUSED)
        {
            Self::Fused
        } else if carries_collective(name) {
            Self::Communication
        } else {
            Self::Computing
        }
    }

    /// The purpose that [`Self::mark`] recorded on a kernel.
    pub fn of(kernel: &Slice) -> Self {
        match (kernel.arg(key::FUSED), kernel.arg(key::IN_COLLECTIVE)) {
            (Some(_), _) => Self::Fused,
            (_, Some(_)) => Self::Communication,
            _ => Self::Computing,
        }
    }

    /// Records the purpose in a kernel's arguments.
    pub fn mark(self, kernel: &mut Slice) {
        match self {
            Self::Computing => {}
            Self::Communication => kernel.set(key::IN_COLLECTIVE, true),
            Self::Fused => kernel.set(key::FUSED, true),
        }
    }
}

/// Whether a kernel or a collective moves the data of a fused operator.
pub fn is_fused_server(name: &str) -> bool {
    FUSED_SERVERS.iter().any(|server| name.contains(server))
}

/// Whether a kernel carries out a collective. A collective on the AI CPU or the vector cores also shows as a kernel.
pub fn carries_collective(name: &str) -> bool {
    COLLECTIVE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || COLLECTIVE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Splits the name of a launch into `(operator, type)`: `aclnnAdd_AxpyAiCore_Axpy` gives `aclnnAdd` and `Axpy`.
pub fn launch_parts(name: &str) -> Option<(&str, &str)> {
    if !name.starts_with("aclnn") {
        return None;
    }
    let (operator, _) = name.split_once('_')?;
    let (_, op_type) = name.rsplit_once('_')?;
    Some((operator, op_type))
}

/// The type at the start of a symbol, if the symbol has more than the type.
///
/// A symbol that was compiled at run time has its type in lower case, followed by a hash.
pub fn type_in_symbol(symbol: &str) -> Option<&str> {
    let (head, rest) = symbol.split_once('_')?;
    if head.starts_with(|first: char| first.is_ascii_uppercase()) {
        let is_identifier = symbol
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        // The vendor's profiler calls the kernel that clears an operator's output `Conv2D3_MemSet`.
        let is_symbol = is_identifier && rest != "MemSet";
        return (is_symbol && !carries_collective(symbol)).then_some(head);
    }
    let starts_with_hash = |text: &[u8]| {
        text.get(..MIN_HASH_LENGTH)
            .is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    let (type_length, _) = symbol
        .match_indices('_')
        .find(|(index, _)| starts_with_hash(&symbol.as_bytes()[index + 1..]))?;
    (type_length > 0).then(|| &symbol[..type_length])
}

/// The type in any name of a kernel. If the name shows no type, the whole name serves as one.
pub fn type_in(name: &str) -> &str {
    launch_parts(name)
        .map(|(_, op_type)| op_type)
        .or_else(|| type_in_symbol(name))
        .unwrap_or(name)
}

/// The type of a kernel's operator.
pub fn op_type(kernel: &Slice) -> &str {
    kernel
        .text(key::OP_TYPE)
        .map_or_else(|| type_in(&kernel.name), Name::as_str)
}

/// Gives a kernel of another profiler's capture the type and the purpose that its name shows.
pub fn describe_imported(slice: &mut Slice) {
    if slice.category != Category::Kernel {
        return;
    }
    if slice.arg(key::OP_TYPE).is_none()
        && let Some((_, launched_type)) = launch_parts(&slice.name)
    {
        slice.set(key::OP_TYPE, Name::new(launched_type));
    }
    let is_fused = |name: &str| Purpose::of_name(name) == Purpose::Fused;
    if is_fused(&slice.name) || is_fused(op_type(slice)) {
        slice.args.retain(|(name, _)| *name != key::IN_COLLECTIVE);
        Purpose::Fused.mark(slice);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_of_a_kernel_gives_its_type() {
        for (name, kind) in [
            (
                "Axpy_233851a3505389e43928a8bba133a74d_high_performance_210000000",
                "Axpy",
            ),
            ("MatMulV2_ND_ND_FP16_FP16_true_true_all_98513", "MatMulV2"),
            (
                "MemSet_0729d5111e5fce2e0b34175b6c29d410_high_performance__kernel0",
                "MemSet",
            ),
            (
                "te_transdata_0729d5111e5fce2e0b34175b6c29d4100729d5111e5fce2e__kernel0",
                "te_transdata",
            ),
            ("aclnnAdd_AxpyAiCore_Axpy", "Axpy"),
        ] {
            assert_eq!(type_in(name), kind);
        }
        for whole in [
            "RmsNorm",
            "triton_poi_fused_add_0",
            "_Z4mmadPhS0_",
            "Default/net_1/Add-op3",
            "Conv2D3_MemSet",
            "FP_BP Time 9",
            "_",
            "",
        ] {
            assert_eq!(type_in(whole), whole);
        }
    }

    #[test]
    fn kernels_that_wait_for_other_ranks_are_distinguished_from_those_that_compute() {
        let cases = [
            (
                Purpose::Communication,
                "aiv_allreduce_bfloat16_t aiv_all_gather_half RunAicpuRpcSrvLaunchV2_allreduce HcclLaunchAicpuKernel \
                 allgatherAivKernel",
            ),
            (
                Purpose::Fused,
                "MatmulAllReduce_0729d511_1 AllGatherMatmul AlltoAllvGroupedMatMul aclnnMatmulReduceScatterV2 \
                 MoeDistributeCombineV2_07_10000_mix_aiv RunAicpuKfcSrvLaunch AllGatherMatmulMc2AicpuKernel",
            ),
            (
                Purpose::Computing,
                "MatMulV3 ReduceAll GatherV2 MoeInitRouting aclnnMatmulAllReduce_CastAiCore_Cast",
            ),
        ];
        for (purpose, names) in cases {
            for name in names.split_whitespace() {
                assert_eq!(Purpose::of_name(name), purpose, "{name}");
            }
        }
    }
}
