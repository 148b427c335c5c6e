"""The statistics of one step: a row for each tensor, in the order of computing, and what could not be read."""

from __future__ import annotations

import functools
import math
import re
import struct
import sys
from typing import Any, Callable, NamedTuple

from .compiler import OUR_FILES, walk_stack

# msprobe's `squash_name` keeps a name from the first of these words that it has.
SQUASH_PATTERNS = [
    re.compile(rf"^.*\.({word}.*)") for word in [r"layers?\.", r"embeddings?\.", "final", "output", "norm"]
]
# These statistics are proportional to the loss scale.
SCALED_OPS = ["norm", "min", "max", "mean"]
MAX_UNSEEN_NAMES = 64
# The tracer's rows.rs has the same number.
HISTOGRAM_BINS = 30
# A histogram covers -1 to 1. NaN becomes this, and so is not counted.
OUTSIDE_HISTOGRAM = 2.0
# The kinds of row that are measured without being asked for, to find a NaN, with the setting that asks for each.
SETTING_BY_KIND = {"actv": "forward", "actv_grad": "backward"}
# The settings that need the optimizer's state.
STATE_SETTINGS = ["moments", "direction", "updates"]
# A module's result is searched for tensors in at most this many items of each list.
MAX_ITEMS = 64


def leaves_of(value: Any, max_items: int | None = MAX_ITEMS) -> list[Any]:
    """Returns what nested lists, tuples and dicts hold."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [leaf for item in value[:max_items] for leaf in leaves_of(item, max_items)]
    return [value]


@functools.lru_cache(1 << 16)
def squashed(name: str) -> str:
    for pattern in SQUASH_PATTERNS:
        match = pattern.match(name)
        if match:
            return match[1]
    return name


def spellings_of(stage: int, name: str) -> list[str]:
    """Returns the names by which the user may choose a module or a parameter."""
    return [spelling for form in (name, squashed(name)) for spelling in (form, f"{stage}:{form}")]


def job_stack() -> list[str]:
    """Returns the job's frames as msprobe writes them, with the innermost first."""
    frames = [frame for frame in walk_stack(sys._getframe()) if not frame.f_code.co_filename.startswith(OUR_FILES)]
    return [f"{frame.f_code.co_filename}[{frame.f_lineno}] {frame.f_code.co_name}" for frame in frames]


def encode_doubles(numbers: list[float]) -> str:
    """Numbers are sent as doubles in hexadecimal, because JSON has no NaN."""
    return struct.pack(f"<{len(numbers)}d", *numbers).hex()


class RowKey(NamedTuple):
    """Says which tensor a row is about. The kinds are listed in row_kind.rs."""

    kind: str
    # The index of the tensor's model among the rank's models.
    stage: int
    name: str
    micro_step: Any = None


class Row:
    """The statistics of one tensor. The values are tensors on the device until the table is fetched."""

    def __init__(self, key: RowKey, shape: list[int], data_type: str, values: list[Any]) -> None:
        self.key = key
        self.values = values
        self.shape = shape
        self.data_type = data_type
        # The row is only there to find where a NaN began, and is dropped if it is finite.
        self.is_check = False
        # The tensor still has the loss scale.
        self.is_scaled = False


