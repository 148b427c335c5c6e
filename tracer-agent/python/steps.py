"""The job's steps, as its own Python sees them.

An updater is what the job asks to change its weights: a DeepSpeed engine, a Megatron optimizer, or else a torch
optimizer, with or without a GradScaler around it. Being asked ends a step, also when it then declines for an overflow.
"""

from __future__ import annotations

import inspect
import sys
import time
import weakref
from typing import Any, Callable

from .bridge import Part, imported
from .compiler import compiler
from .cycle import Cycle, call_site
from .patches import Beside, instances, loaded, methods, observe

# So many of a group's parameters stand for all, as some may be frozen.
WITNESSES = 8
SCALERS = ["torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler"]


class Step:
    def __init__(self) -> None:
        self.updaters: list[Any] = []
        self.engine: Any = None
        self.scaler: Any = None
        # These three may be tensors on the device.
        self.is_skipped: Any = False
        self.loss_scale: Any = None
        self.gradient_norm: Any = None
        # A time that is in this step for the probes too.
        self.time = 0


class Listener:
    def backward_begins(self, loss: Any) -> None:
        """The loss is None in the earlier stages of a pipeline."""

    def gradients_are_ready(self, updater: Any) -> None:
        """They have been reduced. It may be said more than once."""

    def update_begins(self, updater: Any) -> None:
        """Of an engine or a torch optimizer."""

    def update_ends(self, updater: Any) -> None:
        pass

    def step_ended(self, step: Step) -> None:
        pass

    def step_went_on(self) -> None:
        """What has come since the last end was a part of that step. A further updater has shown that."""


def parameters_of(optimizer: Any) -> list[Any]:
    return [it for group in optimizer.param_groups for it in group["params"]]


