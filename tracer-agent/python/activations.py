"""Modules' inputs and outputs, their gradients, and whatever else is read when a module is called."""

from __future__ import annotations

import functools
from typing import Any, Iterator

from .async_outputs import AsyncOutputs
from .backward_nodes import NodeRange
from .compiler import compile_guard
from .models import ModuleCall, has_parameters
from .sampling import StepSampler
from .saved_inputs import InputSaver
from .statistics import attention_statistics, matrix_statistics, torch
from .steps import NO_BACKWARD_PASS
from .table import MAX_ITEMS, RowKey, StepTable, leaves_of, spellings_of

# The sequence, the batch, the head and the head's size.
ATTENTION_DIMENSIONS = 4
# The names under which a module may have its matrix.
MATRIX_NAMES = ["weight", "wg"]


def tensors_in(value: Any, max_items: int | None = MAX_ITEMS) -> list[Any]:
    """Returns the tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in leaves_of(value, max_items) if isinstance(leaf, torch.Tensor)]


def shapes_of(tensors: list[Any]) -> list[object]:
    return [[list(tensor.shape), str(tensor.dtype), tensor.requires_grad] for tensor in tensors if not tensor.is_nested]


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != NO_BACKWARD_PASS)


def is_additive_mask(name: str, value: Any) -> bool:
    return "mask" in name and isinstance(value, torch.Tensor) and value.is_floating_point()


class CallState:
    """What is kept from the start of a module's call to its end."""

    def __init__(self, table: StepTable, arguments: Any, keywords: Any) -> None:
        self.table = table
        self.arguments = arguments
        self.keywords = keywords
        # An additive mask is meant to be infinite.
        keyword_values = [value for name, value in keywords.items() if not is_additive_mask(name, value)]
        self.inputs = [value for value in (*arguments, *keyword_values) if isinstance(value, torch.Tensor)]
        # It is None unless the call's gradients are measured.
        self.nodes: NodeRange | None = None


