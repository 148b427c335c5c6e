"""The job's steps, as its own Python sees them, and its own count of them."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .bridge import Part, imported
from .patches import Beside, instances

Listener = Callable[[Any], object]


def ignore(_optimizer: Any) -> None:
    pass


class Steps:
    """Optimizers with no forward pass between them are one step. It ends with as many calls as the last one had."""

    def __init__(self, part: Part, ended: Listener, before: Listener = ignore, after: Listener = ignore) -> None:
        self.torch, module = imported("torch"), imported("torch.optim.optimizer")
        self.ended, self.before, self.after = ended, before, after
        self.calls, self.usual_calls, self.nodes = 0, 1, -1
        self.has_ended = True
        self.depth = 0
        Beside(part, module, "_global_optimizer_pre_hooks", part.guarded(self.enter))
        Beside(part, module, "_global_optimizer_post_hooks", part.guarded(self.leave))

    def enter(self, optimizer: Any, *_: object) -> None:
        # A forward pass numbers autograd's nodes. That also tells of a step that raised, and so was never left.
        nodes = self.torch._C._autograd._get_sequence_nr()
        if nodes != self.nodes or self.calls > 4096:
            if not self.has_ended:
                self.ended(optimizer)
            self.usual_calls, self.calls, self.depth, self.has_ended = max(self.calls, 1), 0, 0, False
        self.nodes, self.depth = nodes, self.depth + 1
        if self.depth == 1:
            self.calls += 1
            if not self.has_ended:
                self.before(optimizer)

    def leave(self, optimizer: Any, *_: object) -> None:
        self.depth, was_outermost = max(self.depth - 1, 0), self.depth == 1
        # A closure has a forward pass of its own.
        self.nodes = self.torch._C._autograd._get_sequence_nr()
        if was_outermost and not self.has_ended:
            self.after(optimizer)
            if self.calls >= self.usual_calls:
                self.has_ended = True
                self.ended(optimizer)


class JobsCount:
    """How many steps have finished, asked just after an optimizer's step."""

    def __init__(self) -> None:
        engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
        self.engines = instances(engine) if engine else []
        self.is_costly = False

    def read(self, optimizer: Any) -> tuple[int, str] | None:
        """With whose count it is. One that is on the device is read only once, as that waits for the device."""
        for name in ["megatron.training.global_vars", "megatron.global_vars"]:
            iteration = getattr(getattr(sys.modules.get(name), "_GLOBAL_ARGS", None), "curr_iteration", None)
            if isinstance(iteration, int):
                return iteration + 1, "Megatron's"
        for engine in self.engines:
            if getattr(engine, "optimizer", None) is not None:
                return engine.global_steps + 1, "DeepSpeed's"
        holders = [*optimizer.param_groups, *list(optimizer.state.values())[:64]]
        counts = [it["step"] for it in holders if isinstance(it, dict) and it.get("step") is not None]
        if not counts or self.is_costly:
            return None
        self.is_costly = getattr(getattr(counts[0], "device", None), "type", "cpu") != "cpu"
        return max(map(int, counts[:1] if self.is_costly else counts)), "the optimizer's"
