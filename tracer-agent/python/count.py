"""The job's own count of its steps. As a part, it reports that at the end of each."""

from __future__ import annotations

import math
import weakref
from typing import Any

from .bridge import Part, Refusal
from .patches import instances, loaded
from .steps import Listener, Step, Steps


def torch_optimizers(updater: Any) -> list[Any]:
    """Those in a Megatron optimizer, or the updater itself."""
    members = getattr(updater, "chained_optimizers", [updater])
    return [it for it in (getattr(member, "optimizer", member) for member in members) if hasattr(it, "param_groups")]


def updates_of(optimizer: Any) -> int | None:
    holders = [*optimizer.param_groups, *list(optimizer.state.values())[:64]]
    counts = [it["step"] for it in holders if isinstance(it, dict) and it.get("step") is not None]
    is_on_device = counts and getattr(getattr(counts[0], "device", None), "type", "cpu") != "cpu"
    return max(map(int, counts[:1] if is_on_device else counts), default=None)


def earlier_skips(scaler: Any, updates: int) -> int | None:
    """Until its scale has first grown, that tells how often a GradScaler has backed off."""
    if scaler is None or updates >= scaler._growth_interval or not 0 < scaler._backoff_factor < 1:
        return None
    share = float(scaler._scale) / scaler._init_scale
    return round(math.log(share, scaler._backoff_factor)) if 0 < share <= 1 else None


class JobsCount:
    """How many steps have finished, skipped ones too. It is asked at the end of every step."""

    def __init__(self) -> None:
        trainer = loaded("transformers.trainer", "Trainer")
        self.trainers = [weakref.ref(it) for it in instances(trainer)] if trainer else []
        self.finished: int | None = None
        self.is_unknown = False

    def read(self, step: Step) -> tuple[int, str] | None:
        """With whose count it is."""
        for name in ["megatron.training.global_vars", "megatron.global_vars"]:
            iteration = getattr(loaded(name, "_GLOBAL_ARGS"), "curr_iteration", None)
            if isinstance(iteration, int):
                return iteration + 1, "Megatron's"
        if step.engine is not None:
            return step.engine.global_steps, "DeepSpeed's"
        for trainer in (it() for it in self.trainers):
            if getattr(trainer, "is_in_train", False):
                return trainer.state.global_step + 1, "the Trainer's"  # type: ignore[union-attr]
        self.finished = self.first_reading(step) if self.finished is None else self.finished + 1
        return None if self.finished is None else (self.finished, "the optimizer's")

    def read_anew(self) -> None:
        """Another optimizer ends the steps from now on."""
        self.finished = None

    def first_reading(self, step: Step) -> int | None:
        """An optimizer does not count the steps that it skips, and reading its count may wait for the device."""
        counts = (updates_of(it) for updater in reversed(step.updaters) for it in torch_optimizers(updater))
        updates = next((it for it in counts if it is not None), None)
        if updates is None or self.is_unknown:
            return None
        skips, is_skipped = earlier_skips(step.scaler, updates), bool(step.is_skipped)
        # Nothing tells for how long this has gone on.
        self.is_unknown = is_skipped and skips is None
        return None if self.is_unknown else updates + (skips or 0) + is_skipped


class Main(Part, Listener):
    def start(self, settings: dict[str, Any]) -> None:
        self.count, self.steps_without = JobsCount(), 0
        # The probes are not told of the first end then.
        self.is_untold = settings["takes_turns"]
        Steps(self, self)

    def step_went_on(self) -> None:
        self.count.read_anew()

    def step_ended(self, step: Step) -> None:
        if self.is_untold:
            self.is_untold = False
            return
        found = self.count.read(step)
        if found:
            self.say("count", time=step.time, finished=found[0], whose=found[1])
            return
        # The first may have been the end of a step of which we saw only a part.
        self.steps_without += 1
        if self.steps_without > 1:
            names = " and ".join(sorted({type(it).__name__ for it in step.updaters}))
            cause = "it is skipping them" if self.count.is_unknown else f"{names} has none"
            raise Refusal(f"the job keeps no count of its steps: {cause}\nUse --start-step, which counts from now.")
