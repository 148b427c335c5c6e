"""The part that marks the ends of steps in a job whose optimizers take turns. To the probes, all turns look alike."""

from __future__ import annotations

from typing import Any

from .bridge import Part, require_module
from .steps import Step, StepListener, StepObserver


class Main(Part, StepListener):
    """Ends each step with an empty range of torch's profiler, which the probes see."""

    def start(self, settings: dict[str, Any]) -> None:
        # The name for a normal step, and the name for a skipped one.
        self.range_names = settings["ranges"]
        self.is_first_end = True
        StepObserver(self, self)

    def on_step_end(self, step: Step) -> None:
        # Only later is it known whether the first end was really that of a step.
        if not self.is_first_end:
            self.mark_end(is_skipped=step.is_skipped is True)
        self.is_first_end = False

    def on_step_extended(self) -> None:
        self.mark_end(is_skipped=False)

    def mark_end(self, is_skipped: bool) -> None:
        with require_module("torch").autograd.profiler.record_function(self.range_names[is_skipped]):
            pass
