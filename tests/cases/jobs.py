"""The jobs. One that takes `fault` can be run with its fault and without."""

from collections.abc import Callable, Sequence

from .program import Action, Compute, Copy, Exchange, Group, Job, Kernel, Pause, Replay, Work

NORM = Kernel("npu::rms_norm", "rms_norm_kernel", "aclnnRmsNorm_RmsNorm_RmsNorm", "AI_VECTOR_CORE")
PRODUCT = Kernel("aten::mm", "sm90_xmma_gemm_bf16bf16_bf16f32", "aclnnMatmul_MatMulCommon_MatMulV2")
ATTENTION = Kernel(
    "aten::scaled_dot_product_attention",
    "flash_fwd_kernel",
    "aclnnFlashAttentionScore_FlashAttentionScore_FlashAttentionScore",
    "MIX_AIC",
)
OPTIMIZER = Kernel(
    "aten::_fused_adamw_",
    "multi_tensor_apply_kernel",
    "aclnnApplyAdamWV2_ApplyAdamWV2_ApplyAdamWV2",
    "AI_VECTOR_CORE",
)
FUSED_PRODUCT = Kernel("npu::npu_mm_all_reduce_base", "", "MatmulAllReduce", "MIX_AIC")
CUSTOM_ALL_REDUCE = Kernel("_C_custom_ar::all_reduce", "cross_device_reduce_2stage<__nv_bfloat16, 4>", "")
UPDATE = Compute(OPTIMIZER, 2000)


