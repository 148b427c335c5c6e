"""Observes the job's steps, as its own Python sees them.

An updater is what the job asks to change its weights: a DeepSpeed engine, a Megatron optimizer, or else a torch
optimizer, with or without a GradScaler around it. That request ends a step, even if the update is then skipped.
"""

from __future__ import annotations

import inspect
import sys
import time
import weakref
from typing import Any, Callable

from .bridge import Part, require_module
from .compiler import compile_guard, walk_stack
from .patches import HookTableProxy, find_global, instances_of, method_owners, observe
from .update_cycle import UpdateCycle, call_site

# About this many of a group's parameters are checked for an update. One is not enough, as some may be frozen.
CHECKED_PARAMETERS = 8
SCALER_MODULES = ["torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler"]
MEGATRON_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
# What torch gives as the id of the backward pass when there is none.
NO_BACKWARD_PASS = -1
# No node of autograd has this number, so a forward pass counts as having run since.
NO_NODE = -1


class Step:
    """What is known about one step of the job."""

    def __init__(self) -> None:
        self.updaters: list[Any] = []
        # The DeepSpeed engine and the GradScaler, if the step used them.
        self.engine: Any = None
        self.scaler: Any = None
        # These three may be tensors on the device.
        self.is_skipped: Any = False
        self.loss_scale: Any = None
        self.gradient_norm: Any = None
        # A time that lies in this step for the probes too.
        self.time = 0


class StepListener:
    """The calls that a StepObserver makes, on the job's threads."""

    def on_backward_start(self, loss: Any) -> None:
        """The loss is None in the earlier stages of a pipeline."""

    def on_gradients_ready(self, updater: Any) -> None:
        """The gradients have been reduced. This may be called more than once in a step."""

    def on_update_start(self, updater: Any) -> None:
        """The updater is a DeepSpeed engine or a torch optimizer."""

    def on_update_end(self, updater: Any) -> None:
        """The updater has changed the weights."""

    def on_step_end(self, step: Step) -> None:
        """The step's last update is done, or was skipped."""

    def on_step_extended(self) -> None:
        """A further updater has shown that everything since the last end still belonged to that step."""


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def enclosing_scaler() -> Any:
    """Returns the GradScaler in whose `step` this thread is, if that is enabled."""
    for frame in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "step" and frame.f_code.co_filename.endswith("grad_scaler.py"):
            scaler = frame.f_locals.get("self")
            return scaler if getattr(scaler, "_enabled", False) else None
    return None


