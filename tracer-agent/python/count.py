"""Reports the job's own step number at the end of each step."""

from __future__ import annotations

import time
from typing import Any

from .bridge import Part, Refusal
from .steps import JobsCount, Steps


class Main(Part):
    def start(self, settings: dict[str, Any]) -> None:
        self.count, self.has_counted = JobsCount(), False
        Steps(self, ended=lambda _: None, after=self.report)

    def report(self, optimizer: Any) -> None:
        now, found = time.time_ns(), self.count.read(optimizer)
        if found:
            self.has_counted = True
            self.say("count", time=now, finished=found[0], whose=found[1])
        elif not self.has_counted:
            name = type(optimizer).__name__
            raise Refusal(
                f"the job keeps no count of its steps: {name} has none\nUse --start-step, which counts from now."
            )
