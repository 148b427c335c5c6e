"""Weights, their gradients, and the optimizer's state."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterator

from .bridge import Part
from .compiler import compiler
from .models import bare
from .shards import Shard, engine_shards, is_engine, megatron_masters, megatron_members, torch_shards
from .sheet import Place, Row, Sheet
from .statistics import histogram, torch, unseen


def fsdp_parameters(model: Any) -> Iterator[Any]:
    """FSDP2's record of each: the optimizer has one tensor for it, and autograd another."""
    for module in model.modules():
        state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            yield from group.fsdp_params


class Parameters:
    def __init__(self, part: Part, current: Callable[[], Sheet | None]) -> None:
        self.part, self.current = part, current
        # By the id of each: its stage and name, and itself.
        self.named: dict[int, tuple[int, str, weakref.ref[Any]]] = {}
        # FSDP2 calls the hooks of these itself, after the reduction.
        self.sharded: set[int] = set()
        self.hooks: dict[int, Any] = {}
        # How often each one's gradient was added to in the last step.
        self.batches: dict[tuple[str, int, str], int] = {}
        # Of this step, by the parameter's id.
        self.unreduced: dict[int, Row] = {}
        self.reduced: dict[int, tuple[Row, Any]] = {}
        self.updated: set[int] = set()
        self.owners: dict[int, Any] = {}
        self.unnamed: dict[int, str] = {}

    def add(self, model: Any, stage: int) -> None:
        names = {
            id(parameter): (stage, bare(name), weakref.ref(parameter)) for name, parameter in model.named_parameters()
        }
        for record in fsdp_parameters(model):
            both = [it for it in (record.sharded_param, getattr(record, "_unsharded_param", None)) if it is not None]
            self.sharded.add(id(record.sharded_param))
            for found in [names[id(it)] for it in both if id(it) in names]:
                names.update((id(it), (stage, found[1], weakref.ref(it))) for it in both)
        self.named.update(names)

    def name_of(self, parameter: Any) -> tuple[int, str] | None:
        entry = self.named.get(id(parameter))
        return entry[:2] if entry and entry[2]() is parameter else None

    def living(self) -> list[Any]:
        return [it for it in (entry[2]() for entry in list(self.named.values())) if it is not None]

    def hook(self, sheet: Sheet) -> None:
        """Ours must come before the hook with which a stack starts to reduce."""
        if compiler.compiles_backward():
            self.unhook()
            return
        for parameter in self.living():
            key, place = id(parameter), self.named[id(parameter)][:2]
            is_own = parameter.is_leaf and parameter.requires_grad and key not in self.sharded
            if key in self.hooks or not is_own or not sheet.is_target(*place):
                continue
            if parameter._post_accumulate_grad_hooks:
                hook = functools.partial(self.gradient_arrives, weakref.ref(parameter))
                self.hooks[key] = parameter.register_hook(self.part.hook(hook))
            else:
                self.hooks[key] = parameter.register_post_accumulate_grad_hook(self.part.hook(self.accumulated))

    def unhook(self) -> None:
        while self.hooks:
            self.hooks.popitem()[1].remove()

    def gradient_arrives(self, reference: weakref.ref[Any], gradient: Any) -> None:
        self.accumulated(reference(), gradient)

    def accumulated(self, parameter: Any, arriving: Any = None) -> None:
        sheet, (stage, name) = self.current(), self.named[id(parameter)][:2]
        if sheet is None:
            return
        place, earlier = sheet.next_place("grad_unreduced", stage, name), getattr(parameter, "main_grad", None)
        # Megatron reduces once in a step. Others may after each micro-batch, so that the last has the NaN of any rank.
        is_own_to_the_end = earlier is not None or not torch.distributed.is_initialized()
        if (
            is_own_to_the_end
            and not sheet.settings["micro_batches"]
            and place.micro_step < self.batches.get(place[:3], 0)
        ):
            return
        is_added = getattr(parameter, "grad_added_to_main_grad", False)
        terms = [it for it in ([earlier] if is_added else [earlier, parameter.grad, arriving]) if it is not None]
        with unseen():
            row = sheet.add(place, functools.reduce(torch.add, terms)) if terms else None
        if row and not sheet.settings["micro_batches"]:
            if id(parameter) in self.unreduced:
                self.unreduced[id(parameter)].is_check = True
            self.unreduced[id(parameter)] = row

    def shards(self, updater: Any) -> Iterator[Shard]:
        if is_engine(updater):
            yield from engine_shards(updater)
        elif isinstance(updater, torch.nn.Module):
            yield from (Shard(it, it, it.grad) for it in updater.parameters())
        elif megatron_members(updater):
            for member in megatron_members(updater):
                self.owners.update((id(master), parameter) for master, parameter in megatron_masters(member))
                yield from torch_shards(member.optimizer, self.owners)
        elif hasattr(updater, "state"):
            self.owners.update((id(it.main_param), it) for it in self.living() if hasattr(it, "main_param"))
            yield from torch_shards(updater, self.owners)

    def targets(self, sheet: Sheet, shards: Iterator[Shard]) -> Iterator[tuple[int, str, Shard]]:
        """Those that belong to no model go by their place among such."""
        for shard in shards:
            found = self.name_of(shard.parameter)
            if found is None:
                found = 0, self.unnamed.setdefault(id(shard.parameter), f"param{len(self.unnamed)}")
            if shard.parameter.requires_grad and sheet.is_target(*found):
                yield found[0], found[1], shard

    def record_gradients(self, sheet: Sheet, shards: Iterator[Shard], is_scaled: bool) -> None:
        """The first that a step shows of each, which is before clipping."""
        for stage, name, shard in self.targets(sheet, shards):
            if id(shard.parameter) not in self.reduced:
                row = sheet.add(Place("grad_reduced", stage, name), shard.gradient)
                if row:
                    row.is_scaled = is_scaled
                    self.reduced[id(shard.parameter)] = row, getattr(shard.gradient, "_spec", None)

    def before_update(self, sheet: Sheet, updater: Any, is_skipped: bool = False) -> None:
        """A master may share its storage with the model's weight. Each is then valid only in its own time."""
        wanted = sheet.settings
        if not any(wanted[key] for key in ["weights", "moments", "direction", "updates"]):
            return
        for stage, name, shard in self.targets(sheet, self.shards(updater)):
            if id(shard.parameter) in self.updated:
                continue
            self.updated.add(id(shard.parameter))
            if wanted["weights"]:
                sheet.add(Place("param_origin", stage, name), shard.parameter if is_skipped else shard.master)
            if "exp_avg" in shard.state:
                record_state(sheet, stage, name, shard)
            elif shard.state and (wanted["moments"] or wanted["direction"] or wanted["updates"]):
                sheet.miss("the state of an optimizer that has not Adam's moments", name)

    def after_update(self, sheet: Sheet, updater: Any) -> None:
        """Megatron copies the new weights to the model only later."""
        for stage, name, shard in self.targets(sheet, self.shards(updater)) if sheet.settings["weights"] else []:
            sheet.add(Place("param_updated", stage, name), shard.master)

    def end_step(self, sheet: Sheet | None) -> None:
        self.batches = sheet.counts if sheet else self.batches
        self.unreduced, self.reduced, self.owners, self.updated = {}, {}, {}, set()


