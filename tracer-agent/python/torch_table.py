"""A step's table of torch's tensors."""

from __future__ import annotations

from typing import Any, Callable

from .statistics import fetch, hidden_from_job, is_capturing, readable, summarise, torch, unwrapped
from .table import Row, RowKey, StepTable


class TorchTable(StepTable):
    """Computes the rows' values with torch."""

    def summarise(self, tensor: Any, ops: list[str]) -> list[Any]:
        return summarise(tensor, ops, self.settings["eps"])

    def add_computed(self, key: RowKey, tensors: list[Any], formula: Callable[..., Any]) -> Row | None:
        if any(tensor is None for tensor in tensors):
            return None
        with hidden_from_job():
            first = unwrapped(tensors[0])
            inputs = [readable(tensor) for tensor in tensors]
            if any(tensor is None for tensor in inputs):
                self.note_unseen(f"a {type(first).__name__} whose elements cannot be read", key.name)
            elif is_capturing(inputs[0]):
                self.note_unseen("in a graph that is being captured", key.name)
            elif all(tensor.numel() for tensor in inputs):
                shape = [] if first.is_nested else list(first.shape)
                self.rows.append(Row(key, shape, str(first.dtype), formula(*inputs)))
                return self.rows[-1]
        return None

    def to_numbers(self, values: list[Any]) -> list[Any]:
        with hidden_from_job():
            tensors = [value for value in values if isinstance(value, torch.Tensor)]
            numbers = iter(fetch([as_scalar(tensor) for tensor in tensors]))
        return [next(numbers) if isinstance(value, torch.Tensor) else value for value in values]


def as_scalar(tensor: Any) -> Any:
    """Our own results are plain scalars already. One of the job's may be a DTensor, or have a dimension."""
    return tensor if type(tensor) is torch.Tensor and not tensor.dim() else readable(tensor).reshape(())
