"""MindSpore's cells: their names, and the rows of their inputs and outputs."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Iterator

from .mindspore_table import executor, is_tensor, mindspore
from .models import ModuleCall, ModuleNames
from .sampling import StepSampler
from .table import StepTable, leaves_of

# What TrainOneStepCell and WithLossCell add to a name.
WRAPPER_NAMES = re.compile(r"^((network|_backbone)\b\.?)+")


def has_gradient(tensor: Any) -> bool:
    return bool(executor.requires_grad() and getattr(tensor, "_requires_grad", True))


def shapes_of(tensors: list[Any]) -> list[object]:
    return [[list(tensor.shape), str(tensor.dtype), has_gradient(tensor)] for tensor in tensors]


class CellNames(ModuleNames):
    """The names of the cells, and of their parameters."""

    def __init__(self) -> None:
        super().__init__(self.name_parameters)
        # The stage and the name of each parameter, by its id.
        self.parameter_names: dict[int, tuple[int, str]] = {}

    def named_parts(self, model: Any) -> Iterator[tuple[str, Any]]:
        return ((WRAPPER_NAMES.sub("", path), cell) for path, cell in model.cells_and_names())

    def has_parameters(self, module: Any) -> bool:
        return next(module.get_parameters(), None) is not None

    def name_parameters(self) -> None:
        self.parameter_names = {
            id(parameter): (stage, WRAPPER_NAMES.sub("", path))
            for stage, model in enumerate(self.models())
            for path, parameter in model.parameters_and_names()
        }

    def name_of(self, parameter: Any) -> tuple[int, str]:
        """A parameter of a model whose calls we do not see has the name that MindSpore gave it."""
        return self.parameter_names.get(id(parameter)) or (0, WRAPPER_NAMES.sub("", parameter.name))


class CellActivations:
    """Adds the rows of cells' calls, and the hooks that add the rows of their gradients.

    `mindspore.jit` would compile a hook on one of its arguments into the job's graph, and a hook on a parameter makes
    it compile every function again. So no parameter gets a hook, and no tensor does once the job's model uses `jit`.
    """

    def __init__(self, part: StepSampler) -> None:
        self.part = part
        self.hook_handles: list[Any] = []
        self.may_hook = True

    def unhook(self) -> None:
        while self.hook_handles:
            self.hook_handles.pop().remove()

    def on_compiled_call(self) -> None:
        self.may_hook = False
        self.unhook()

    def enter_cell(self, table: StepTable, call: ModuleCall, arguments: Any, keywords: Any) -> None:
        # An additive mask is meant to be infinite.
        keyword_values = [value for name, value in keywords.items() if "mask" not in name]
        inputs = list(filter(is_tensor, (*arguments, *keyword_values)))
        call.state = table, inputs
        self.record(table, call, "input", inputs)
        is_recomputed = getattr(call.module, "_recompute_cell", None) is not None
        if is_recomputed and table.settings["backward"] and table.is_target(call.stage, call.name):
            table.note_unseen("the gradients inside a cell that is recomputed", call.name)

    def leave_cell(self, call: ModuleCall, result: Any) -> None:
        table: StepTable = call.state[0]
        inputs = call.state[1]
        outputs = list(filter(is_tensor, leaves_of(result)))
        # TrainOneStepCell returns after its step has been reported.
        if table is self.part.table:
            self.record(table, call, "output", outputs)
        if self.part.needs_description(table, call):
            self.part.describe(table, call, shapes_of(inputs), shapes_of(outputs))

    def record(self, table: StepTable, call: ModuleCall, side: str, tensors: list[Any]) -> None:
        if not (table.is_target(call.stage, call.name) or table.settings["every_module"]):
            return
        for index, tensor in enumerate(tensors):
            name = f"{call.name}.{side}_{index}" if len(tensors) > 1 else f"{call.name}.{side}"
            if table.settings["forward"] and table.is_chosen(call.stage, call.name, side, index):
                table.add(table.next_key("actv", call.stage, name), tensor)
            can_hook = self.may_hook and has_gradient(tensor) and not isinstance(tensor, mindspore.Parameter)
            if (
                can_hook
                and table.settings["backward"]
                and table.is_chosen(call.stage, call.name, f"{side}_grad", index)
            ):
                record = self.part.guarded(functools.partial(record_gradient, table, call.stage, name))
                self.hook_handles.append(tensor.register_hook(passing_on(record)))


def record_gradient(table: StepTable, stage: int, name: str, gradient: Any) -> None:
    table.add(table.next_key("actv_grad", stage, name), gradient)


def passing_on(record: Callable[[Any], object]) -> Callable[[Any], Any]:
    """Older releases of MindSpore take whatever a hook returns for the gradient."""

    def hook(gradient: Any) -> Any:
        record(gradient)
        return gradient

    return hook