def record_state(sheet: Sheet, stage: int, name: str, shard: Shard) -> None:
    wanted, group = sheet.settings, shard.group
    moments = [shard.state["exp_avg"], shard.state.get("exp_avg_sq")]
    if wanted["moments"]:
        sheet.add(Place("exp_avg", stage, name), moments[0])
        sheet.add(Place("exp_avg_sq", stage, name), moments[1])
    if wanted["direction"]:
        with unseen():
            gradient = shard.gradient.to_dense() if getattr(shard.gradient, "is_sparse", False) else shard.gradient
        sheet.compute(Place("mg_direction", stage, name), [gradient, moments[0]], agreement)
    step = shard.state.get("step", group.get("step"))
    if wanted["updates"] and step is not None and "betas" in group:
        for kind, eps in [("update", group.get("eps", 0)), ("ratio", 0)]:
            sheet.compute(Place(kind, stage, name), moments, adams_update(group["betas"], step, eps))


def agreement(gradient: Any, moment: Any) -> list[Any]:
    return [((gradient.sign().flatten() * moment.sign().flatten()).mean(dtype=torch.float32) + 1) / 2]


def adams_update(betas: Any, step: Any, eps: float) -> Callable[[Any, Any], list[Any]]:
    def formula(first: Any, second: Any) -> list[Any]:
        return histogram(first / (1 - betas[0] ** step) / ((second / (1 - betas[1] ** step)).sqrt() + eps))

    return formula