class Activations:
    """Adds the rows of modules' calls, and the hooks that add the rows of their gradients."""

    def __init__(self, part: StepSampler, async_outputs: AsyncOutputs, input_saver: InputSaver) -> None:
        self.part = part
        self.async_outputs = async_outputs
        self.input_saver = input_saver
        self.hook_handles: list[Any] = []
        # The ids of the modules that were called in this step.
        self.called_ids: set[int] = set()

    def unhook(self) -> None:
        """Removes the hooks of this step, and forgets its calls."""
        self.called_ids.clear()
        while self.hook_handles:
            self.hook_handles.pop().remove()

    def enter_module(self, table: StepTable, call: ModuleCall, arguments: Any, keywords: Any) -> None:
        state = CallState(table, arguments, keywords)
        call.state = state
        self.called_ids.add(id(call.module))
        self.record(table, call, "input", state.inputs)
        if self.measures_gradients(table, call):
            caller_state = call.caller.state if call.caller else None
            state.nodes = NodeRange(caller_state.nodes if caller_state else None)
        if not is_in_backward():
            spellings = set(spellings_of(call.stage, call.name))
            self.record_attention(table, call, spellings, state.inputs)
            self.record_matrix(table, call, spellings)

    def leave_module(self, call: ModuleCall, result: Any) -> None:
        state: CallState = call.state
        outputs = tensors_in(result)
        table = state.table
        settings = table.settings
        self.record(table, call, "output", outputs)
        if settings["save_inputs"] and not is_in_backward() and self.is_wanted(table, call):
            self.input_saver.check_forward(call, outputs)
        if state.nodes:
            self.hook_exits(table, call, state.nodes.close(outputs))
        if self.part.needs_description(table, call):
            self.part.describe(table, call, shapes_of(state.inputs), shapes_of(outputs))

    def is_wanted(self, table: StepTable, call: ModuleCall) -> bool:
        return table.is_target(call.stage, call.name) or bool(table.settings["every_module"])

    def measures_gradients(self, table: StepTable, call: ModuleCall) -> bool:
        if not (table.settings["backward"] and torch.is_grad_enabled() and self.is_wanted(table, call)):
            return False
        if compile_guard.compiles_backward():
            table.note_unseen("inside torch.compile", "the backward pass")
            return False
        return True

    def record(self, table: StepTable, call: ModuleCall, side: str, tensors: list[Any]) -> None:
        """Adds the rows of a call's inputs or outputs, and hooks for their gradients.

        A forward pass that is run again inside backward has its rows already, but only its tensors may have gradients.
        """
        if not self.is_wanted(table, call):
            return
        measures_gradients = self.measures_gradients(table, call)
        for index, tensor in enumerate(tensors):
            name = f"{call.name}.{side}_{index}" if len(tensors) > 1 else f"{call.name}.{side}"
            measures_value = table.settings["forward"] and not is_in_backward()
            if measures_value and table.is_chosen(call.stage, call.name, side, index):
                self.async_outputs.add(table, table.next_key("actv", call.stage, name), tensor)
            has_gradient = measures_gradients and tensor.requires_grad
            if has_gradient and table.is_chosen(call.stage, call.name, f"{side}_grad", index):
                hook = functools.partial(self.record_gradient, table, call.stage, name)
                self.hook_handles.append(tensor.register_hook(self.part.hook(hook)))

    def record_gradient(self, table: StepTable, stage: int, name: str, gradient: Any) -> None:
        if gradient is not None:
            self.async_outputs.add(table, table.next_key("actv_grad", stage, name), gradient)

    def record_attention(self, table: StepTable, call: ModuleCall, spellings: set[str], inputs: list[Any]) -> None:
        """`spellings` are the names by which the user may have chosen the module."""
        is_chosen = spellings & set(table.settings["attention"])
        if is_chosen and len(inputs) > 1 and inputs[0].dim() == inputs[1].dim() == ATTENTION_DIMENSIONS:
            table.matched_names |= spellings
            formula = functools.partial(attention_statistics, order=table.settings["attention_order"])
            key = table.next_key("attention_hook", call.stage, f"{call.name}.attention")
            table.add_computed(key, inputs[:2], formula)

    def record_matrix(self, table: StepTable, call: ModuleCall, spellings: set[str]) -> None:
        """The weight does not change within a step, so only the module's first call gives a row."""
        chosen = table.settings["linear"]
        if chosen is None or (chosen and not spellings & set(chosen)):
            return
        weights = map(call.module._parameters.get, MATRIX_NAMES)
        matrices = [weight for weight in weights if weight is not None and weight.dim() == 2]
        if matrices and table.next_micro_step("linear_hook", call.stage, call.name) == 0:
            if chosen:
                table.matched_names |= spellings
            key = RowKey("linear_hook", call.stage, f"{call.name}.linear")
            table.add_computed(key, matrices[:1], matrix_statistics)

    def hook_exits(self, table: StepTable, call: ModuleCall, exits: list[tuple[Any, list[int]]]) -> None:
        """Checks each gradient as it leaves the module's own operators, before it is added to those of others."""
        # The hooks must not hold the call, which holds its input tensors.
        key = RowKey("backward", call.stage, call.name)
        inputs = self.input_saver.keep_for_backward(call) if exits and table.settings["save_inputs"] else None

        def check(indices: list[int], outgoing: Any, incoming: Any) -> None:
            gradients = [outgoing[index] for index in indices if outgoing[index] is not None]
            for gradient in gradients:
                self.async_outputs.add_check(table, key, gradient)
            if inputs:
                self.input_saver.check_backward(inputs, gradients, incoming)

        for node, indices in exits:
            self.hook_handles.append(node.register_hook(self.part.hook(functools.partial(check, indices))))

    def has_called_no_part(self, module: Any) -> bool:
        """Whether the module has parts with weights, and no part of it was seen to be called."""
        parts = [part for part in module.modules() if part is not module]
        return not any(id(part) in self.called_ids for part in parts) and any(map(has_parameters, parts))

    def uncalled_modules(self, module: Any) -> Iterator[Any]:
        """Yields the outermost modules in this one that have work to do, and of which no part was seen to be called."""
        if any(id(inner) in self.called_ids for inner in module.modules()):
            for child in module.children():
                yield from self.uncalled_modules(child)
        elif has_parameters(module) or getattr(module, "_compiled_call_impl", None):
            yield module
