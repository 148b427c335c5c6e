"""Finds the steps of a job that does not train: a server's batches, or else the passes of the job's largest model."""

from __future__ import annotations

import gc
import sys
from typing import Any, Callable

from .batches import DUMMY, Batch
from .bridge import Part, Refusal
from .compiler import walk_stack
from .engine import Main as EngineLoop
from .engine import OpenStep
from .marker import observe_by_name
from .models import ModuleNames
from .patches import find_global, instances_of, observe
from .statistics import torch

GRAPH_CLASSES = [("torch_npu.npu.graphs", "NPUGraph"), ("torch.cuda.graphs", "CUDAGraph")]
START, END = "start", "end"


def observe_graph_replays(part: Part, on_replay: Callable[..., None]) -> None:
    """A graph runs its modules' kernels, and none of their Python."""
    for module, name in GRAPH_CLASSES:
        graph_class = find_global(module, name)
        if graph_class and "replay" in vars(graph_class):
            observe(part, [(graph_class, "replay")], on_replay)


class ServerSteps(EngineLoop):
    """Follows an engine's loop as a capture does, but only tells its owner of the steps."""

    def __init__(self, owner: Part, on_dummy_batch: Callable[[], None], on_end: Callable[[], None]) -> None:
        super().__init__(owner.bridge, owner.name)
        self.on_dummy_batch = on_dummy_batch
        self.on_end = on_end
        owner.undo_actions.append(self.stop)

    def follow(self, functions: dict[str, Any]) -> bool:
        """Returns False if the job has none of the engine's functions."""
        try:
            self.start({"ranges": [START, END], "step": functions})
        except Refusal:
            return False
        return True

    def begin_step(self, batch: Batch) -> OpenStep:
        if batch is DUMMY:
            self.on_dummy_batch()
        return super().begin_step(batch)

    def mark(self, name: str) -> None:
        if name == END:
            self.on_end()

    def emit(self, kind: str, **fields: object) -> None:
        if kind == "failed":
            super().emit(kind, **fields)


class InferenceSteps:
    """Decides whether the steps are those of an optimizer. If they are not, it calls `on_end` at the end of each."""

    def __init__(self, part: Part, names: ModuleNames, settings: dict[str, Any], on_end: Callable[[], None]) -> None:
        self.part = part
        self.names = names
        self.on_end = on_end
        self.marker: str | None = settings["marker"]
        self.engine_functions: dict[str, Any] | None = settings["engine"]
        # It is None until the job has run a module without gradients.
        self.is_active: bool | None = True if self.marker or self.engine_functions else None
        self.has_run_without_gradients = False
        self.counts_passes = False
        self.marker_depth = 0

    def start(self, on_dummy_batch: Callable[[], None]) -> None:
        if self.marker:
            observe_by_name(self.part, self.marker, self.enter_marker, self.leave_marker)
        elif self.engine_functions:
            self.counts_passes = not ServerSteps(self.part, on_dummy_batch, self.on_end).follow(self.engine_functions)
        else:
            self.counts_passes = True
            self.part.add_tick_callback(self.look_for_optimizer)

    def needs_module_calls(self) -> bool:
        return bool(self.is_active and self.counts_passes)

    def look_for_optimizer(self) -> None:
        """A training job evaluates without gradients too. Frozen objects cannot be searched, and may hide one."""
        if self.is_active is None and self.has_run_without_gradients:
            self.is_active = not gc.get_freeze_count() and not instances_of(torch.optim.Optimizer)

    def enter_marker(self, *_: object) -> bool:
        self.marker_depth += 1
        return True

    def leave_marker(self, *_: object) -> None:
        self.marker_depth -= 1
        if not self.marker_depth:
            self.on_end()

    def leave_model(self, module: Any) -> None:
        """This is told of the end of each call that no other module has made."""
        self.has_run_without_gradients |= not torch.is_grad_enabled()
        if not self.needs_module_calls():
            return
        # A call that began before our hooks is not seen, so the modules that it calls look like models.
        is_inside_module = any(frame.f_code.co_name == "_call_impl" for frame in walk_stack(sys._getframe()))
        largest = max(self.names.models(), key=lambda model: len(list(model.modules())), default=None)
        if module is largest and not is_inside_module:
            self.on_end()
