//! What a kernel's name says: the type of its operator, and whether it computes, communicates or does both.
//!
//! MSPTI names a kernel by its binary's symbol, such as `Axpy_233851a3…_high_performance_210000000`, which changes
//! with the data types and the tiling. The vendor's profiler names it by its launch, such as `aclnnAdd_AxpyAiCore_Axpy`.

use super::{Category, Name, Slice, key};

/// What a kernel spends its time on.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Purpose {
    Computing,
    /// It carries out a collective, and waits for the other ranks meanwhile.
    Communication,
    /// It computes and communicates in turns that cannot be seen from outside.
    Fused,
}

/// MSPTI's word for that core.
pub const AI_CPU: &str = "KERNEL_AICPU";

const COLLECTIVE_PREFIXES: [&str; 3] = ["aiv_", "RunAicpu", "HcclLaunch"];
const COLLECTIVE_SUFFIXES: [&str; 2] = ["AicpuKernel", "AivKernel"];
/// The AI CPU kernel that moves a fused operator's data: by its symbol, and by the name of its launch.
const FUSED_SERVERS: [&str; 2] = ["RunAicpuKfc", "Mc2AicpuKernel"];
/// A type that has one of these and a matrix product is fused. All are in lower case, as the vendor's spelling varies.
const EXCHANGES: [&str; 4] = ["allreduce", "allgather", "reducescatter", "alltoall"];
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
const SHORTEST_HASH: usize = 32;

impl Purpose {
    /// By a symbol, a launch's name, a type or an operator's name.
    pub fn of_name(name: &str) -> Self {
        let kind = type_in(name).to_ascii_lowercase();
        let has = |words: &[&str]| words.iter().any(|word| kind.contains(word));
        if FUSED_SERVERS.iter().any(|it| name.contains(it))
            || (kind.contains("matmul") && has(&EXCHANGES))
            || has(&OTHER_FUSED)
        {
            Self::Fused
        } else if carries_collective(name) {
            Self::Communication
        } else {
            Self::Computing
        }
    }

    pub fn of(kernel: &Slice) -> Self {
        match (kernel.arg(key::FUSED), kernel.arg(key::IN_COLLECTIVE)) {
            (Some(_), _) => Self::Fused,
            (_, Some(_)) => Self::Communication,
            _ => Self::Computing,
        }
    }

    pub fn mark(self, kernel: &mut Slice) {
        match self {
            Self::Computing => {}
            Self::Communication => kernel.set(key::IN_COLLECTIVE, true),
            Self::Fused => kernel.set(key::FUSED, true),
        }
    }
}

/// A collective that runs on the AI CPU or the vector cores also shows as a kernel.
pub fn carries_collective(name: &str) -> bool {
    COLLECTIVE_PREFIXES.iter().any(|it| name.starts_with(it))
        || COLLECTIVE_SUFFIXES.iter().any(|it| name.ends_with(it))
}

/// The operator and the type in the name of a launch.
pub fn launch_parts(name: &str) -> Option<(&str, &str)> {
    name.starts_with("aclnn")
        .then(|| Some((name.split_once('_')?.0, name.rsplit_once('_')?.1)))?
}

/// The type in a symbol, if it has more than that. A symbol that was compiled at run time has its type in lower case.
pub fn type_in_symbol(symbol: &str) -> Option<&str> {
    let (head, rest) = symbol.split_once('_')?;
    if head.starts_with(|first: char| first.is_ascii_uppercase()) {
        // The vendor's profiler calls the kernel that clears an operator's output `Conv2D3_MemSet`.
        let is_symbol = symbol.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_') && rest != "MemSet";
        return (is_symbol && !carries_collective(symbol)).then_some(head);
    }
    let is_hash = |text: &[u8]| {
        text.get(..SHORTEST_HASH)
            .is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit))
    };
    let (hash, _) = symbol
        .match_indices('_')
        .find(|(at, _)| is_hash(&symbol.as_bytes()[at + 1..]))?;
    Some(&symbol[..hash]).filter(|it| !it.is_empty())
}

/// The type in any name of a kernel. A name that shows none is a type of its own.
pub fn type_in(name: &str) -> &str {
    launch_parts(name)
        .map(|(_, kind)| kind)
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
        && let Some((_, kind)) = launch_parts(&slice.name)
    {
        slice.set(key::OP_TYPE, Name::new(kind));
    }
    if [&slice.name, op_type(slice)]
        .into_iter()
        .any(|it| Purpose::of_name(it) == Purpose::Fused)
    {
        slice.args.retain(|it| it.0 != key::IN_COLLECTIVE);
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
    fn kernels_that_wait_for_other_ranks_are_told_from_those_that_compute() {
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
            names
                .split_whitespace()
                .for_each(|name| assert_eq!(Purpose::of_name(name), purpose, "{name}"));
        }
    }
}
