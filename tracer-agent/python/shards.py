"""Where each stack keeps this rank's part of a parameter's master weight, reduced gradient and optimizer state."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any, Iterator, NamedTuple

from .statistics import torch

NOTHING: Any = MappingProxyType({})


class Shard(NamedTuple):
    # The model's, if it is known. Otherwise the optimizer's.
    parameter: Any
    master: Any
    gradient: Any
    state: Any = NOTHING
    group: Any = NOTHING


# Megatron's lists of the model's parameters, each with the lists of their masters that it may have.
MEGATRON_GROUPS = [
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
]


def is_engine(updater: Any) -> bool:
    return hasattr(type(updater), "_take_model_step")


def megatron_members(updater: Any) -> list[Any]:
    members = getattr(updater, "chained_optimizers", [updater])
    return [it for it in members if hasattr(it, "get_main_grads_for_grad_norm") and it.optimizer is not None]


def megatron_masters(member: Any) -> Iterator[tuple[Any, Any]]:
    """Each with the model's parameter."""
    for models, masters in MEGATRON_GROUPS:
        for model_group, master_group in zip(getattr(member, models, []), getattr(member, masters, [])):
            yield from zip(master_group, model_group)


def gradient_of(master: Any, parameter: Any) -> Any:
    places = [(master, "decoupled_grad"), (master, "grad"), (parameter, "main_grad"), (parameter, "grad")]
    return next((it for it in (getattr(*place, None) for place in places) if it is not None), None)


def torch_shards(optimizer: Any, owners: dict[int, Any]) -> Iterator[Shard]:
    """`owners` has the model's parameters, by the ids of their masters."""
    for group in optimizer.param_groups:
        for master in group["params"]:
            parameter = owners.get(id(master), master)
            yield Shard(parameter, master, gradient_of(master, parameter), optimizer.state.get(master) or {}, group)


def part_of(parameter: Any, gradient: Any, flat: Any, span: tuple[int, int], optimizer: Any, group: int) -> Shard:
    """The parameter's elements lie in a flat partition, and so do those of its state."""

    def own(whole: Any) -> Any:
        is_flat = isinstance(whole, torch.Tensor) and whole.shape == flat.shape and whole.numel() >= sum(span)
        return whole.detach().narrow(0, *span) if is_flat else whole

    state = {key: own(value) for key, value in (optimizer.state.get(flat) or {}).items()}
    return Shard(parameter, own(flat), gradient, state, optimizer.param_groups[group])


def zero3_shards(zero: Any) -> Iterator[Shard]:
    for at, parameters in enumerate(zero.fp16_groups):
        flat, start = zero.fp32_partitioned_groups_flat[at], 0
        gradients = zero.averaged_gradients.get(at)
        for nth, parameter in enumerate(parameters):
            # The last rank's part is padded.
            length = parameter.partition_numel()
            rank = torch.distributed.get_rank(parameter.ds_process_group)
            own = max(min(length, parameter.ds_numel - rank * length), 0)
            if gradients:
                gradient = gradients[nth].reshape(-1)[:own]
            else:
                gradient = flat.grad[start : start + own] if flat.grad is not None else None
            yield part_of(parameter, gradient, flat, (start, own), zero.optimizer, zero.sub_group_to_group_id[at])
            start += length


def zero2_shards(zero: Any, groups: Any, flats: Any) -> Iterator[Shard]:
    """Also those of ZeRO-1."""
    for at, (parameters, flat) in enumerate(zip(groups, flats)):
        for parameter in parameters:
            fragment = parameter._hp_mapping
            if fragment is None:
                continue
            address, within = fragment.hp_fragment_address, fragment.lp_fragment_address
            gradients = (fragment.offload_gradient_dict if fragment.use_offload else fragment.gradient_dict).get(at)
            gradient = gradients[parameter._index_in_param_group] if gradients else None
            if gradient is not None and gradient.numel() > address.numel:
                gradient = gradient.reshape(-1).narrow(0, within.start, within.numel)
            yield part_of(parameter, gradient, flat, (address.start, address.numel), zero.optimizer, at)


def flat_shards(wrapper: Any) -> Iterator[Shard]:
    """With no ZeRO, in half precision."""
    for at, (parameters, flat) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups_flat)):
        start = 0
        for parameter in parameters:
            yield part_of(parameter, parameter.grad, flat, (start, parameter.numel()), wrapper.optimizer, at)
            start += parameter.numel()


def engine_shards(engine: Any) -> Iterator[Shard]:
    """Their gradients still have the loss scale."""
    wrapper = engine.optimizer
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return zero3_shards(wrapper)
    if hasattr(wrapper, "single_partition_of_fp32_groups"):
        return zero2_shards(wrapper, wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups)
    if hasattr(wrapper, "fp32_groups_flat_partition"):
        return zero2_shards(wrapper, wrapper.bf16_groups, wrapper.fp32_groups_flat_partition)
    if hasattr(wrapper, "fp32_groups_flat"):
        return flat_shards(wrapper)
    pairs = zip(getattr(wrapper, "fp32_groups", []), getattr(wrapper, "fp16_groups", []))
    owners = {id(master): parameter for masters, parameters in pairs for master, parameter in zip(masters, parameters)}
    return torch_shards(getattr(wrapper, "optimizer", wrapper), owners)
