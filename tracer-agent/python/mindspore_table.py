"""A step's table of MindSpore's tensors. The values stay on the device until those of a whole step are fetched."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator

from .bridge import require_module
from .table import HISTOGRAM_BINS, OUTSIDE_HISTOGRAM, Row, RowKey, StepTable

mindspore = require_module("mindspore")
# Newer releases have moved this module.
api: Any = sys.modules.get("mindspore.graph.api") or require_module("mindspore.common.api")
executor = api._pynative_executor
# A tensor is cast to float32 in pieces of this many elements, so that we need little of the device's memory.
PIECE_ELEMENTS = 1 << 24
# MindSpore stacks only so many tensors in one operator.
MAX_STACKED = 512


@contextlib.contextmanager
def hidden_from_job() -> Iterator[None]:
    """Hides our operators from autograd, and from `Cell.to_float`, which would compute them in float16."""
    precision = require_module("mindspore._c_expression").MixedPrecisionType
    records_gradients = executor.enable_grad()
    executor.set_enable_grad(False)
    executor.set_mixed_precision_type(precision.FP32)
    try:
        yield
    finally:
        executor.set_mixed_precision_type(precision.NOTSET, False)
        executor.set_enable_grad(records_gradients)


def is_tensor(value: Any) -> bool:
    return isinstance(value, mindspore.Tensor)


def pieces_of(tensor: Any) -> Iterator[Any]:
    elements = tensor.reshape((-1,))
    for start in range(0, tensor.size, PIECE_ELEMENTS):
        piece = elements if tensor.size <= PIECE_ELEMENTS else elements[start : start + PIECE_ELEMENTS]
        yield piece.astype(mindspore.float32)


def count_of(conditions: Any) -> Any:
    return conditions.astype(mindspore.float32).sum()


def of_whole(op: str, partial: tuple[Any, ...], element_count: int) -> Any:
    """Returns a statistic from the extremes or the sums of a tensor's pieces."""
    if op in ("min", "max"):
        return functools.reduce(mindspore.ops.minimum if op == "min" else mindspore.ops.maximum, partial)
    total = functools.reduce(mindspore.ops.add, partial)
    if op == "norm":
        return total.sqrt()
    return total if op == "nans" else total / float(element_count)


def histogram(tensor: Any) -> list[Any]:
    elements = mindspore.ops.masked_fill(tensor, mindspore.ops.isnan(tensor), OUTSIDE_HISTOGRAM)
    counts = mindspore.ops.histc(elements, HISTOGRAM_BINS, -1.0, 1.0).astype(mindspore.float32)
    return list(mindspore.ops.unstack(counts))


class MindSporeTable(StepTable):
    """Computes the rows' values with MindSpore, in float32."""

    def summarise(self, tensor: Any, ops: list[str]) -> list[Any]:
        of_piece = {
            "norm": lambda piece: piece.square().sum(),
            "min": lambda piece: piece.min(),
            "max": lambda piece: piece.max(),
            "mean": lambda piece: piece.sum(),
            "nans": lambda piece: count_of(mindspore.ops.isnan(piece)),
            "zeros": lambda piece: count_of(piece.abs() < self.settings["eps"]),
        }
        by_piece = [[of_piece[op](piece) for op in ops] for piece in pieces_of(tensor)]
        return [of_whole(op, partial, tensor.size) for op, partial in zip(ops, zip(*by_piece))]

    def add_computed(self, key: RowKey, tensors: list[Any], formula: Callable[..., Any]) -> Row | None:
        if any(tensor is None for tensor in tensors):
            return None
        unreadable = [tensor for tensor in tensors if not is_tensor(tensor) or tensor.is_complex()]
        if unreadable:
            self.note_unseen(f"a {type(unreadable[0]).__name__} whose elements cannot be read", key.name)
            return None
        if not all(tensor.size for tensor in tensors):
            return None
        with hidden_from_job():
            self.rows.append(Row(key, list(tensors[0].shape), str(tensors[0].dtype), formula(*tensors)))
        return self.rows[-1]

    def to_numbers(self, values: list[Any]) -> list[Any]:
        tensors = list(filter(is_tensor, values))
        if not tensors:
            return values
        with hidden_from_job():
            scalars = [tensor.reshape(()).astype(mindspore.float32) for tensor in tensors]
            starts = range(0, len(scalars), MAX_STACKED)
            stacks = [mindspore.ops.stack(scalars[start : start + MAX_STACKED]) for start in starts]
            numbers = iter(mindspore.ops.cat(stacks).asnumpy().tolist())
        return [next(numbers) if is_tensor(value) else value for value in values]
