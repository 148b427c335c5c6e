"""Reads the job's own count of its steps. As a part, it reports that count at the end of each step."""

from __future__ import annotations

import math
import weakref
from typing import Any

from .bridge import Part, Refusal
from .patches import find_global, instances_of
from .steps import Step, StepListener, StepObserver

MEGATRON_GLOBALS = ["megatron.training.global_vars", "megatron.global_vars"]
# An optimizer's count is looked for in the state of at most this many parameters.
MAX_STATES_READ = 64


def torch_optimizers(updater: Any) -> list[Any]:
    """Returns the torch optimizers inside a Megatron optimizer, or else the updater itself."""
    members = getattr(updater, "chained_optimizers", [updater])
    optimizers = (getattr(member, "optimizer", member) for member in members)
    return [optimizer for optimizer in optimizers if hasattr(optimizer, "param_groups")]


def update_count(optimizer: Any) -> int | None:
    """Returns how many updates the optimizer has made, if it counts them."""
    entries = [*optimizer.param_groups, *list(optimizer.state.values())[:MAX_STATES_READ]]
    counts = [entry["step"] for entry in entries if isinstance(entry, dict) and entry.get("step") is not None]
    # Each count on a device costs a transfer, so only one of those is read.
    is_on_device = counts and getattr(getattr(counts[0], "device", None), "type", "cpu") != "cpu"
    return max(map(int, counts[:1] if is_on_device else counts), default=None)


def earlier_skips(scaler: Any, updates: int) -> int | None:
    """Returns how many steps a GradScaler has skipped. Its scale shows that, but only until it has first grown."""
    if scaler is None or updates >= scaler._growth_interval or not 0 < scaler._backoff_factor < 1:
        return None
    share_of_first_scale = float(scaler._scale) / scaler._init_scale
    if not 0 < share_of_first_scale <= 1:
        return None
    return round(math.log(share_of_first_scale, scaler._backoff_factor))


class JobCounter:
    """Knows how many steps the job has finished, skipped ones included. It must be read at the end of every step."""

    def __init__(self) -> None:
        trainer_class = find_global("transformers.trainer", "Trainer")
        self.trainers = [weakref.ref(trainer) for trainer in instances_of(trainer_class)] if trainer_class else []
        # The count that began with the optimizer's. It is used if no framework has one.
        self.finished: int | None = None
        # The job was skipping steps when we came, and nothing shows how many.
        self.is_unknown = False

    def read(self, step: Step) -> tuple[int, str] | None:
        """Returns the count, and who keeps it."""
        for module in MEGATRON_GLOBALS:
            iteration = getattr(find_global(module, "_GLOBAL_ARGS"), "curr_iteration", None)
            if isinstance(iteration, int):
                return iteration + 1, "Megatron's"
        if step.engine is not None:
            return step.engine.global_steps, "DeepSpeed's"
        for reference in self.trainers:
            trainer = reference()
            if getattr(trainer, "is_in_train", False):
                return trainer.state.global_step + 1, "the Trainer's"  # type: ignore[union-attr]
        self.finished = self.read_from_optimizer(step) if self.finished is None else self.finished + 1
        return None if self.finished is None else (self.finished, "the optimizer's")

    def reset(self) -> None:
        """Forgets the count, because another optimizer ends the steps from now on."""
        self.finished = None

    def read_from_optimizer(self, step: Step) -> int | None:
        """This is done only once: an optimizer does not count skipped steps, and reading may wait for the device."""
        optimizers = (optimizer for updater in reversed(step.updaters) for optimizer in torch_optimizers(updater))
        updates = next((count for count in map(update_count, optimizers) if count is not None), None)
        if updates is None or self.is_unknown:
            return None
        skips = earlier_skips(step.scaler, updates)
        is_skipped = bool(step.is_skipped)
        self.is_unknown = is_skipped and skips is None
        return None if self.is_unknown else updates + (skips or 0) + is_skipped


class Main(Part, StepListener):
    """Sends the job's count at the end of each step, and fails if the job keeps none."""

    def start(self, settings: dict[str, Any]) -> None:
        self.counter = JobCounter()
        self.steps_without_count = 0
        # If optimizers take turns, turns.py does not show the first end to the probes.
        self.ignores_next_end = settings["takes_turns"]
        StepObserver(self, self)

    def on_step_extended(self) -> None:
        self.counter.reset()

    def on_step_end(self, step: Step) -> None:
        if self.ignores_next_end:
            self.ignores_next_end = False
            return
        count = self.counter.read(step)
        if count:
            finished, owner = count
            self.emit("count", time=step.time, finished=finished, whose=owner)
            return
        # The first end proves nothing, because we may have seen only a part of that step.
        self.steps_without_count += 1
        if self.steps_without_count > 1:
            names = " and ".join(sorted({type(updater).__name__ for updater in step.updaters}))
            cause = "it is skipping them" if self.counter.is_unknown else f"{names} has none"
            raise Refusal(f"the job keeps no count of its steps: {cause}", "Use --start-step, which counts from now.")
