"""Modules' inputs and outputs, their gradients, and what else is read where a module is called."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .bridge import Part
from .sheet import Sheet, squashed, stack
from .statistics import attention, spectrum, torch


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value[:64] for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def describe(tensors: list[Any]) -> list[object]:
    return [[list(it.shape), str(it.dtype)] for it in tensors if not it.is_nested]


class Activations:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.hooks: list[Any] = []
        self.described: set[tuple[int, str]] = set()

    def unhook(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def enter(self, sheet: Sheet, stage: int, name: str, module: Any, inputs: list[Any]) -> None:
        self.record(sheet, stage, name, "input", inputs)
        wanted = sheet.settings
        if torch._C._current_graph_task_id() != -1:
            return
        is_attention = bool({name, squashed(name), f"{stage}:{name}"} & set(wanted["attention"]))
        if is_attention and len(inputs) > 1 and inputs[0].dim() == inputs[1].dim() == 4:
            formula = functools.partial(attention, order=wanted["attention_order"])
            batch = sheet.count("attention_hook", stage, name)
            sheet.compute("attention_hook", stage, f"{name}.attention", inputs[:2], batch, formula)
        if wanted["linear"] is not None and (not wanted["linear"] or {name, f"{stage}:{name}"} & set(wanted["linear"])):
            weights = [it for it in map(module._parameters.get, ["weight", "wg"]) if it is not None and it.dim() == 2]
            if weights and sheet.count("linear_hook", stage, name) == 0:
                sheet.compute("linear_hook", stage, f"{name}.linear", weights[:1], None, spectrum)

    def leave(self, sheet: Sheet, stage: int, name: str, module: Any, inputs: list[Any], outputs: list[Any]) -> None:
        self.record(sheet, stage, name, "output", outputs)
        wanted = sheet.settings
        if (wanted["structure"] or wanted["stacks"]) and (stage, name) not in self.described:
            self.described.add((stage, name))
            shapes = {"inputs": describe(inputs), "outputs": describe(outputs)}
            frames = stack() if wanted["stacks"] else []
            self.part.say("structure", stage=stage, name=name, type=type(module).__name__, stack=frames, **shapes)

    def record(self, sheet: Sheet, stage: int, name: str, side: str, tensors: list[Any]) -> None:
        """A pass that is run again inside backward has been counted, but it alone may have gradients."""
        wanted = sheet.settings
        for nth, tensor in enumerate(tensors if wanted["every_module"] or sheet.is_target(stage, name) else []):
            own = f"{name}.{side}_{nth}" if len(tensors) > 1 else f"{name}.{side}"
            if wanted["forward"] and torch._C._current_graph_task_id() == -1:
                sheet.add("actv", stage, own, tensor, sheet.count("actv", stage, own))
            if wanted["backward"] and tensor.requires_grad and torch.is_grad_enabled():
                self.hooks.append(tensor.register_hook(self.gradient_hook(sheet, stage, own)))

    def gradient_hook(self, sheet: Sheet, stage: int, name: str) -> Callable[..., None]:
        def hook(gradient: Any) -> None:
            sheet.add("actv_grad", stage, name, gradient, sheet.count("actv_grad", stage, name))

        return self.part.guarded(hook)
