"""The figures of a step as a whole: its loss, learning rate and loss scale, and the norm of the whole gradient."""

from __future__ import annotations

import math
from typing import Any

from .count import torch_optimizers
from .layout import Layout
from .sheet import Row, Sheet, encoded
from .statistics import elements, is_capturing, torch, unseen
from .steps import Step


def is_whole(value: Any) -> bool:
    """Under FSDP2, what clipping returns may be only this rank's part."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, (int, float))
    is_replicated = all(it.is_replicate() for it in getattr(value, "placements", []))
    return is_replicated and value.numel() == 1 and elements(value) is not None


class Figures:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.clear()

    def clear(self) -> None:
        self.losses: list[Any] = []
        self.norms: list[Any] = []
        self.learning_rate: Any = None

    def note_loss(self, sheet: Sheet, loss: Any) -> None:
        with unseen():
            own = None if loss is None else elements(loss)
            if own is not None and own.numel() == 1 and not is_capturing(own):
                self.losses.append(own.detach().clone())
                sheet.check(sheet.next_place("loss", 0, "loss"), own)

    def note_norm(self, order: float, norm: Any) -> None:
        """What the job's clipping has computed."""
        self.norms.append(norm if order == 2 and is_whole(norm) else None)

    def note_learning_rate(self, updater: Any) -> None:
        """That of the first group."""
        groups = [group for it in torch_optimizers(updater) for group in it.param_groups]
        if groups and self.learning_rate is None and is_whole(groups[0].get("lr")):
            self.learning_rate = groups[0]["lr"]

    def jobs_norm(self, step: Step) -> Any:
        if step.gradient_norm is not None:
            return step.gradient_norm if is_whole(step.gradient_norm) else None
        # In torch's pipeline each stage clips by itself.
        return self.norms[0] if len(self.norms) == 1 and self.layout.torch_stage is None else None

    def share_of_squares(self, sheet: Sheet, reduced: list[tuple[Row, Any]]) -> float | None:
        """The shares of all ranks add up to the square of the whole gradient's norm."""
        is_spread = any(spec is not None for _, spec in reduced)
        holders = [self.layout.holders(spec, is_spread) for _, spec in reduced]
        if sheet.settings["targets"] or not reduced or None in holders:
            return None
        return float(sum(row.values[0] * row.values[0] / count for (row, _), count in zip(reduced, holders)))

    def describe(self, sheet: Sheet, step: Step | None, reduced: list[tuple[Row, Any]]) -> dict[str, object]:
        """The sheet, with the figures if the step has ended."""
        if step is None:
            return {**sheet.describe(sheet.fetch([])[0], None), "is_overflow": False}
        scale = step.loss_scale if is_whole(step.loss_scale) else None
        asked = [step.is_skipped, scale, self.jobs_norm(step), self.learning_rate, *self.losses]
        rows, (is_skipped, scale, norm, learning_rate, *losses) = sheet.fetch(asked)
        # DeepSpeed has a scale of 1 for bfloat16.
        scale = None if step.engine and scale == 1 and not self.layout.has_float16 else scale
        described = sheet.describe(rows, scale)
        figures = {
            "loss": sum(losses) / (scale or 1) if losses else None,
            "learning_rate": learning_rate,
            "loss_scale": scale,
            "gradient_norm": norm,
            "gradient_squares": self.share_of_squares(sheet, reduced),
        }
        is_overflow = (
            bool(is_skipped) and self.layout.has_float16 and (scale or 0) > 1 and all(map(math.isfinite, losses))
        )
        return {
            **described,
            "figures": {name: encoded([value]) for name, value in figures.items() if value is not None},
            "is_skipped": bool(is_skipped),
            "is_overflow": is_overflow,
        }
