"""Reads the output of an asynchronous collective once the job has waited for it. We never wait ourselves."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

from .bridge import Part
from .patches import find_global, observe
from .statistics import is_pending, torch, unwrapped
from .table import RowKey, StepTable

FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"
NEVER_AWAITED = "an output of a collective for which Python did not wait"


def storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class AsyncOutputs:
    """The tensors that get their rows only when their collective is done."""

    def __init__(self, current_table: Callable[[], StepTable | None]) -> None:
        self.current_table = current_table
        # By the id of a collective's work: a weak reference to the work, and its outputs.
        self.by_work: dict[int, tuple[weakref.ref[Any], list[tuple[RowKey, Any]]]] = {}
        # The outputs of functional collectives, by their storage. We must not keep them alive.
        self.by_storage: dict[int, list[tuple[RowKey, weakref.ref[Any]]]] = {}

    def observe_functional_waits(self, part: Part) -> None:
        """All outputs are forgotten when this part stops."""
        part.undo_actions += [self.by_work.clear, self.by_storage.clear]
        if find_global(FUNCTIONAL_COLLECTIVES, "wait_tensor"):
            observe(part, [(sys.modules[FUNCTIONAL_COLLECTIVES], "wait_tensor")], lambda *_: True, self.on_tensor_ready)

    def observe_work_waits(self, part: Part) -> None:
        work_class = torch._C._distributed_c10d.Work
        observe(part, [(work_class, "wait")], lambda arguments, _: arguments[0], self.on_work_done)

    def add(self, table: StepTable, key: RowKey, tensor: Any) -> None:
        """Adds the tensor's row now, or when the functional collective that makes it is done."""
        if is_pending(tensor):
            output = unwrapped(tensor).elem
            self.by_storage.setdefault(storage_id(output), []).append((key, weakref.ref(output)))
        else:
            table.add(key, tensor)

    def add_check(self, table: StepTable, key: RowKey, tensor: Any) -> None:
        """A pending tensor needs no check, because whatever uses it is checked too."""
        if not is_pending(tensor):
            table.add_check(key, tensor)

    def add_after_work(self, work: Any, outputs: list[tuple[RowKey, Any]]) -> None:
        """We may hold these tensors until the work is done or dropped, because the work holds them anyway."""
        work_id = id(work)

        def on_work_dropped(_reference: object) -> None:
            table = self.current_table()
            for key, _ in self.take_outputs(work_id):
                if table:
                    table.note_unseen(NEVER_AWAITED, key.name)

        self.by_work[work_id] = weakref.ref(work, on_work_dropped), outputs

    def take_outputs(self, work_id: int) -> list[tuple[RowKey, Any]]:
        _, outputs = self.by_work.pop(work_id, (None, []))
        return outputs

    def on_work_done(self, work: Any, _result: object) -> None:
        table = self.current_table()
        for key, tensor in self.take_outputs(id(work)):
            if table:
                table.add(key, tensor)

    def on_tensor_ready(self, _state: object, result: Any) -> None:
        """An output may be a view of the result. If that view is gone, the whole result is read."""
        table = self.current_table()
        if table and type(result) is torch.Tensor:
            for key, reference in self.by_storage.pop(storage_id(result), []):
                table.add(key, result if reference() is None else reference())

    def end_step(self, table: StepTable) -> None:
        while self.by_storage:
            _, outputs = self.by_storage.popitem()
            for key, _reference in outputs:
                table.note_unseen(NEVER_AWAITED, key.name)
