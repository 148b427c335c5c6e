"""Finds which of autograd's nodes are a module's own, so that a NaN in backward is traced to the module that made it.

A tensor's gradient cannot show that, because the tensor is the output of one module and the input of others. But
autograd numbers its nodes as they are made. So the nodes of a call lie in one range of numbers, and those of the calls
inside it lie in ranges within that.
"""

from __future__ import annotations

import bisect
from typing import Any

from .statistics import torch


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def is_leaf_node(node: Any) -> bool:
    """Whether the node adds to the gradient of a leaf tensor."""
    return hasattr(node, "variable")


class NodeRange:
    """The numbers of the nodes that one call of a module made."""

    def __init__(self, outer: NodeRange | None) -> None:
        self.outer = outer
        self.start = next_node_number()
        self.end = 0
        # The ranges of the finished calls inside this one, in order, and their starts.
        self.inner: list[NodeRange] = []
        self.inner_starts: list[int] = []
        # The nodes before this range to which its own nodes lead.
        self.earlier_nodes: list[Any] = []

    def inner_range_of(self, number: int) -> NodeRange | None:
        index = bisect.bisect_right(self.inner_starts, number) - 1
        return self.inner[index] if index >= 0 and number < self.inner[index].end else None

    def is_outside(self, node: Any) -> bool:
        """Whether a gradient that goes to this node leaves the module. That of a parameter has its own rows."""
        if is_leaf_node(node):
            return not isinstance(node.variable, torch.nn.Parameter)
        number = node._sequence_nr()
        return not self.start <= number < self.end or self.inner_range_of(number) is not None

    def close(self, outputs: list[Any]) -> list[tuple[Any, list[int]]]:
        """Ends the range, and returns its exits. See `find_exits`."""
        self.end = next_node_number()
        exits = self.find_exits(outputs)
        # A reference cycle would keep the job's graph alive until the next garbage collection.
        outer = self.outer
        self.outer = None
        self.inner = []
        if outer:
            outer.inner.append(self)
            outer.inner_starts.append(self.start)
        return exits

    def find_exits(self, outputs: list[Any]) -> list[tuple[Any, list[int]]]:
        """Returns the module's own nodes that pass gradients out of it, each with the indices of those gradients."""
        exits = []
        visited = set()
        unvisited = [output.grad_fn for output in outputs if output.grad_fn is not None]
        while unvisited:
            node = unvisited.pop()
            number = node._sequence_nr()
            if number in visited:
                continue
            visited.add(number)
            inner = self.inner_range_of(number)
            if not self.start <= number < self.end:
                self.earlier_nodes.append(node)
            elif inner:
                # That call has been searched already, so the search goes on from where its gradients leave it.
                unvisited += inner.earlier_nodes
                inner.earlier_nodes = []
            else:
                edges = [(index, target) for index, (target, _) in enumerate(node.next_functions) if target is not None]
                indices = [index for index, target in edges if self.is_outside(target)]
                if indices:
                    exits.append((node, indices))
                unvisited += [target for _, target in edges if not is_leaf_node(target)]
        return exits
