"""Statistics of a model's tensors, for the steps that the tracer's plan names.

Steps are counted from 0, the one under way. Settings and plans take effect between steps.
"""

from __future__ import annotations

import sys
import time
import weakref
from typing import Any

from .activations import Activations, tensors_in
from .bridge import Part, imported
from .collectives import watch_collectives
from .models import Names, watch_calls
from .parameters import Parameters
from .patches import instances, is_compiled, refuse_if_compiled
from .sheet import Sheet
from .steps import JobsCount, Steps

# A job whose optimizer is skipped goes on adding to one step.
MOST_ROWS = 100_000


def needs_calls(settings: dict[str, Any]) -> bool:
    keys = ["forward", "backward", "structure", "stacks", "attention"]
    return settings["linear"] is not None or any(settings[key] for key in keys)


def group_sequence() -> int | None:
    """The same on all ranks at the end of a step."""
    distributed = imported("torch").distributed
    try:
        return int(distributed.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def pipeline_stage() -> int:
    try:
        return int(sys.modules["megatron.core.parallel_state"].get_pipeline_model_parallel_rank())
    except Exception:
        return 0


class Main(Part):
    def start(self, settings: dict[str, Any]) -> None:
        self.settings, self.plan = settings["settings"], settings["plan"]
        self.step, self.count = 0, JobsCount()
        self.sheet: Sheet | None = None
        self.names, self.parameters, self.activations = Names(), Parameters(), Activations(self)
        self.models: list[weakref.ref[Any]] = []
        self.watches: dict[str, Part] = {}
        self.undo += [self.parameters.unhook, self.activations.unhook, lambda: self.watch(set())]
        self.accumulated = self.guarded(self.note_gradient)
        if is_compiled():
            if needs_calls(self.settings) or self.settings["collectives"]:
                refuse_if_compiled()
            for model in sorted(instances(imported("torch").nn.Module), key=lambda it: -len(list(it.modules()))):
                self.name_of(model)
        self.prepare()
        Steps(self, self.ended, self.before, self.after)

    def hear(self, order: dict[str, Any]) -> None:
        self.settings, self.plan = order.get("settings", self.settings), order.get("plan", self.plan)
        self.say("heard", step=self.step)

    def note_gradient(self, parameter: Any) -> None:
        if self.sheet:
            self.parameters.accumulated(self.sheet, parameter)

    def watch(self, wanted: set[str]) -> None:
        """Wrappers are in place only for the steps that need them."""
        for name in set(self.watches) - wanted:
            self.watches.pop(name).stop()
        for name in wanted - set(self.watches):
            part = self.watches[name] = Part(self.bridge, self.name)
            if name == "calls":
                watch_calls(part, self.enter, self.leave)
            else:
                watch_collectives(part, lambda: self.sheet)

    def prepare(self) -> None:
        first, interval, last = self.plan["first"], self.plan["interval"], self.plan["last"]
        is_sampled = first <= self.step <= last and (self.step - first) % interval == 0
        sheet = self.sheet = Sheet(self.settings) if is_sampled else None
        wanted = {"collectives"} if sheet and self.settings["collectives"] else set()
        if (sheet and needs_calls(self.settings)) or (self.step < 2 and not is_compiled()):
            wanted.add("calls")
        self.watch(wanted)
        self.hook_parameters()
        if not self.is_on:
            self.watch(set())
            self.parameters.unhook()

    def hook_parameters(self) -> None:
        if self.sheet and self.sheet.settings["grads"] and not is_compiled():
            self.parameters.hook(self.sheet, self.accumulated)
        else:
            self.parameters.unhook()

    def name_of(self, module: Any) -> tuple[int, str]:
        """With its stage: the place of its model among those that have parameters."""
        found = self.names.find(module)
        if found is None:
            self.names.add(module)
            self.models = [it for it in self.models if it() is not None and self.is_model(it())]
            if next(module.parameters(), None) is not None:
                self.models.append(weakref.ref(module))
                for stage, model in enumerate(self.models):
                    self.parameters.add(model(), stage)
                self.hook_parameters()
            return self.name_of(module)
        return next((stage for stage, it in enumerate(self.models) if it() is found[0]), 0), found[1]

    def is_model(self, module: Any) -> bool:
        found = self.names.find(module)
        return found is not None and found[0] is module

    def enter(self, shared: list[Any], module: Any, arguments: Any, keywords: Any) -> None:
        sheet, (stage, name) = self.sheet, self.name_of(module)
        if sheet and module.training and needs_calls(sheet.settings):
            inputs = [it for it in (*arguments, *keywords.values()) if isinstance(it, imported("torch").Tensor)]
            self.activations.enter(sheet, stage, name, module, inputs)
            shared += [sheet, stage, name, inputs]

    def leave(self, shared: list[Any], module: Any, result: Any) -> None:
        sheet, stage, name, inputs = shared
        self.activations.leave(sheet, stage, name, module, inputs, tensors_in(result))
        if len(sheet.rows) > MOST_ROWS:
            self.report(None, has_ended=False)

    def before(self, optimizer: Any) -> None:
        if self.sheet:
            self.parameters.before_step(self.sheet, optimizer)

    def after(self, optimizer: Any) -> None:
        if self.sheet:
            self.parameters.after_step(self.sheet, optimizer)

    def report(self, optimizer: Any, has_ended: bool) -> None:
        found = self.count.read(optimizer) if has_ended else None
        place = {"step": self.step, "count": found, "sequence": group_sequence(), "stage": pipeline_stage()}
        self.say("step", time=time.time_ns(), has_ended=has_ended, sheet=self.sheet and self.sheet.take(), **place)

    def ended(self, optimizer: Any) -> None:
        self.activations.unhook()
        self.report(optimizer, has_ended=True)
        self.step += 1
        self.prepare()

    def at_exit(self) -> None:
        """Many jobs end themselves at the first NaN, before their optimizer runs."""
        if self.sheet and self.sheet.rows:
            self.report(None, has_ended=False)