class StepTable:
    """Collects the rows of one sampled step. Each framework has a subclass, which computes their values."""

    def __init__(self, settings: dict[str, Any], requested: dict[str, Any]) -> None:
        """`settings` may have more switched on than the user `requested`. Those further rows are only checks."""
        self.settings = settings
        self.requested = requested
        self.check_only_kinds = [kind for kind, setting in SETTING_BY_KIND.items() if not requested[setting]]
        # The norm is always computed, because it shows NaN and infinity.
        self.ops = ["norm", *(op for op in settings["ops"] if op != "norm")]
        self.rows: list[Row] = []
        # The newest micro-batch, by kind, stage and name.
        self.last_micro_steps: dict[tuple[str, int, str], int] = {}
        # The names in the settings that have matched a module or a parameter.
        self.matched_names: set[str] = set()
        # The names of what could not be read, by cause.
        self.unseen: dict[str, set[str]] = {}

    def targets_with(self, stage: int, name: str) -> list[str]:
        """Returns the user's targets that include this module or parameter, and notes that they have matched."""
        spellings = [f"{spelling}." for spelling in spellings_of(stage, name)]
        targets = self.settings["targets"]
        matching = [target for target in targets if any(spelling.startswith(f"{target}.") for spelling in spellings)]
        self.matched_names.update(matching)
        return matching

    def is_target(self, stage: int, name: str) -> bool:
        return not self.settings["targets"] or bool(self.targets_with(stage, name))

    def is_chosen(self, stage: int, name: str, side: str, index: int) -> bool:
        """Whether the user wants this tensor of a target. `side` is input, output, input_grad or output_grad."""
        choices = self.settings["choices"]
        if not choices or self.settings["every_module"] or not self.settings["targets"]:
            return True
        if any(target not in choices for target in self.targets_with(stage, name)):
            return True
        return any(choices.get(spelling, {}).get(side) == index for spelling in spellings_of(stage, name))

    def shown_name(self, name: str) -> str:
        return squashed(name) if self.settings["squash"] else name

    def next_micro_step(self, kind: str, stage: int, name: str) -> int:
        """Counts one more occurrence of a tensor, and returns how many there were before in this step."""
        tensor_id = kind, stage, name
        self.last_micro_steps[tensor_id] = self.last_micro_steps.get(tensor_id, -1) + 1
        return self.last_micro_steps[tensor_id]

    def next_key(self, kind: str, stage: int, name: str) -> RowKey:
        return RowKey(kind, stage, name, self.next_micro_step(kind, stage, name))

    def note_unseen(self, cause: str, name: str) -> None:
        names = self.unseen.setdefault(cause, set())
        if len(names) < MAX_UNSEEN_NAMES:
            names.add(self.shown_name(name))

    def add(self, key: RowKey, tensor: Any) -> Row | None:
        """Adds a row with the statistics that the user chose."""
        return self.add_computed(key, [tensor], lambda elements: self.summarise(elements, self.ops))

    def add_check(self, key: RowKey, tensor: Any) -> None:
        """Adds a row that is sent only if the tensor is not finite."""
        row = self.add_computed(key, [tensor], lambda elements: self.summarise(elements, ["norm"]))
        if row:
            row.is_check = True

    def summarise(self, tensor: Any, ops: list[str]) -> list[Any]:
        """Returns a scalar tensor for each statistic in `ops`."""
        raise NotImplementedError

    def add_computed(self, key: RowKey, tensors: list[Any], formula: Callable[..., Any]) -> Row | None:
        """Adds a row with the values that `formula` gives for the tensors. There is none if one is None or empty."""
        raise NotImplementedError

    def to_numbers(self, values: list[Any]) -> list[Any]:
        """Turns the scalar tensors among the values into numbers, in one transfer. The other values stay."""
        raise NotImplementedError

    def fetch(self, extras: list[Any]) -> tuple[list[Row], list[Any]]:
        """Takes the rows out. Their values, and the tensors among `extras`, become numbers."""
        rows = self.rows
        self.rows = []
        numbers = iter(self.to_numbers([*(value for row in rows for value in row.values), *extras]))
        for row in rows:
            row.values = [next(numbers) for _ in row.values]
        return rows, list(numbers)

    def encode(self, rows: list[Row], loss_scale: float | None) -> dict[str, object]:
        """Returns fetched rows as the tracer reads them."""
        for row in rows:
            row.is_check = row.is_check or row.key.kind in self.check_only_kinds
        rows = [row for row in rows if not (row.is_check and all(map(math.isfinite, row.values)))]
        for row in rows:
            if row.is_scaled and loss_scale:
                row.values = [
                    value / loss_scale if op in SCALED_OPS else value for op, value in zip(self.ops, row.values)
                ]
        headers = [[*row.key._replace(name=self.shown_name(row.key.name)), row.shape, row.data_type] for row in rows]
        return {
            "ops": self.ops,
            "rows": headers,
            "values": encode_doubles([value for row in rows for value in row.values]),
            "matched": sorted(self.matched_names),
            "unseen": {cause: sorted(names) for cause, names in self.unseen.items()},
        }