class StepObserver:
    """Patches the job's updaters and its backward pass until `part` stops, and tells the listener what they do."""

    def __init__(self, part: Part, listener: StepListener) -> None:
        self.torch = require_module("torch")
        self.part = part
        self.listener = listener
        self.step = Step()
        self.cycle = UpdateCycle()
        # A forward pass numbers autograd's nodes. This is the number that was next when the last update ended.
        self.next_node = NO_NODE
        self.has_gradients = False
        # The engine, Megatron optimizer or scaler that is being called. Torch's optimizers run inside that call.
        self.outer: Any = None
        # How deeply the calls of torch's optimizers are nested now, and how many were made in the outer call.
        self.optimizer_depth = 0
        self.optimizer_calls = 0
        self.is_preparing_gradients = False
        # The job runs while we patch it. An outer call whose optimizer we could not see would look like a skipped step.
        self.sees_optimizers = False
        self.patched_frameworks: set[str] = set()
        # The code of the outer calls, to recognise one that began before it was patched.
        self.outer_codes: set[Any] = set()
        # Once the job has compiled anything: its optimizers, with their parameters' versions when a region began.
        self.versions_by_optimizer: weakref.WeakKeyDictionary[Any, Any] | None = None

        # Changing nn.Module empties CPython's caches for all its subclasses. That costs too much at each compiled call,
        # so this patch has a part of its own, which is stopped if the job compiles.
        self.eager_only = Part(part.bridge, part.name)
        part.undo_actions.append(self.eager_only.stop)
        observe(self.eager_only, [(self.torch.nn.Module, "zero_grad")], self.enter_zero_grad)

        module = require_module("torch.optim.optimizer")
        self.patch_frameworks()
        HookTableProxy(part, module, "_global_optimizer_pre_hooks", part.hook(self.enter_optimizer))
        HookTableProxy(part, module, "_global_optimizer_post_hooks", part.hook(self.leave_optimizer))
        self.sees_optimizers = True
        backward = "_engine_run_backward" if hasattr(self.torch.autograd, "_engine_run_backward") else "backward"
        observe(part, [(self.torch.autograd, backward)], self.enter_backward)
        observe(part, [(module.Optimizer, "zero_grad")], self.enter_zero_grad)
        part.add_region_listener(self.on_compiled_region)
        part.add_tick_callback(self.patch_frameworks)

    def patch_frameworks(self) -> None:
        """This runs at every tick, because the job may import a framework or start to compile after we came."""
        scaler = next(filter(None, (find_global(module, "GradScaler") for module in SCALER_MODULES)), None)
        engine = find_global("deepspeed.runtime.engine", "DeepSpeedEngine")
        megatron = find_global("megatron.core.optimizer", "get_megatron_optimizer")
        if scaler and "scaler" not in self.patched_frameworks:
            self.observe_outer("scaler", scaler, "step", self.enter_scaler, self.leave_scaler)
        if engine and "engine" not in self.patched_frameworks:
            self.observe_outer("engine", engine, "_take_model_step", self.enter_engine, self.leave_engine)
        if megatron and "megatron" not in self.patched_frameworks:
            base = find_global("megatron.core.optimizer.optimizer", "MegatronOptimizer")
            self.observe_outer("megatron", base, "step", self.enter_megatron, self.leave_megatron)
            for owners in method_owners(base, "prepare_grads"):
                observe(self.part, owners, self.enter_prepare_grads, self.leave_prepare_grads)
        if find_global(MEGATRON_SCHEDULES, "custom_backward") and MEGATRON_SCHEDULES not in self.patched_frameworks:
            self.patched_frameworks.add(MEGATRON_SCHEDULES)
            observe(self.part, [(sys.modules[MEGATRON_SCHEDULES], "custom_backward")], self.enter_backward)
        if self.versions_by_optimizer is None and compile_guard.has_compiled():
            self.eager_only.stop()
            # Accelerate's optimizer only wraps another, and has no groups of its own.
            optimizers = [
                optimizer for optimizer in instances_of(self.torch.optim.Optimizer) if "param_groups" in vars(optimizer)
            ]
            self.versions_by_optimizer = weakref.WeakKeyDictionary(dict.fromkeys(optimizers))

    def observe_outer(self, framework: str, base: type, method: str, enter: Callable[..., Any], leave: Any) -> None:
        """Observes the calls of a method and its overrides that are not inside another outer call."""

        def enter_outermost(arguments: Any, keywords: Any) -> Any:
            is_followed = self.sees_optimizers and self.outer is None
            return enter(*arguments, *keywords.values()) if is_followed else None

        self.patched_frameworks.add(framework)
        for owners in method_owners(base, method):
            if framework != "scaler":
                cls, _ = owners[0]
                self.outer_codes.add(getattr(inspect.unwrap(vars(cls)[method]), "__code__", None))
            observe(self.part, owners, enter_outermost, leave)

    def next_node_number(self) -> Any:
        return self.torch._C._autograd._get_sequence_nr()

    def has_forward(self) -> bool:
        """Whether a forward pass has run since the last update."""
        return bool(self.next_node_number() != self.next_node)

    def is_in_engine(self) -> bool:
        return self.outer is not None and self.outer is self.step.engine

    def begin_update(self, updater: Any) -> None:
        self.has_gradients = False
        has_previous_step_ended = self.cycle.begin_update(updater, self.has_forward())
        if has_previous_step_ended:
            self.listener.on_step_end(self.step)
            self.step = Step()
        if not self.cycle.is_repeated:
            self.step.updaters.append(updater)
            self.step.time = self.step.time or time.time_ns()

    def finish_update(self, updater: Any) -> None:
        # An optimizer's closure has a forward pass of its own, which must not count as the next step's.
        self.next_node = self.next_node_number()
        self.outer = None
        if self.cycle.is_extension:
            self.step = Step()
            self.cycle.has_step_ended = True
            self.listener.on_step_extended()
        elif self.cycle.ends_step(updater):
            self.end_step()

    def end_step(self) -> None:
        step = self.step
        self.step = Step()
        self.cycle.has_step_ended = True
        self.has_gradients = False
        self.listener.on_step_end(step)

    def enter_backward(self, arguments: Any, keywords: Any) -> None:
        """`autograd.grad`, and a backward pass inside another, are ignored."""
        if not keywords.get("accumulate_grad", True) or self.torch._C._current_graph_task_id() != NO_BACKWARD_PASS:
            return
        roots = arguments[0] if arguments and isinstance(arguments[0], (list, tuple)) else arguments[:1]
        has_one_root = len(roots) == 1 and isinstance(roots[0], self.torch.Tensor)
        # Megatron shrinks a stage's output to one element, and gives the gradient in its true shape.
        root_gradients = [argument for argument in arguments[1:2] if isinstance(argument, self.torch.Tensor)]
        is_loss = has_one_root and all(tensor.numel() == 1 for tensor in [roots[0], *root_gradients])
        self.step.time = time.time_ns()
        self.has_gradients = True
        self.listener.on_backward_start(roots[0] if is_loss else None)

    def enter_zero_grad(self, arguments: Any, _keywords: Any) -> None:
        """A job that throws away gradients which are not finite has skipped a step by itself."""
        owner = arguments[0]
        if not self.has_gradients or self.outer is not None or self.optimizer_depth:
            return
        # Most parts never get here, and need not compile that file.
        from .statistics import are_finite

        is_model = isinstance(owner, self.torch.nn.Module)
        gradients = [parameter.grad for parameter in (owner.parameters() if is_model else parameters_of(owner))]
        if not are_finite([gradient for gradient in gradients if gradient is not None]):
            self.listener.on_gradients_ready(owner)
            self.step.is_skipped = True
            updater = self.cycle.last_updater() if is_model else owner
            if updater is not None:
                self.step.updaters.append(updater)
            self.end_step()

    def enter_optimizer(self, optimizer: Any, *_: object) -> None:
        # After an optimizer has raised, `leave_optimizer` was not called.
        if self.optimizer_depth and self.outer is None and self.has_forward():
            self.optimizer_depth = 0
        self.optimizer_depth += 1
        if self.optimizer_depth > 1:
            return
        if self.outer is None:
            is_new = optimizer not in self.cycle.known_updaters
            if is_new and any(code in self.outer_codes for code, _ in call_site()):
                # We came in the middle of an engine's update.
                self.optimizer_depth = 0
                return
            self.begin_update(optimizer)
            if is_new:
                # We may have come in the middle of its call. The job's count needs its scale.
                self.step.scaler = enclosing_scaler()
        self.next_node = self.next_node_number()
        self.optimizer_calls += 1
        if not self.cycle.is_repeated:
            # A fused optimizer is called even after an overflow, and skips the update by itself.
            if isinstance(vars(optimizer).get("found_inf"), self.torch.Tensor):
                self.step.is_skipped = optimizer.found_inf
            if not self.is_in_engine():
                self.listener.on_gradients_ready(optimizer)
                self.listener.on_update_start(optimizer)

    def leave_optimizer(self, optimizer: Any, *_: object) -> None:
        was_outermost = self.optimizer_depth == 1
        self.optimizer_depth = max(self.optimizer_depth - 1, 0)
        if was_outermost and not self.cycle.is_repeated and not self.is_in_engine():
            self.listener.on_update_end(optimizer)
        if was_outermost and self.outer is None:
            self.finish_update(optimizer)

    def enter_outer(self, outer: Any, updater: Any) -> None:
        self.begin_update(updater)
        self.outer = outer
        self.optimizer_depth = 0
        self.optimizer_calls = 0

    def enter_scaler(self, scaler: Any, optimizer: Any = None, *_: object) -> Any:
        if not scaler.is_enabled() or not isinstance(optimizer, self.torch.optim.Optimizer):
            return None
        self.enter_outer(scaler, optimizer)
        self.step.loss_scale = scaler._scale
        self.step.scaler = scaler
        return optimizer

    def leave_scaler(self, optimizer: Any, _result: object) -> None:
        if not self.optimizer_calls:
            self.step.is_skipped = True
            self.listener.on_gradients_ready(optimizer)
        self.finish_update(optimizer)

    def enter_engine(self, engine: Any, *_: object) -> Any:
        self.enter_outer(engine, engine)
        self.step.loss_scale = getattr(engine.optimizer, "cur_scale", None)
        self.step.engine = engine
        self.listener.on_gradients_ready(engine)
        self.listener.on_update_start(engine)
        return engine, engine.skipped_steps

    def leave_engine(self, state: Any, _result: object) -> None:
        engine, skipped_before = state
        if engine.skipped_steps > skipped_before:
            self.step.is_skipped = True
        else:
            self.step.gradient_norm = engine.get_global_grad_norm()
            self.listener.on_update_end(engine)
        self.finish_update(engine)

    def enter_megatron(self, optimizer: Any, *_: object) -> Any:
        self.enter_outer(optimizer, optimizer)
        members = getattr(optimizer, "chained_optimizers", [optimizer])
        scalers = [getattr(member, "grad_scaler", None) for member in members]
        self.step.loss_scale = next((scaler.scale for scaler in scalers if scaler), None)
        return optimizer

    def leave_megatron(self, optimizer: Any, result: Any) -> None:
        if isinstance(result, tuple):
            has_updated, gradient_norm = result[:2]
            self.step.is_skipped = not has_updated
            self.step.gradient_norm = gradient_norm or None
        self.finish_update(optimizer)

    def enter_prepare_grads(self, arguments: Any, _keywords: Any) -> Any:
        """Only the outermost of nested calls counts."""
        is_nested = self.is_preparing_gradients
        self.is_preparing_gradients = True
        return None if is_nested else arguments[0]

    def leave_prepare_grads(self, optimizer: Any, _result: object) -> None:
        """The master weights now have their gradients, unscaled and not yet clipped."""
        self.is_preparing_gradients = False
        self.listener.on_gradients_ready(optimizer)

    def on_compiled_region(self, begins: bool) -> None:
        """An optimizer in a compiled region calls no hook of ours. The versions of its parameters show that it ran."""
        if self.outer is not None or self.optimizer_depth or not self.versions_by_optimizer:
            return
        for optimizer, versions_before in list(self.versions_by_optimizer.items()):
            groups = [group["params"] for group in optimizer.param_groups]
            versions = [
                parameter._version for group in groups for parameter in group[:: 1 + len(group) // CHECKED_PARAMETERS]
            ]
            self.versions_by_optimizer[optimizer] = versions if begins else None
            if not begins and versions_before is not None and versions != versions_before:
                self.next_node = NO_NODE
                self.begin_update(optimizer)
                self.listener.on_gradients_ready(optimizer)
                self.listener.on_update_end(optimizer)
                self.finish_update(optimizer)
