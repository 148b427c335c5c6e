"""Ends each step with a range, for a job whose optimizers take turns. To the probes they all look alike."""

from __future__ import annotations

from typing import Any

from .bridge import Part, imported
from .steps import Listener, Step, Steps


class Main(Part, Listener):
    def start(self, settings: dict[str, Any]) -> None:
        self.ranges, self.is_first = settings["ranges"], True
        Steps(self, self)

    def step_ended(self, step: Step) -> None:
        """Whether the first was the end of a step shows only later."""
        if not self.is_first:
            self.mark(step.is_skipped is True)
        self.is_first = False

    def step_went_on(self) -> None:
        self.mark(False)

    def mark(self, is_skipped: bool) -> None:
        with imported("torch").autograd.profiler.record_function(self.ranges[is_skipped]):
            pass
