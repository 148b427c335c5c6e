"""How this rank fits into the job: its pipeline stage, its layers' numbers, and what it shares with other ranks."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

from .bridge import Part
from .models import ModuleNames, without_wrappers
from .patches import find_global, observe
from .statistics import torch


def world_size() -> int:
    return int(torch.distributed.get_world_size()) if torch.distributed.is_initialized() else 1


def world_sequence_number() -> int | None:
    """Returns how many collectives the group of all ranks has issued. At the end of a step, all ranks agree on that."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def ranks_of(group: Any) -> list[int]:
    """Returns the ranks of a process group. None stands for the group of all ranks."""
    return list(torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD))


def megatron_state(getter: str) -> Any:
    """Returns what a function of Megatron's parallel state says, or None if the job has no such state."""
    with contextlib.suppress(Exception):
        return getattr(sys.modules["megatron.core.parallel_state"], getter)()
    return None


def is_later_replica(model: Any) -> bool:
    """Under a distributed optimizer, each rank has another part of the gradients."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return bool(model.process_group.rank())
    # Megatron's wrapper may lie inside another.
    configs = (vars(module)["ddp_config"] for module in model.modules() if "ddp_config" in vars(module))
    config = next(configs, None)
    is_replicated = config is not None and not getattr(config, "use_distributed_optimizer", True)
    return is_replicated and bool(megatron_state("get_data_parallel_rank"))


def name_in_whole_model(name: str, module: Any) -> str | None:
    """Megatron names each stage's layers from 0. Returns a layer's name in the whole model, if that is different."""
    list_name, _, index = name.rpartition(".")
    # Megatron counts this from 1.
    layer_number = vars(module).get("layer_number")
    is_megatron = type(module).__module__.startswith(("megatron.", "mindspeed"))
    if is_megatron and type(layer_number) is int and list_name.endswith("layers") and index.isdigit():
        return None if layer_number - 1 == int(index) else f"{list_name}.{layer_number - 1}"
    return None


class RankLayout:
    """What the rank's models and calls have shown about the job's parallelism."""

    def __init__(self, names: ModuleNames) -> None:
        self.names = names
        # The first of this rank's stages in torch's own pipeline, and the number of that pipeline's ranks.
        self.torch_stage: int | None = None
        self.pipeline_size = 0
        self.torch_pipeline_ranks: list[int] = []
        # Whether an earlier rank of the data-parallel group has the same reduced gradients.
        self.is_later_replica = False
        self.has_float16 = False
        self.has_ddp = False
        # The virtual stage of each layer that has two names, its name in that stage, and its name in the whole model.
        self.renamed_layers: list[tuple[int, str, str]] = []

    def observe_pipeline(self, part: Part) -> None:
        base = find_global("torch.distributed.pipelining.stage", "_PipelineStageBase")
        if base:
            observe(part, [(base, "forward_one_chunk")], self.enter_torch_stage)

    def enter_torch_stage(self, arguments: Any, _keywords: Any) -> None:
        stage = arguments[0]
        if self.torch_stage is None or stage.stage_index < self.torch_stage:
            self.torch_stage = stage.stage_index
        self.pipeline_size = stage.group_size
        self.torch_pipeline_ranks = self.torch_pipeline_ranks or ranks_of(stage.group)

    def note_output(self, result: Any) -> None:
        self.has_float16 = self.has_float16 or (isinstance(result, torch.Tensor) and result.dtype == torch.float16)

    def note_models(self) -> None:
        models = self.names.models()
        self.renamed_layers = []
        self.has_ddp = any(isinstance(model, torch.nn.parallel.DistributedDataParallel) for model in models)
        self.is_later_replica = any(map(is_later_replica, models))
        for stage, model in enumerate(models):
            if not self.has_float16:
                self.has_float16 = any(parameter.dtype == torch.float16 for parameter in model.parameters())
            for path, module in model.named_modules():
                name = without_wrappers(path)
                other_name = name_in_whole_model(name, module)
                if other_name:
                    self.renamed_layers.append((stage, name, other_name))

    def pipeline_stage(self, engine: Any) -> int | None:
        """Returns the stage in Megatron's, DeepSpeed's or torch's pipeline, or None if the job has none."""
        if (megatron_state("get_pipeline_model_parallel_world_size") or 1) > 1:
            return int(megatron_state("get_pipeline_model_parallel_rank"))
        if engine and vars(engine).get("num_stages", 1) > 1:
            return int(engine.stage_id)
        return self.torch_stage

    def pipeline_ranks(self, engine: Any) -> list[int]:
        """Returns the ranks of this rank's pipeline, in the order of their stages. It is empty if the job has none."""
        if (megatron_state("get_pipeline_model_parallel_world_size") or 1) > 1:
            with contextlib.suppress(Exception):
                return ranks_of(megatron_state("get_pipeline_model_parallel_group"))
        if engine and vars(engine).get("num_stages", 1) > 1:
            return list(getattr(engine.grid, "pp_group", []))
        return self.torch_pipeline_ranks

    def is_duplicate(self, parameter: Any) -> bool:
        """Whether an earlier rank has the same reduced gradient. Megatron's experts have groups of their own."""
        if not getattr(parameter, "allreduce", True):
            return False
        is_split = getattr(parameter, "tensor_model_parallel", False)
        return self.is_later_replica or (not is_split and bool(megatron_state("get_tensor_model_parallel_rank")))

    def replica_count(self, spec: Any, has_dtensors: bool) -> int | None:
        """Returns how many ranks have the same reduced gradient, if that is known.

        `spec` is that of the gradient, if it is a DTensor. `has_dtensors` says that the model has any.
        """
        ranks = world_size()
        if spec is not None:
            sizes = [size for size, placement in zip(spec.mesh.shape, spec.placements) if placement.is_replicate()]
            covers_all_ranks = spec.mesh.size() * max(self.pipeline_size, 1) == ranks
            is_known = covers_all_ranks and not any(placement.is_partial() for placement in spec.placements)
            return math.prod(sizes) if is_known else None
        if ranks in (1, self.pipeline_size):
            return 1
        is_replicated = (self.has_ddp or has_dtensors) and self.torch_stage is None
        return ranks if is_replicated else None
