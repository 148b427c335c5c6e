"""One step's rows, in the order in which they came about, and what could not be looked at."""

from __future__ import annotations

import functools
import math
import re
import struct
import sys
from typing import Any, Callable, NamedTuple

from .compiler import OUR_FILES, outwards
from .statistics import elements, fetch, is_capturing, summarise, torch, unseen, unwrapped

SQUASHES = [re.compile(rf"^.*\.({it}.*)") for it in [r"layers?\.", r"embeddings?\.", "final", "output", "norm"]]
# These grow with the loss scale.
LINEAR_OPS = ["norm", "min", "max", "mean"]
MOST_UNSEEN = 64


@functools.lru_cache(1 << 16)
def squashed(name: str) -> str:
    return next((found[1] for found in (it.match(name) for it in SQUASHES) if found), name)


def stack() -> list[str]:
    """The job's frames, the innermost first, as msprobe writes them."""
    frames = [it for it in outwards(sys._getframe()) if not it.f_code.co_filename.startswith(OUR_FILES)]
    return [f"{it.f_code.co_filename}[{it.f_lineno}] {it.f_code.co_name}" for it in frames]


def encoded(numbers: list[float]) -> str:
    """As doubles in hexadecimal, since JSON has no NaN."""
    return struct.pack(f"<{len(numbers)}d", *numbers).hex()


class Place(NamedTuple):
    kind: str
    stage: int
    name: str
    micro_step: Any = None


class Row:
    def __init__(self, place: Place, tensor: Any, values: list[Any]) -> None:
        self.place, self.values = place, values
        self.shape, self.data_type = [] if tensor.is_nested else list(tensor.shape), str(tensor.dtype)
        # It is there only to find where a NaN began, and is dropped if it is finite.
        self.is_check = False
        self.is_scaled = False


class Sheet:
    def __init__(self, settings: dict[str, Any], asked: dict[str, Any]) -> None:
        """What `settings` has beyond what was asked for is only checked."""
        self.settings, self.asked = settings, asked
        self.checked = [kind for kind, key in [("actv", "forward"), ("actv_grad", "backward")] if not asked[key]]
        # The norm tells of NaN and infinity, whatever else is asked for.
        self.ops = ["norm", *(it for it in settings["ops"] if it != "norm")]
        self.rows: list[Row] = []
        self.counts: dict[tuple[str, int, str], int] = {}
        # The names in the settings that something has gone by.
        self.matched: set[str] = set()
        # By cause.
        self.unseen: dict[str, set[str]] = {}

    def is_target(self, stage: int, name: str) -> bool:
        if not self.settings["targets"]:
            return True
        spellings = [f"{it}." for own in (name, squashed(name)) for it in (own, f"{stage}:{own}")]
        found = [target for target in self.settings["targets"] if any(it.startswith(f"{target}.") for it in spellings)]
        self.matched.update(found)
        return bool(found)

    def shown(self, name: str) -> str:
        return squashed(name) if self.settings["squash"] else name

    def count(self, kind: str, stage: int, name: str) -> int:
        """How often it has come before in this step, which is its micro-batch."""
        key = kind, stage, name
        self.counts[key] = self.counts.get(key, -1) + 1
        return self.counts[key]

    def next_place(self, kind: str, stage: int, name: str) -> Place:
        return Place(kind, stage, name, self.count(kind, stage, name))

    def miss(self, cause: str, name: str) -> None:
        names = self.unseen.setdefault(cause, set())
        if len(names) < MOST_UNSEEN:
            names.add(self.shown(name))

    def add(self, place: Place, tensor: Any) -> Row | None:
        return self.compute(place, [tensor], lambda it: summarise(it, self.ops, self.settings["eps"]))

    def check(self, place: Place, tensor: Any) -> None:
        row = self.compute(place, [tensor], lambda it: summarise(it, ["norm"], 0))
        if row:
            row.is_check = True

    def compute(self, place: Place, tensors: list[Any], formula: Callable[..., Any]) -> Row | None:
        """A tensor that is None or empty has nothing to look at."""
        if any(it is None for it in tensors):
            return None
        with unseen():
            own = [elements(it) for it in tensors]
            if any(it is None for it in own):
                self.miss(f"a {type(unwrapped(tensors[0])).__name__} whose elements cannot be read", place.name)
            elif is_capturing(own[0]):
                self.miss("in a graph that is being captured", place.name)
            elif all(it.numel() for it in own):
                self.rows.append(Row(place, unwrapped(tensors[0]), formula(*own)))
                return self.rows[-1]
        return None

    def fetch(self, others: list[Any]) -> tuple[list[Row], list[Any]]:
        """Empties the sheet. The rows' values, and the tensors among `others`, become numbers in one transfer."""
        rows, self.rows = self.rows, []
        with unseen():
            scalars = [elements(it).reshape(()) for it in others if isinstance(it, torch.Tensor)]
            numbers = iter(fetch([*scalars, *(value for row in rows for value in row.values)]))
        others = [next(numbers) if isinstance(it, torch.Tensor) else it for it in others]
        for row in rows:
            row.values = [next(numbers) for _ in row.values]
        return rows, others

    def describe(self, rows: list[Row], loss_scale: float | None) -> dict[str, object]:
        """For the tracer."""
        for row in rows:
            row.is_check = row.is_check or row.place.kind in self.checked
        rows = [it for it in rows if not (it.is_check and all(map(math.isfinite, it.values)))]
        for row in rows:
            if row.is_scaled and loss_scale:
                row.values = [it / loss_scale if op in LINEAR_OPS else it for op, it in zip(self.ops, row.values)]
        heads = [[*it.place._replace(name=self.shown(it.place.name)), it.shape, it.data_type] for it in rows]
        return {
            "ops": self.ops,
            "rows": heads,
            "values": encoded([value for row in rows for value in row.values]),
            "matched": sorted(self.matched),
            "unseen": {cause: sorted(names) for cause, names in self.unseen.items()},
        }