class Steps:
    def __init__(self, part: Part, listener: Listener) -> None:
        self.torch, self.part, self.listener = imported("torch"), part, listener
        self.step, self.cycle = Step(), Cycle()
        # A forward pass numbers autograd's nodes. This is the next number at the end of the last update.
        self.nodes = -1
        self.has_gradients = False
        # The engine, Megatron optimizer or scaler that is being called, and how deep torch's optimizers nest.
        self.outer: Any = None
        self.depth, self.runs, self.is_preparing = 0, 0, False
        self.observed: set[str] = set()
        self.outer_codes: set[Any] = set()
        self.compiled: weakref.WeakKeyDictionary[Any, Any] | None = None

        # Changing nn.Module empties CPython's caches for all its subclasses, which is too dear at each compiled call.
        self.eager = Part(part.bridge, part.name)
        part.undo.append(self.eager.stop)
        observe(self.eager, [(self.torch.nn.Module, "zero_grad")], lambda given, _: self.enter_zero_grad(given[0]))

        module = imported("torch.optim.optimizer")
        self.look_for_stacks()
        Beside(part, module, "_global_optimizer_pre_hooks", part.hook(self.enter_optimizer))
        Beside(part, module, "_global_optimizer_post_hooks", part.hook(self.leave_optimizer))
        runner = "_engine_run_backward" if hasattr(self.torch.autograd, "_engine_run_backward") else "backward"
        observe(part, [(self.torch.autograd, runner)], self.enter_backward)
        observe(part, [(module.Optimizer, "zero_grad")], lambda given, _: self.enter_zero_grad(given[0]))
        part.on_compiled_region(self.compiled_region)
        part.on_tick(self.look_for_stacks)

    def look_for_stacks(self) -> None:
        """The job may import them after we came."""
        scaler = next(filter(None, (loaded(it, "GradScaler") for it in SCALERS)), None)
        engine = loaded("deepspeed.runtime.engine", "DeepSpeedEngine")
        megatron = loaded("megatron.core.optimizer", "get_megatron_optimizer")
        if scaler and "scaler" not in self.observed:
            self.observe_outer("scaler", scaler, "step", self.enter_scaler, self.leave_scaler)
        if engine and "engine" not in self.observed:
            self.observe_outer("engine", engine, "_take_model_step", self.enter_engine, self.leave_engine)
        if megatron and "megatron" not in self.observed:
            base = loaded("megatron.core.optimizer.optimizer", "MegatronOptimizer")
            self.observe_outer("megatron", base, "step", self.enter_megatron, self.leave_megatron)
            for owners in methods(base, "prepare_grads"):
                observe(self.part, owners, self.enter_preparation, self.leave_preparation)
        schedules = "megatron.core.pipeline_parallel.schedules"
        if loaded(schedules, "custom_backward") and schedules not in self.observed:
            self.observed.add(schedules)
            observe(self.part, [(sys.modules[schedules], "custom_backward")], self.enter_backward)
        if self.compiled is None and compiler.has_compiled():
            self.eager.stop()
            # Accelerate's only stands for another.
            optimizers = [it for it in instances(self.torch.optim.Optimizer) if "param_groups" in vars(it)]
            self.compiled = weakref.WeakKeyDictionary(dict.fromkeys(optimizers))

    def observe_outer(self, stack: str, base: type, name: str, enter: Callable[..., Any], leave: Any) -> None:
        def enter_outermost(arguments: Any, keywords: Any) -> Any:
            return None if self.outer is not None else enter(*arguments, *keywords.values())

        self.observed.add(stack)
        for owners in methods(base, name):
            if stack != "scaler":
                self.outer_codes.add(getattr(inspect.unwrap(vars(owners[0][0])[name]), "__code__", None))
            observe(self.part, owners, enter_outermost, leave)

    def has_forward(self) -> bool:
        return bool(self.torch._C._autograd._get_sequence_nr() != self.nodes)

    def begin(self, updater: Any) -> None:
        self.has_gradients = False
        if self.cycle.begin(updater, self.has_forward()):
            self.listener.step_ended(self.step)
            self.step = Step()
        if not self.cycle.is_repeated:
            self.step.updaters.append(updater)
            self.step.time = self.step.time or time.time_ns()

    def finish(self, updater: Any) -> None:
        # A closure has a forward pass of its own.
        self.nodes, self.outer = self.torch._C._autograd._get_sequence_nr(), None
        if self.cycle.is_continued:
            self.step, self.cycle.has_ended = Step(), True
            self.listener.step_went_on()
        elif self.cycle.ends_step(updater):
            self.end()

    def end(self) -> None:
        step, self.step, self.cycle.has_ended, self.has_gradients = self.step, Step(), True, False
        self.listener.step_ended(step)

    def enter_backward(self, arguments: Any, keywords: Any) -> None:
        if keywords.get("accumulate_grad", True) and self.torch._C._current_graph_task_id() == -1:
            roots = arguments[0] if arguments and isinstance(arguments[0], (list, tuple)) else arguments[:1]
            is_loss = len(roots) == 1 and isinstance(roots[0], self.torch.Tensor)
            # Megatron shrinks a stage's output to one element, and gives the gradient in its true shape.
            given = [it for it in arguments[1:2] if isinstance(it, self.torch.Tensor)]
            is_loss = is_loss and all(it.numel() == 1 for it in [roots[0], *given])
            self.step.time, self.has_gradients = time.time_ns(), True
            self.listener.backward_begins(roots[0] if is_loss else None)

    def enter_zero_grad(self, owner: Any) -> None:
        """A job that throws away gradients which are not finite has skipped a step by itself."""
        if not self.has_gradients or self.outer is not None or self.depth:
            return
        from .statistics import are_finite

        is_model = isinstance(owner, self.torch.nn.Module)
        gradients = [it.grad for it in (owner.parameters() if is_model else parameters_of(owner))]
        if not are_finite([it for it in gradients if it is not None]):
            self.listener.gradients_are_ready(owner)
            self.step.is_skipped = True
            self.step.updaters += [it for it in [self.cycle.last() if is_model else owner] if it is not None]
            self.end()

    def enter_optimizer(self, optimizer: Any, *_: object) -> None:
        # One that raised was never left.
        if self.depth and self.outer is None and self.has_forward():
            self.depth = 0
        self.depth += 1
        if self.depth > 1:
            return
        if self.outer is None:
            if optimizer not in self.cycle.known and any(code in self.outer_codes for code, _ in call_site()):
                # We came in the middle of an engine's update.
                self.depth = 0
                return
            self.begin(optimizer)
        self.nodes, self.runs = self.torch._C._autograd._get_sequence_nr(), self.runs + 1
        if not self.cycle.is_repeated:
            # A fused optimizer is run all the same, and skips by itself.
            if isinstance(vars(optimizer).get("found_inf"), self.torch.Tensor):
                self.step.is_skipped = optimizer.found_inf
            if self.outer is None or self.outer is not self.step.engine:
                self.listener.gradients_are_ready(optimizer)
                self.listener.update_begins(optimizer)

    def leave_optimizer(self, optimizer: Any, *_: object) -> None:
        self.depth, was_outermost = max(self.depth - 1, 0), self.depth == 1
        if was_outermost and not self.cycle.is_repeated and (self.outer is None or self.outer is not self.step.engine):
            self.listener.update_ends(optimizer)
        if was_outermost and self.outer is None:
            self.finish(optimizer)

    def enter_outer(self, outer: Any, updater: Any) -> None:
        self.begin(updater)
        self.outer, self.depth, self.runs = outer, 0, 0

    def enter_scaler(self, scaler: Any, optimizer: Any = None, *_: object) -> Any:
        if not scaler.is_enabled() or not isinstance(optimizer, self.torch.optim.Optimizer):
            return None
        self.enter_outer(scaler, optimizer)
        self.step.scaler, self.step.loss_scale = scaler, scaler._scale
        return optimizer

    def leave_scaler(self, optimizer: Any, _result: object) -> None:
        if not self.runs:
            self.step.is_skipped = True
            self.listener.gradients_are_ready(optimizer)
        self.finish(optimizer)

    def enter_engine(self, engine: Any, *_: object) -> Any:
        self.enter_outer(engine, engine)
        self.step.engine, self.step.loss_scale = engine, getattr(engine.optimizer, "cur_scale", None)
        self.listener.gradients_are_ready(engine)
        self.listener.update_begins(engine)
        return engine, engine.skipped_steps

    def leave_engine(self, state: Any, _result: object) -> None:
        engine, skipped_before = state
        if engine.skipped_steps > skipped_before:
            self.step.is_skipped = True
        else:
            self.step.gradient_norm = engine.get_global_grad_norm()
            self.listener.update_ends(engine)
        self.finish(engine)

    def enter_megatron(self, optimizer: Any, *_: object) -> Any:
        self.enter_outer(optimizer, optimizer)
        scalers = [getattr(it, "grad_scaler", None) for it in getattr(optimizer, "chained_optimizers", [optimizer])]
        self.step.loss_scale = next((it.scale for it in scalers if it), None)
        return optimizer

    def leave_megatron(self, optimizer: Any, result: Any) -> None:
        if isinstance(result, tuple):
            self.step.is_skipped, self.step.gradient_norm = not result[0], result[1] or None
        self.finish(optimizer)

    def enter_preparation(self, arguments: Any, _keywords: Any) -> Any:
        was_preparing, self.is_preparing = self.is_preparing, True
        return None if was_preparing else arguments[0]

    def leave_preparation(self, optimizer: Any, _result: object) -> None:
        """The masters have their gradients, unscaled and not yet clipped."""
        self.is_preparing = False
        self.listener.gradients_are_ready(optimizer)

    def compiled_region(self, begins: bool) -> None:
        """An optimizer in there calls no hook of ours. That it ran shows in the versions of its parameters."""
        if self.outer is not None or self.depth or not self.compiled:
            return
        for optimizer, before in list(self.compiled.items()):
            groups = [it["params"] for it in optimizer.param_groups]
            versions = [it._version for group in groups for it in group[:: 1 + len(group) // WITNESSES]]
            self.compiled[optimizer] = versions if begins else None
            if not begins and before is not None and versions != before:
                self.nodes = -1
                self.begin(optimizer)
                self.listener.gradients_are_ready(optimizer)
                self.listener.update_ends(optimizer)
                self.finish(optimizer)
