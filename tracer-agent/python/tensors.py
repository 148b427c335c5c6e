"""Statistics of a model's tensors, for the steps that the tracer's plan names.

Steps are counted from 0, the one under way. Settings and plans take effect between steps.
"""

from __future__ import annotations

import time
import weakref
from typing import Any

from .activations import Activations
from .bridge import Part
from .clipping import watch_clipping
from .collectives import Collectives
from .compiler import compiler
from .count import JobsCount
from .evidence import Evidence
from .figures import Figures
from .layout import Layout, group_sequence, world_size
from .models import Call, Calls, Names
from .parameters import Parameters
from .patches import instances
from .shards import Shard, is_engine
from .sheet import Sheet
from .statistics import torch
from .steps import Listener, Step, Steps
from .waits import Waits

# A step that has so many rows, or has taken this long and so many times as long as the last, is sent in parts.
MOST_ROWS = 100_000
OVERDUE_S, OVERDUE_FACTOR = 10, 10
# The models are looked for in the first steps, the first of which is only a part of one.
FINDING_STEPS = 2


def needs_calls(settings: dict[str, Any]) -> bool:
    keys = ["forward", "backward", "structure", "stacks", "attention"]
    return settings["linear"] is not None or any(settings[key] for key in keys)


class Main(Part, Listener):
    def start(self, settings: dict[str, Any]) -> None:
        self.settings, self.plan = settings["settings"], settings["plan"]
        self.step, self.count = 0, JobsCount()
        self.sheet: Sheet | None = None
        self.names, self.waits, self.evidence = Names(self.note_models), Waits(self.current), Evidence(self)
        self.layout, self.parameters = Layout(self.names), Parameters(self, self.current)
        self.activations = Activations(self, self.waits, self.evidence)
        self.collectives = Collectives(self.current, self.waits)
        self.figures = Figures(self.layout)
        self.calls: Calls | None = None
        # In this step: the modules in whose call a compiled function ran, and whether one ran outside all.
        self.compiling: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_compiled_outside = self.has_searched = self.has_skipped = False
        self.uncalled_models: list[weakref.ref[Any]] = []
        self.reported_at, self.last_length = time.monotonic(), 0.0
        self.watches: dict[str, Part] = {}
        self.undo += [self.parameters.unhook, self.activations.unhook, lambda: self.watch(set())]
        watch_clipping(self, self.before_clipping, self.figures.note_norm)
        self.on_compiled_region(self.compiled_region)
        self.on_tick(self.find_compiled_models)
        self.prepare()
        Steps(self, self)

    def current(self) -> Sheet | None:
        return self.sheet

    def hear(self, order: dict[str, Any]) -> None:
        self.settings, self.plan = order.get("settings", self.settings), order.get("plan", self.plan)
        self.say("heard", step=self.step)

    def watch(self, wanted: set[str]) -> None:
        """Patches are in place only for the steps that need them."""
        for name in set(self.watches) - wanted:
            self.watches.pop(name).stop()
        for name in wanted - set(self.watches):
            part = self.watches[name] = Part(self.bridge, self.name)
            if name == "calls":
                self.calls = Calls(part, self.names, self.enter, self.leave)
                self.layout.watch(part)
            elif name == "waits":
                self.waits.watch(part)
            else:
                self.collectives.watch(part)

    def prepare(self) -> None:
        first, interval, last = self.plan["first"], self.plan["interval"], self.plan["last"]
        is_sampled = first <= self.step <= last and (self.step - first) % interval == 0
        settings = self.settings
        if self.has_skipped and not settings["forward"]:
            # If that goes on, the module that is its cause is found without being asked for.
            settings = {**settings, "forward": True, "backward": True, "every_module": True}
        self.sheet = Sheet(settings, self.settings) if is_sampled else None
        wanted = {"calls"} if self.step < FINDING_STEPS else set()
        if is_sampled and needs_calls(settings):
            wanted |= {"calls", "waits"}
        if is_sampled and self.settings["collectives"]:
            wanted |= {"collectives", "waits"}
        self.watch(wanted)
        self.hook_parameters()
        if not self.is_on:
            self.watch(set())
            self.parameters.unhook()

    def hook_parameters(self) -> None:
        if self.sheet and self.sheet.settings["grads"]:
            self.parameters.hook(self.sheet)
        else:
            self.parameters.unhook()

    def note_models(self) -> None:
        for stage, model in enumerate(self.names.models()):
            self.parameters.add(model, stage)
        self.layout.note_models()
        self.hook_parameters()

    def find_compiled_models(self) -> None:
        """One that is called only inside compiled functions shows us no call."""
        if not self.has_searched and compiler.has_compiled():
            self.has_searched = True
            modules = [it for it in instances(torch.nn.Module) if "_modules" in vars(it)]
            held = {id(child) for it in modules for child in list(it._modules.values())}
            self.uncalled_models = [weakref.ref(it) for it in modules if id(it) not in held]

    def name_compiled_models(self, updater: Any) -> None:
        unnamed = {
            id(it.parameter) for it in self.parameters.shards(updater) if not self.parameters.name_of(it.parameter)
        }
        references, self.uncalled_models = self.uncalled_models, []
        models = [it for it in (reference() for reference in references) if it is not None]
        for model in sorted(models, key=lambda it: -len(list(it.modules()))):
            own = set(map(id, model.parameters()))
            if own & unnamed:
                unnamed -= own
                self.names.add(model)
            else:
                self.uncalled_models += [weakref.ref(model)] if self.step < FINDING_STEPS else []

    def compiled_region(self, begins: bool) -> None:
        if begins and self.sheet and self.calls and "calls" in self.watches:
            call = self.calls.current()
            if call:
                self.compiling.add(call.module)
            else:
                self.has_compiled_outside = True

    def name_compiled_modules(self, sheet: Sheet) -> None:
        outer = [*self.compiling, *(self.names.models() if self.has_compiled_outside else [])]
        for module in (it for each in outer for it in self.activations.uncalled(each)):
            name = self.names.find(module)[1] or type(module).__name__
            inner = [self.names.find(it) for it in module.modules()]
            if sheet.settings["every_module"] or any(
                sheet.is_target(self.names.stage_of(it[0]), it[1]) for it in inner
            ):
                sheet.miss("inside torch.compile", name)

    def enter(self, call: Call, arguments: Any, keywords: Any) -> None:
        if self.sheet and needs_calls(self.sheet.settings):
            if call.caller is None:
                self.report_if_overdue()
            self.activations.enter(self.sheet, call, arguments, keywords)

    def leave(self, call: Call, result: Any) -> None:
        self.layout.note_output(result)
        if call.note:
            self.activations.leave(call, result)

    def before_clipping(self, parameters: list[Any]) -> None:
        if self.sheet and self.sheet.settings["grads"]:
            shards = (Shard(it, it, it.grad) for it in parameters if self.parameters.name_of(it))
            self.parameters.record_gradients(self.sheet, shards, is_scaled=False)

    def backward_begins(self, loss: Any) -> None:
        if self.sheet:
            self.report_if_overdue()
            self.figures.note_loss(self.sheet, loss)

    def gradients_are_ready(self, updater: Any) -> None:
        if self.uncalled_models:
            self.name_compiled_models(updater)
        if self.sheet:
            self.figures.note_learning_rate(updater)
        if self.sheet and self.sheet.settings["grads"]:
            # A fused optimizer is given the scale, and divides by itself.
            is_scaled = is_engine(updater) or vars(updater).get("grad_scale") is not None
            self.parameters.record_gradients(self.sheet, self.parameters.shards(updater), is_scaled)

    def update_begins(self, updater: Any) -> None:
        if self.sheet:
            self.parameters.before_update(self.sheet, updater)

    def update_ends(self, updater: Any) -> None:
        if self.sheet:
            self.parameters.after_update(self.sheet, updater)

    def step_ended(self, step: Step) -> None:
        if self.sheet and step.is_skipped is True:
            for updater in step.updaters:
                self.parameters.before_update(self.sheet, updater, is_skipped=True)
        self.has_skipped = step.is_skipped is True
        self.last_length = time.monotonic() - self.reported_at
        self.report(step)
        self.step += 1
        self.begin_step()

    def step_went_on(self) -> None:
        self.count.read_anew()
        self.begin_step()

    def begin_step(self) -> None:
        self.activations.unhook()
        self.parameters.end_step(self.sheet)
        self.figures.clear()
        self.compiling.clear()
        self.has_compiled_outside = False
        self.prepare()

    def report_if_overdue(self) -> None:
        """A job may leave out its update for good, in a way that we cannot see."""
        patience = max(OVERDUE_S, OVERDUE_FACTOR * self.last_length)
        if self.sheet and (len(self.sheet.rows) > MOST_ROWS or time.monotonic() - self.reported_at > patience):
            self.report(None)

    def report(self, step: Step | None) -> None:
        """With no step, it is a part of one."""
        sheet, described = self.sheet, None
        if sheet:
            if step:
                self.waits.end_step(sheet)
                self.name_unseen(sheet)
            described = self.figures.describe(sheet, step, list(self.parameters.reduced.values()))
            described["saved"] = self.evidence.send(bool(described["is_overflow"]))
            described["layers"] = [
                [stage, sheet.shown(own), sheet.shown(whole)] for stage, own, whole in self.layout.layers
            ]
        self.reported_at = time.monotonic()
        self.say(
            "step",
            step=self.step,
            time=time.time_ns(),
            has_ended=step is not None,
            count=step and self.count.read(step),
            sequence=group_sequence(),
            stage=self.layout.stage(step and step.engine),
            world=world_size(),
            sheet=described,
        )

    def name_unseen(self, sheet: Sheet) -> None:
        if needs_calls(sheet.asked):
            self.name_compiled_modules(sheet)
        if sheet.settings["collectives"] and self.collectives.has_python_groups:
            sheet.miss("the job has a process group that is written in Python", "collectives")
        if sheet.settings["collectives"] and self.layout.has_ddp and not sheet.settings["grads"]:
            sheet.miss("started in C++; --grads shows what goes in and comes out", "DDP's all-reduces")

    def at_exit(self) -> None:
        """Many jobs end themselves at the first NaN, before their optimizer runs."""
        if self.sheet and self.sheet.rows:
            self.report(None)
