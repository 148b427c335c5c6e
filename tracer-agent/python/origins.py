"""Which of autograd's nodes are a module's own, so that a NaN in backward is put down to the module that made it.

A tensor's gradient cannot tell that: the tensor is one module's output and the input of others. But autograd numbers
its nodes as they are made, so those of a call lie in one span, and those of the calls in it in spans within that.
"""

from __future__ import annotations

import bisect
from typing import Any

from .statistics import torch


def next_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


class Span:
    def __init__(self, outer: Span | None) -> None:
        self.outer, self.start, self.end = outer, next_number(), 0
        self.inner: list[Span] = []
        self.inner_starts: list[int] = []
        # The nodes before it that its own lead to.
        self.sources: list[Any] = []

    def inner_span_of(self, number: int) -> Span | None:
        at = bisect.bisect_right(self.inner_starts, number) - 1
        return self.inner[at] if at >= 0 and number < self.inner[at].end else None

    def is_exit(self, node: Any) -> bool:
        """Whether a gradient that goes to this node leaves the module. A parameter's has rows of its own."""
        if hasattr(node, "variable"):
            return not isinstance(node.variable, torch.nn.Parameter)
        number = node._sequence_nr()
        return not self.start <= number < self.end or self.inner_span_of(number) is not None

    def close(self, outputs: list[Any]) -> list[tuple[Any, list[int]]]:
        """Its own nodes that pass a gradient out of the module, each with the places of those among its results."""
        self.end = next_number()
        exits, seen = [], set()
        waiting = [it.grad_fn for it in outputs if it.grad_fn is not None]
        while waiting:
            node = waiting.pop()
            number = node._sequence_nr()
            if number in seen:
                continue
            seen.add(number)
            inner = self.inner_span_of(number)
            if not self.start <= number < self.end:
                self.sources.append(node)
            elif inner:
                waiting += inner.sources
                inner.sources = []
            else:
                edges = [(at, edge[0]) for at, edge in enumerate(node.next_functions) if edge[0] is not None]
                places = [at for at, target in edges if self.is_exit(target)]
                exits += [(node, places)] if places else []
                waiting += [target for _, target in edges if not hasattr(target, "variable")]
        # No cycle may keep the job's graph alive until the next collection.
        outer, self.outer, self.inner = self.outer, None, []
        if outer:
            outer.inner.append(self)
            outer.inner_starts.append(self.start)
        return exits
