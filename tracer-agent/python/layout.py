"""This rank's place in the job: its stage in a pipeline, its layers' numbers, and what it shares with other ranks."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

from .bridge import Part
from .models import Names, bare
from .patches import loaded, observe
from .statistics import torch


def world_size() -> int:
    return int(torch.distributed.get_world_size()) if torch.distributed.is_initialized() else 1


def group_sequence() -> int | None:
    """The same on all ranks at the end of a step."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


class Layout:
    def __init__(self, names: Names) -> None:
        self.names = names
        # The first of this rank's stages in torch's own pipeline, and the number of that pipeline's ranks.
        self.torch_stage: int | None = None
        self.pipeline_size = 0
        self.has_float16 = self.has_ddp = False
        # Megatron numbers each stage's layers from 0: the virtual stage, the name there, and that in the whole model.
        self.layers: list[tuple[int, str, str]] = []

    def watch(self, part: Part) -> None:
        base = loaded("torch.distributed.pipelining.stage", "_PipelineStageBase")
        if base:
            observe(part, [(base, "forward_one_chunk")], self.note_stage)

    def note_stage(self, arguments: Any, _keywords: Any) -> None:
        stage = arguments[0]
        self.torch_stage = min(stage.stage_index, stage.stage_index if self.torch_stage is None else self.torch_stage)
        self.pipeline_size = stage.group_size

    def note_output(self, result: Any) -> None:
        self.has_float16 = self.has_float16 or (isinstance(result, torch.Tensor) and result.dtype == torch.float16)

    def note_models(self) -> None:
        models, self.layers = self.names.models(), []
        self.has_ddp = any(isinstance(it, torch.nn.parallel.DistributedDataParallel) for it in models)
        for stage, model in enumerate(models):
            self.has_float16 = self.has_float16 or any(it.dtype == torch.float16 for it in model.parameters())
            for name, module in model.named_modules():
                list_name, _, index = bare(name).rpartition(".")
                number = vars(module).get("layer_number")
                is_megatron = type(module).__module__.startswith(("megatron.", "mindspeed"))
                if is_megatron and type(number) is int and list_name.endswith("layers") and index.isdigit():
                    self.layers += [(stage, bare(name), f"{list_name}.{number - 1}")] * (number - 1 != int(index))

    def stage(self, engine: Any) -> int | None:
        """None if the job has no pipeline."""
        with contextlib.suppress(Exception):
            megatron = sys.modules["megatron.core.parallel_state"]
            if megatron.get_pipeline_model_parallel_world_size() > 1:
                return int(megatron.get_pipeline_model_parallel_rank())
        return int(engine.stage_id) if engine and vars(engine).get("num_stages", 1) > 1 else self.torch_stage

    def holders(self, spec: Any, is_spread: bool) -> int | None:
        """How many ranks have the same reduced gradient, if that is known.

        `spec` is that of a DTensor. `is_spread` says that the model has DTensors over all ranks.
        """
        world = world_size()
        if spec is not None:
            sizes = [size for size, it in zip(spec.mesh.shape, spec.placements) if it.is_replicate()]
            is_known = spec.mesh.size() * max(self.pipeline_size, 1) == world
            return math.prod(sizes) if is_known and not any(it.is_partial() for it in spec.placements) else None
        if world in (1, self.pipeline_size):
            return 1
        is_replicated = (self.has_ddp or is_spread) and self.torch_stage is None
        return world if is_replicated else None
