"""Modules' inputs and outputs, their gradients, and what else is read where a module is called."""

from __future__ import annotations

import functools
from typing import Any, Iterator

from .bridge import Part
from .compiler import compiler
from .evidence import Evidence
from .models import Call, has_parameters
from .origins import Span
from .sheet import Place, Sheet, squashed, stack
from .statistics import attention, spectrum, torch
from .waits import Waits


def tensors_in(value: Any, most: int | None = 64) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value[:most] for tensor in tensors_in(item, most)]
    return [value] if isinstance(value, torch.Tensor) else []


def describe(tensors: list[Any]) -> list[object]:
    return [[list(it.shape), str(it.dtype)] for it in tensors if not it.is_nested]


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Visit:
    """What is kept from a call's start to its end."""

    def __init__(self, sheet: Sheet, arguments: Any, keywords: Any) -> None:
        self.sheet, self.arguments, self.keywords = sheet, arguments, keywords
        # An additive mask is infinite by design.
        named = [it for name, it in keywords.items() if "mask" not in name or not is_floating(it)]
        self.inputs = [it for it in (*arguments, *named) if isinstance(it, torch.Tensor)]
        self.span: Span | None = None


def is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class Activations:
    def __init__(self, part: Part, waits: Waits, evidence: Evidence) -> None:
        self.part, self.waits, self.evidence = part, waits, evidence
        self.hooks: list[Any] = []
        self.described: set[tuple[int, str]] = set()
        # The ids of the modules that were called in this step.
        self.called: set[int] = set()

    def unhook(self) -> None:
        self.called.clear()
        while self.hooks:
            self.hooks.pop().remove()

    def enter(self, sheet: Sheet, call: Call, arguments: Any, keywords: Any) -> None:
        visit = call.note = Visit(sheet, arguments, keywords)
        self.called.add(id(call.module))
        self.record(sheet, call, "input", visit.inputs)
        if self.follows_gradients(sheet, call):
            outer = call.caller.note if call.caller else None
            visit.span = Span(outer.span if outer else None)
        if not is_in_backward():
            self.record_features(sheet, call, visit.inputs)

    def record_features(self, sheet: Sheet, call: Call, inputs: list[Any]) -> None:
        wanted, stage, name = sheet.settings, call.stage, call.name
        spellings = {name, squashed(name), f"{stage}:{name}"}
        if spellings & set(wanted["attention"]) and len(inputs) > 1 and inputs[0].dim() == inputs[1].dim() == 4:
            sheet.matched |= spellings
            formula = functools.partial(attention, order=wanted["attention_order"])
            sheet.compute(sheet.next_place("attention_hook", stage, f"{name}.attention"), inputs[:2], formula)
        if wanted["linear"] is not None and (not wanted["linear"] or spellings & set(wanted["linear"])):
            weights = [
                it for it in map(call.module._parameters.get, ["weight", "wg"]) if it is not None and it.dim() == 2
            ]
            if weights and sheet.count("linear_hook", stage, name) == 0:
                sheet.matched |= spellings if wanted["linear"] else set()
                sheet.compute(Place("linear_hook", stage, f"{name}.linear"), weights[:1], spectrum)

    def leave(self, call: Call, result: Any) -> None:
        visit, outputs = call.note, tensors_in(result)
        sheet, wanted = visit.sheet, visit.sheet.settings
        self.record(sheet, call, "output", outputs)
        if wanted["save_inputs"] and not is_in_backward() and self.is_wanted(sheet, call):
            self.evidence.check_forward(call, outputs)
        if visit.span:
            self.follow_backward(sheet, call, visit.span.close(outputs))
        if (wanted["structure"] or wanted["stacks"]) and (call.stage, call.name) not in self.described:
            self.described.add((call.stage, call.name))
            shapes = {"inputs": describe(visit.inputs), "outputs": describe(outputs)}
            place = {"stage": call.stage, "name": call.name, "type": type(call.module).__name__}
            self.part.say("structure", stack=stack() if wanted["stacks"] else [], **place, **shapes)

    def is_wanted(self, sheet: Sheet, call: Call) -> bool:
        return sheet.is_target(call.stage, call.name) or bool(sheet.settings["every_module"])

    def follows_gradients(self, sheet: Sheet, call: Call) -> bool:
        if not (sheet.settings["backward"] and torch.is_grad_enabled() and self.is_wanted(sheet, call)):
            return False
        if compiler.compiles_backward():
            sheet.miss("inside torch.compile", "the backward pass")
            return False
        return True

    def record(self, sheet: Sheet, call: Call, side: str, tensors: list[Any]) -> None:
        """A pass that is run again inside backward has been counted, but it alone may have gradients."""
        if not self.is_wanted(sheet, call):
            return
        follows_gradients = self.follows_gradients(sheet, call)
        for nth, tensor in enumerate(tensors):
            name = f"{call.name}.{side}_{nth}" if len(tensors) > 1 else f"{call.name}.{side}"
            if sheet.settings["forward"] and not is_in_backward():
                self.waits.add(sheet, sheet.next_place("actv", call.stage, name), tensor)
            if follows_gradients and tensor.requires_grad:
                hook = functools.partial(self.record_gradient, sheet, call.stage, name)
                self.hooks.append(tensor.register_hook(self.part.hook(hook)))

    def record_gradient(self, sheet: Sheet, stage: int, name: str, gradient: Any) -> None:
        if gradient is not None:
            self.waits.add(sheet, sheet.next_place("actv_grad", stage, name), gradient)

    def follow_backward(self, sheet: Sheet, call: Call, exits: list[tuple[Any, list[int]]]) -> None:
        """Checks each gradient as it leaves the module's own operators, before it is added to those of others."""
        stage, name = call.stage, call.name
        inputs = self.evidence.keep(call) if exits and sheet.settings["save_inputs"] else None

        def check(places: list[int], made: Any, given: Any) -> None:
            gradients = [made[at] for at in places if made[at] is not None]
            for gradient in gradients:
                self.waits.check(sheet, Place("backward", stage, name), gradient)
            if inputs:
                self.evidence.check_backward(inputs, gradients, given)

        for node, places in exits:
            self.hooks.append(node.register_hook(self.part.hook(functools.partial(check, places))))

    def uncalled(self, module: Any) -> Iterator[Any]:
        """The outermost modules in it that have work to do, and of which no part was seen to be called."""
        if any(id(it) in self.called for it in module.modules()):
            for child in module.children():
                yield from self.uncalled(child)
        elif has_parameters(module) or getattr(module, "_compiled_call_impl", None):
            yield module
