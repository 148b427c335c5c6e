"""Follows the tracer's plan of the steps to sample, and reports the end of every step to it.

Steps are counted from 0, which is the step during which we came. New settings and plans take effect between steps.
"""

from __future__ import annotations

import time
from typing import Any

from .bridge import Part
from .models import ModuleCall
from .table import StepTable, job_stack

# A step is reported in parts if it has more rows than this.
MAX_ROWS = 100_000
# The same holds if it has taken this long, and also this many times as long as the step before it.
OVERDUE_S = 10
OVERDUE_FACTOR = 10


class StepSampler(Part):
    """What the parts that measure torch's and MindSpore's tensors have in common."""

    def start(self, settings: dict[str, Any]) -> None:
        self.settings = settings["settings"]
        self.plan = settings["plan"]
        self.step_number = 0
        # It is None in a step that is not sampled.
        self.table: StepTable | None = None
        self.reported_at = time.monotonic()
        self.last_step_seconds = 0.0
        # The stage and the name of each module whose structure has been sent.
        self.described: set[tuple[int, str]] = set()
        self.undo_actions.append(self.drop_rows)

    def drop_rows(self) -> None:
        if self.table:
            self.table.rows.clear()

    def report_unfinished_step(self) -> None:
        """Reports the rows so far of a step that has not ended."""
        raise NotImplementedError

    def current_table(self) -> StepTable | None:
        return self.table

    def on_command(self, command: dict[str, Any]) -> None:
        # No call comes between the two assignments, because the job's thread could begin a step during one.
        settings = command.get("settings", self.settings)
        plan = command.get("plan", self.plan)
        self.settings = settings
        self.plan = plan
        self.emit("heard", step=self.step_number)

    def is_step_sampled(self) -> bool:
        plan = self.plan
        is_in_window = plan["first"] <= self.step_number <= plan["last"]
        return bool(is_in_window and (self.step_number - plan["first"]) % plan["interval"] == 0)

    def report_if_overdue(self) -> None:
        """A job may leave out its update for ever, in a way that we cannot see."""
        timeout = max(OVERDUE_S, OVERDUE_FACTOR * self.last_step_seconds)
        if self.table and (len(self.table.rows) > MAX_ROWS or time.monotonic() - self.reported_at > timeout):
            self.report_unfinished_step()

    def emit_step(self, has_ended: bool, **fields: object) -> None:
        now = time.monotonic()
        if has_ended:
            self.last_step_seconds = now - self.reported_at
        self.reported_at = now
        self.emit("step", step=self.step_number, time=time.time_ns(), has_ended=has_ended, **fields)

    def needs_description(self, table: StepTable, call: ModuleCall) -> bool:
        is_wanted = table.settings["structure"] or table.settings["stacks"]
        return bool(is_wanted) and (call.stage, call.name) not in self.described

    def describe(self, table: StepTable, call: ModuleCall, inputs: list[Any], outputs: list[Any]) -> None:
        """Each input and output is its shape, its type, and whether it has a gradient."""
        self.described.add((call.stage, call.name))
        self.emit(
            "structure",
            inputs=inputs,
            outputs=outputs,
            stage=call.stage,
            name=call.name,
            type=type(call.module).__name__,
            stack=job_stack() if table.settings["stacks"] else [],
        )

    def at_exit(self) -> None:
        """Many jobs end themselves at the first NaN, before their optimizer runs."""
        if self.table and self.table.rows:
            self.report_unfinished_step()
