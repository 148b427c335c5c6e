"""The metrics of a step as a whole: its loss, learning rate and loss scale, and the norm of the whole gradient."""

from __future__ import annotations

import math
from typing import Any

from .count import torch_optimizers
from .layout import RankLayout
from .statistics import hidden_from_job, is_capturing, readable, torch
from .steps import Step
from .table import Row, StepTable, encode_doubles


def is_plain_scalar(value: Any) -> bool:
    """Whether this is one readable number. Under FSDP2, the norm from clipping may be only this rank's part."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, (int, float))
    is_replicated = all(placement.is_replicate() for placement in getattr(value, "placements", []))
    return is_replicated and value.numel() == 1 and readable(value) is not None


class StepMetrics:
    """Collects the metrics during a step. They may be tensors on the device until the step's table is fetched."""

    def __init__(self, layout: RankLayout) -> None:
        self.layout = layout
        self.clear()

    def clear(self) -> None:
        self.losses: list[Any] = []
        # One for each clipping by norm. It is None if that norm is of no use to us.
        self.clipping_norms: list[Any] = []
        self.learning_rate: Any = None

    def note_loss(self, table: StepTable, loss: Any) -> None:
        with hidden_from_job():
            scalar = None if loss is None else readable(loss)
            if scalar is not None and scalar.numel() == 1 and not is_capturing(scalar):
                self.losses.append(scalar.detach().clone())
                table.add_check(table.next_key("loss", 0, "loss"), scalar)

    def note_clipping_norm(self, norm_type: float, norm: Any) -> None:
        self.clipping_norms.append(norm if norm_type == 2 and is_plain_scalar(norm) else None)

    def note_learning_rate(self, updater: Any) -> None:
        """Takes that of the first group of parameters."""
        groups = [group for optimizer in torch_optimizers(updater) for group in optimizer.param_groups]
        if groups and self.learning_rate is None and is_plain_scalar(groups[0].get("lr")):
            self.learning_rate = groups[0]["lr"]

    def job_gradient_norm(self, step: Step) -> Any:
        """Returns the norm of the whole gradient, if the job computed it."""
        if step.gradient_norm is not None:
            return step.gradient_norm if is_plain_scalar(step.gradient_norm) else None
        # In torch's pipeline, each stage clips by itself.
        is_of_whole_model = len(self.clipping_norms) == 1 and self.layout.torch_stage is None
        return self.clipping_norms[0] if is_of_whole_model else None

    def share_of_squares(self, table: StepTable, reduced: list[tuple[Row, Any]]) -> float | None:
        """The shares of all ranks add up to the square of the whole gradient's norm.

        `reduced` has the row of each reduced gradient, with its spec if it is a DTensor.
        """
        has_dtensors = any(spec is not None for _, spec in reduced)
        replica_counts = [self.layout.replica_count(spec, has_dtensors) for _, spec in reduced]
        if table.settings["targets"] or not reduced or None in replica_counts:
            return None
        norms = [row.values[0] for row, _ in reduced]
        return float(sum(norm * norm / replicas for norm, replicas in zip(norms, replica_counts)))

    def encode(self, table: StepTable, step: Step | None, reduced: list[tuple[Row, Any]]) -> dict[str, object]:
        """Fetches the table, and returns it as the tracer reads it. It has the metrics too if the step has ended."""
        if step is None:
            rows, _ = table.fetch([])
            return {**table.encode(rows, None), "is_overflow": False}
        scale = step.loss_scale if is_plain_scalar(step.loss_scale) else None
        extras = [step.is_skipped, scale, self.job_gradient_norm(step), self.learning_rate, *self.losses]
        rows, (is_skipped, scale, norm, learning_rate, *losses) = table.fetch(extras)
        # DeepSpeed has a scale of 1 for bfloat16, which needs none.
        if step.engine and scale == 1 and not self.layout.has_float16:
            scale = None
        # This also takes the loss scale out of the rows, which `share_of_squares` relies on.
        encoded_table = table.encode(rows, scale)
        metrics = {
            "loss": sum(losses) / (scale or 1) if losses else None,
            "learning_rate": learning_rate,
            "loss_scale": scale,
            "gradient_norm": norm,
            "gradient_squares": self.share_of_squares(table, reduced),
        }
        can_lower_scale = self.layout.has_float16 and (scale or 0) > 1
        return {
            **encoded_table,
            "figures": {name: encode_doubles([value]) for name, value in metrics.items() if value is not None},
            "is_skipped": bool(is_skipped),
            "is_overflow": bool(is_skipped) and can_lower_scale and all(map(math.isfinite, losses)),
        }
