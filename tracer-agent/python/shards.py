"""Where each framework keeps this rank's part of a parameter's master weight, reduced gradient and optimizer state."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any, Iterator, NamedTuple

from .statistics import torch

EMPTY: Any = MappingProxyType({})

# The attributes of a Megatron optimizer that may hold the model's parameters, each with that of their masters.
MEGATRON_GROUPS = [
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
]


class Shard(NamedTuple):
    """This rank's part of one parameter."""

    # The model's parameter, if it is known. Otherwise it is the optimizer's.
    parameter: Any
    # The weight that the optimizer updates.
    master: Any
    gradient: Any
    # The optimizer's state for it, and its group of parameters.
    state: Any = EMPTY
    group: Any = EMPTY


def plain_shard(parameter: Any) -> Shard:
    """Returns the shard of a parameter whose optimizer is not known."""
    return Shard(parameter, parameter, parameter.grad)


def is_engine(updater: Any) -> bool:
    """Whether the updater is a DeepSpeed engine."""
    return hasattr(type(updater), "_take_model_step")


def megatron_optimizers(updater: Any) -> list[Any]:
    """Returns the Megatron optimizers in the updater that have a torch optimizer inside."""
    members = getattr(updater, "chained_optimizers", [updater])
    return [
        member for member in members if hasattr(member, "get_main_grads_for_grad_norm") and member.optimizer is not None
    ]


def megatron_masters(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each master weight with the model's parameter."""
    for model_attribute, master_attribute in MEGATRON_GROUPS:
        model_groups = getattr(optimizer, model_attribute, [])
        master_groups = getattr(optimizer, master_attribute, [])
        for model_group, master_group in zip(model_groups, master_groups):
            yield from zip(master_group, model_group)


def gradient_of(master: Any, parameter: Any) -> Any:
    candidates = [(master, "decoupled_grad"), (master, "grad"), (parameter, "main_grad"), (parameter, "grad")]
    for tensor, attribute in candidates:
        gradient = getattr(tensor, attribute, None)
        if gradient is not None:
            return gradient
    return None


def torch_shards(optimizer: Any, parameters_by_master_id: dict[int, Any]) -> Iterator[Shard]:
    """Yields the shards of a torch optimizer, whose own parameters may be the masters of the model's."""
    for group in optimizer.param_groups:
        for master in group["params"]:
            parameter = parameters_by_master_id.get(id(master), master)
            yield Shard(parameter, master, gradient_of(master, parameter), optimizer.state.get(master) or {}, group)


def shard_of_flat(
    parameter: Any, gradient: Any, flat: Any, *, start: int, length: int, optimizer: Any, group_index: int
) -> Shard:
    """Returns the shard of a parameter whose elements lie in a flat partition. Those of its state lie likewise."""

    def own_part(whole: Any) -> Any:
        is_flat = isinstance(whole, torch.Tensor) and whole.shape == flat.shape and whole.numel() >= start + length
        return whole.detach().narrow(0, start, length) if is_flat else whole

    state = {key: own_part(value) for key, value in (optimizer.state.get(flat) or {}).items()}
    return Shard(parameter, own_part(flat), gradient, state, optimizer.param_groups[group_index])


def zero3_shards(zero: Any) -> Iterator[Shard]:
    for sub_group, parameters in enumerate(zero.fp16_groups):
        flat = zero.fp32_partitioned_groups_flat[sub_group]
        start = 0
        gradients = zero.averaged_gradients.get(sub_group)
        for index, parameter in enumerate(parameters):
            # The last rank's part is padded.
            padded_length = parameter.partition_numel()
            rank = torch.distributed.get_rank(parameter.ds_process_group)
            length = max(min(padded_length, parameter.ds_numel - rank * padded_length), 0)
            if gradients:
                gradient = gradients[index].reshape(-1)[:length]
            else:
                gradient = flat.grad[start : start + length] if flat.grad is not None else None
            yield shard_of_flat(
                parameter,
                gradient,
                flat,
                start=start,
                length=length,
                optimizer=zero.optimizer,
                group_index=zero.sub_group_to_group_id[sub_group],
            )
            start += padded_length


def zero2_shards(zero: Any, groups: Any, flat_partitions: Any) -> Iterator[Shard]:
    """Yields the shards of ZeRO-2 or ZeRO-1. A rank has a fragment of some parameters, and nothing of the others."""
    for group_index, (parameters, flat) in enumerate(zip(groups, flat_partitions)):
        for parameter in parameters:
            fragment = parameter._hp_mapping
            if fragment is None:
                continue
            in_partition = fragment.hp_fragment_address
            in_parameter = fragment.lp_fragment_address
            gradients_by_group = fragment.offload_gradient_dict if fragment.use_offload else fragment.gradient_dict
            gradients = gradients_by_group.get(group_index)
            gradient = gradients[parameter._index_in_param_group] if gradients else None
            if gradient is not None and gradient.numel() > in_partition.numel:
                gradient = gradient.reshape(-1).narrow(0, in_parameter.start, in_parameter.numel)
            yield shard_of_flat(
                parameter,
                gradient,
                flat,
                start=in_partition.start,
                length=in_partition.numel,
                optimizer=zero.optimizer,
                group_index=group_index,
            )


def half_precision_shards(wrapper: Any) -> Iterator[Shard]:
    """Yields the shards of DeepSpeed in half precision with no ZeRO, where each rank has every whole parameter."""
    for group_index, (parameters, flat) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups_flat)):
        start = 0
        for parameter in parameters:
            yield shard_of_flat(
                parameter,
                parameter.grad,
                flat,
                start=start,
                length=parameter.numel(),
                optimizer=wrapper.optimizer,
                group_index=group_index,
            )
            start += parameter.numel()


def engine_shards(engine: Any) -> Iterator[Shard]:
    """Returns the shards of a DeepSpeed engine. Their gradients still have the loss scale."""
    wrapper = engine.optimizer
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return zero3_shards(wrapper)
    if hasattr(wrapper, "single_partition_of_fp32_groups"):
        return zero2_shards(wrapper, wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups)
    if hasattr(wrapper, "fp32_groups_flat_partition"):
        return zero2_shards(wrapper, wrapper.bf16_groups, wrapper.fp32_groups_flat_partition)
    if hasattr(wrapper, "fp32_groups_flat"):
        return half_precision_shards(wrapper)
    groups = zip(getattr(wrapper, "fp32_groups", []), getattr(wrapper, "fp16_groups", []))
    parameters_by_master_id = {
        id(master): parameter for masters, parameters in groups for master, parameter in zip(masters, parameters)
    }
    return torch_shards(getattr(wrapper, "optimizer", wrapper), parameters_by_master_id)
