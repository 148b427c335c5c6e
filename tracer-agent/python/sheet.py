"""One step's rows, in the order in which they came about."""

from __future__ import annotations

import re
import sys
from typing import Any, Callable

from .statistics import fetch, local, summarise, torch, unseen

SQUASHES = [re.compile(rf"^.*\.({it}.*)") for it in [r"layers?\.", r"embeddings?\.", "final", "output", "norm"]]


def squashed(name: str) -> str:
    return next((found[1] for found in (it.match(name) for it in SQUASHES) if found), name)


def is_capturing(tensor: Any) -> bool:
    """Our operators must not become a part of a graph."""
    device = getattr(torch, tensor.device.type, None)
    return not tensor.is_cpu and bool(getattr(device, "is_current_stream_capturing", bool)())


def stack() -> list[str]:
    """The job's frames, the innermost first, as msprobe writes them."""
    frames, frame = [], sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if not frame.f_code.co_filename.startswith("<npu-trace>"):
            frames.append(f"{frame.f_code.co_filename}[{frame.f_lineno}] {frame.f_code.co_name}")
    return frames


class Sheet:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        # The norm tells of NaN and infinity, whatever else is asked for.
        self.ops = ["norm", *(it for it in settings["ops"] if it != "norm")]
        self.rows: list[tuple[list[Any], list[Any]]] = []
        self.counts: dict[tuple[str, int, str], int] = {}

    def is_target(self, stage: int, name: str) -> bool:
        spellings = [it for own in (name, squashed(name)) for it in (own, f"{stage}:{own}")]
        targets = self.settings["targets"]
        return not targets or any(it == target or it.startswith(f"{target}.") for it in spellings for target in targets)

    def count(self, kind: str, stage: int, name: str) -> int:
        """How often it has come before in this step, which is its micro-batch."""
        key = kind, stage, name
        self.counts[key] = self.counts.get(key, -1) + 1
        return self.counts[key]

    def add(self, kind: str, stage: int, name: str, tensor: Any, micro_step: int | None = None) -> None:
        self.compute(kind, stage, name, [tensor], micro_step, lambda it: summarise(it, self.ops, self.settings["eps"]))

    def compute(
        self, kind: str, stage: int, name: str, tensors: list[Any], micro_step: int | None, formula: Callable[..., Any]
    ) -> None:
        with unseen():
            own = [local(it) for it in tensors]
            if all(it is not None for it in own) and not is_capturing(own[0]):
                shown = squashed(name) if self.settings["squash"] else name
                self.rows.append(
                    ([kind, stage, shown, micro_step, list(own[0].shape), str(own[0].dtype)], formula(*own))
                )

    def take(self) -> dict[str, object]:
        rows, self.rows = self.rows, []
        with unseen():
            values = fetch([value for _, values in rows for value in values])
        return {"ops": self.ops, "rows": [head for head, _ in rows], "values": values}