def split(role: str, size: int, members: int, stride: int = 1) -> list[Group]:
    """Divides the ranks into groups whose members lie `stride` apart, in order of their first."""
    firsts = [rank for rank in range(size) if rank // stride % members == 0]
    ranks = [tuple(range(first, first + members * stride, stride)) for first in firsts]
    # Groups of one job differ in their shape or their first rank, so these names do too.
    return [Group(f"{members}{stride}{it[0]:02}", role, it) for it in ranks]


def own(groups: Sequence[Group], rank: int) -> Group:
    return next(group for group in groups if rank in group.ranks)


def one_forward_one_backward(
    pipe: Group, rank: int, batches: int, forward: Sequence[Action], backward: Sequence[Action]
) -> list[Action]:
    """A stage's part of a pipeline's step. In the steady part, one transfer sends one way and receives the other."""
    stage = pipe.ranks.index(rank)

    def transfer(first: int) -> list[Action]:
        is_there = 0 <= first < len(pipe.ranks) - 1
        return [Exchange("batchSendRecv", pipe, 400, pair=pipe.ranks[first : first + 2])] if is_there else []

    before, after = transfer(stage - 1), transfer(stage)
    ahead = len(pipe.ranks) - 1 - stage
    filling = [*before, *forward, *after] * ahead + before
    steady = [*forward, *after, *backward, *before] * (batches - ahead)
    return filling + steady + [*after, *backward, *before] * ahead


def layer(slowness: float = 1.0, tokens: int = 4096) -> list[Compute]:
    """5 ms at 4096 tokens. Attention grows with the square of their number."""
    length = tokens / 4096
    times = [(NORM, 200 * length), (PRODUCT, 1500 * length), (ATTENTION, 1800 * length**2), (PRODUCT, 1500 * length)]
    return [Compute(kernel, time * slowness, tokens) for kernel, time in times]


def slowness(is_slow: bool, factor: float = 1.3) -> float:
    return factor if is_slow else 1.0


def gradients(group: Group, layers: int = 4) -> Exchange:
    return Exchange("allReduce", group, 1500 * layers, layers * (64 << 20))


def data_parallel(size: int, work: Callable[[int, int], Sequence[Action]], steps: range = range(10, 16)) -> Job:
    [world] = split("dp", size, size)
    return Job(size, [world], lambda rank, step: [*work(rank, step), gradients(world), UPDATE], steps)


def pipeline(layers: Sequence[int]) -> Job:
    """Two copies of a pipeline, with so many layers in each stage."""
    size = 2 * len(layers)
    pipes, copies = split("pp", size, len(layers), 2), split("dp", size, 2)
    [world] = split("default_group", size, size)

    def program(rank: int, _: int) -> list[Action]:
        count = layers[rank // 2]
        batches = one_forward_one_backward(own(pipes, rank), rank, 8, layer() * count, layer(2) * count)
        return [*batches, gradients(own(copies, rank), count), Exchange("allReduce", world, 60, 1), UPDATE]

    return Job(size, [world, *pipes, *copies], program, range(10, 13))


def tensor_then_data(fault: bool, inside: Kernel | None = None) -> Job:
    tensors, copies = split("tp", 16, 4), split("dp", 16, 4, 4)

    def program(rank: int, _: int) -> list[Action]:
        exchange = Exchange("allReduce", own(tensors, rank), 350, inside=inside)
        block: list[Action] = [*layer(slowness(fault and rank == 6)), exchange]
        return [*block * 12, gradients(own(copies, rank)), UPDATE]

    return Job(16, [*tensors, *copies], program)


def healthy(_: bool) -> Job:
    return data_parallel(8, lambda rank, step: layer(1 + 0.004 * (rank % 4)) * 16)


def one_slow_device(fault: bool) -> Job:
    return data_parallel(4, lambda rank, step: layer(slowness(fault and rank == 2)) * 16)


def heavy_last_stage(fault: bool) -> Job:
    return pipeline([3, 3, 3, 7] if fault else [4, 4, 4, 4])


def fused_product(fault: bool) -> Job:
    [tensor] = split("tp", 8, 8)

    def program(rank: int, _: int) -> list[Action]:
        fused = Exchange("allReduce", tensor, 1700, inside=FUSED_PRODUCT)
        block: list[Action] = [*layer(slowness(fault and rank == 5, 1.5))[:3], fused]
        return [*block * 16, UPDATE, Exchange("allGather", tensor, 300, 1 << 20)]

    return Job(8, [tensor], program)


def uneven_sequences(fault: bool) -> Job:
    def work(rank: int, step: int) -> list[Compute]:
        lengths = [3072, 3328, 3584, 3840, 4096, 4352, 4608, 5888]
        if fault:
            return layer(tokens=lengths[(rank + 3 * step) % 8]) * 16
        mean = sum(it.time for length in lengths for it in layer(tokens=length)) / 8
        return layer(mean / sum(it.time for it in layer())) * 16

    return data_parallel(8, work, range(10, 18))


def roaming_collector(fault: bool) -> Job:
    def work(rank: int, step: int) -> list[Action]:
        pause = [Pause("GC", 20_000)] if fault and rank == 5 * step % 8 else []
        return [*pause, *layer() * 16]

    return data_parallel(8, work, range(10, 18))


def start_up(fault: bool) -> Job:
    def work(_: int, step: int) -> list[Action]:
        pause = [Pause("Runtime Triggered Module Loading", 400_000)] if fault and step == 0 else []
        return [*pause, *layer() * 16]

    return data_parallel(4, work, range(2))


def launched_early(fault: bool) -> Job:
    [tensor] = split("tp", 4, 4)
    block: list[Work] = [*([Copy(2000)] if fault else []), *layer()]
    return Job(4, [tensor], lambda rank, step: [Replay(block * 16), Exchange("allReduce", tensor, 500)])


def all_to_all(fault: bool) -> Job:
    [experts] = split("ep", 8, 8)

    def program(rank: int, _: int) -> list[Action]:
        exchange = Exchange("alltoallv", experts, 600)
        *attention, expert = layer(slowness(fault and rank == 3))
        block: list[Action] = [*attention, exchange, expert, exchange]
        return [*block * 12, UPDATE]

    return Job(8, [experts], program)


def one_slow_collective(fault: bool) -> Job:
    [tensor] = split("tp", 4, 4)
    actions: list[Action] = []
    for index in range(24):
        actions += [*layer(), Exchange("allReduce", tensor, 1e6 if fault and index == 17 else 300)]
    return Job(4, [tensor], lambda rank, step: actions)


def graph_replay(is_slow: bool, stalls: bool) -> Job:
    [tensor] = split("tp", 4, 4)

    def program(rank: int, step: int) -> list[Action]:
        block: list[Work] = [*layer(slowness(is_slow and rank == 1)), Exchange("allReduce", tensor, 300)]
        pause = [Pause("prepare_inputs", 150_000)] if stalls and (rank, step) == (1, 12) else []
        return [*pause, Replay(block * 12)]

    return Job(4, [tensor], program)
