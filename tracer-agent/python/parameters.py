"""Weights, their gradients, and the optimizer's state."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterator

from .models import bare
from .sheet import Sheet
from .statistics import histogram, local, torch, unseen


def reduced_gradient(parameter: Any) -> Any:
    """Megatron keeps it beside the parameter. Under its distributed optimizer, only this rank's shard is reduced."""
    shard = getattr(parameter, "main_param", None)
    if shard is not None and shard.numel() != parameter.numel():
        return shard.grad
    return getattr(parameter, "main_grad", None) if hasattr(parameter, "main_grad") else parameter.grad


class Parameters:
    def __init__(self) -> None:
        # By the id of each: its stage and name, and itself.
        self.named: dict[int, tuple[int, str, weakref.ref[Any]]] = {}
        self.hooks: dict[int, Any] = {}
        # How often each one's gradient was added to in the last step.
        self.batches: dict[tuple[str, int, str], int] = {}

    def add(self, model: Any, stage: int) -> None:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.named[id(parameter)] = stage, bare(name), weakref.ref(parameter)

    def targets(self, sheet: Sheet) -> Iterator[tuple[int, str, Any]]:
        living = ((stage, name, reference()) for stage, name, reference in list(self.named.values()))
        return (it for it in living if it[2] is not None and sheet.is_target(*it[:2]))

    def of(self, optimizer: Any, sheet: Sheet) -> list[tuple[int, str, Any, Any]]:
        """Stage, name, the model's parameter and the optimizer's. Those that belong to no model go by their place."""
        own = {id(it): it for group in optimizer.param_groups for it in group["params"]}
        models = [(stage, name, it, getattr(it, "main_param", it)) for stage, name, it in self.targets(sheet)]
        found = [it for it in models if id(it[3]) in own or (it[2] is it[3] and hasattr(it[2], "main_grad"))]
        if found or sheet.settings["targets"]:
            return found
        groups = enumerate(optimizer.param_groups)
        return [(0, f"group{at}.param{nth}", it, it) for at, group in groups for nth, it in enumerate(group["params"])]

    def hook(self, sheet: Sheet, accumulated: Callable[..., None]) -> None:
        """These hooks come before those with which DDP and Megatron start to reduce."""
        for _, _, parameter in self.targets(sheet):
            if id(parameter) not in self.hooks and parameter.is_leaf and parameter.requires_grad:
                self.hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(accumulated)

    def unhook(self) -> None:
        while self.hooks:
            self.hooks.popitem()[1].remove()

    def accumulated(self, sheet: Sheet, parameter: Any) -> None:
        stage, name, _ = self.named[id(parameter)]
        batch = sheet.count("grad_unreduced", stage, name)
        if sheet.settings["micro_batches"] or batch >= self.batches.get(("grad_unreduced", stage, name), 0):
            gradient, earlier = parameter.grad, getattr(parameter, "main_grad", None)
            if earlier is not None:
                is_added = gradient is None or getattr(parameter, "grad_added_to_main_grad", False)
                with unseen():
                    gradient = earlier if is_added else earlier + gradient
            sheet.add("grad_unreduced", stage, name, gradient, batch)

    def before_step(self, sheet: Sheet, optimizer: Any) -> None:
        wanted = sheet.settings
        self.batches = sheet.counts
        for stage, name, parameter, own in self.of(optimizer, sheet):
            is_first = sheet.count("parameter", stage, name) == 0
            gradient, state = reduced_gradient(parameter), optimizer.state.get(own) or {}
            if wanted["grads"] and is_first:
                sheet.add("grad_reduced", stage, name, gradient)
            if wanted["weights"] and is_first:
                sheet.add("param_origin", stage, name, parameter)
            moments = [state.get("exp_avg"), state.get("exp_avg_sq")]
            if wanted["moments"]:
                sheet.add("exp_avg", stage, name, moments[0])
                sheet.add("exp_avg_sq", stage, name, moments[1])
            if wanted["direction"]:
                sheet.compute("mg_direction", stage, name, [gradient, moments[0]], None, agreement)
            if wanted["updates"] and local(moments[1]) is not None:
                group = next(it for it in optimizer.param_groups if any(other is own for other in it["params"]))
                step = state.get("step", group.get("step"))
                for kind, eps in [("update", group.get("eps", 0)), ("ratio", 0)] * (
                    step is not None and "betas" in group
                ):
                    sheet.compute(kind, stage, name, moments, None, adams_update(group["betas"], step, eps))

    def after_step(self, sheet: Sheet, optimizer: Any) -> None:
        """Megatron copies the new weights to the model only later."""
        for stage, name, _, own in self.of(optimizer, sheet) if sheet.settings["weights"] else []:
            sheet.add("param_updated", stage, name, own)


def agreement(gradient: Any, moment: Any) -> list[Any]:
    return [((gradient.sign().flatten() * moment.sign().flatten()).mean(dtype=torch.float32) + 1) / 2]


def adams_update(betas: Any, step: Any, eps: float) -> Callable[[Any, Any], list[Any]]:
    def formula(first: Any, second: Any) -> list[Any]:
        return histogram(first / (1 - betas[0] ** step) / ((second / (1 - betas[1] ** step)).sqrt() + eps))

    return formula
