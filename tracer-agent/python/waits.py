"""The output of an asynchronous collective is read once the job has waited for it. We never wait ourselves."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

from .bridge import Part
from .patches import loaded, observe
from .sheet import Place, Sheet
from .statistics import is_awaited, torch, unwrapped

FUNCTIONAL = "torch.distributed._functional_collectives"
NEVER_AWAITED = "an output of a collective for which Python did not wait"


def storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class Waits:
    def __init__(self, current: Callable[[], Sheet | None]) -> None:
        self.current = current
        # By the id of the work: a reference to it, and its outputs.
        self.works: dict[int, tuple[weakref.ref[Any], list[tuple[Place, Any]]]] = {}
        # By their storage: the outputs of functional collectives, which we must not keep alive.
        self.outputs: dict[int, list[tuple[Place, weakref.ref[Any]]]] = {}

    def watch(self, part: Part) -> None:
        part.undo += [self.works.clear, self.outputs.clear]
        if loaded(FUNCTIONAL, "wait_tensor"):
            observe(part, [(sys.modules[FUNCTIONAL], "wait_tensor")], lambda *_: True, self.tensor_is_ready)

    def watch_works(self, part: Part) -> None:
        observe(part, [(torch._C._distributed_c10d.Work, "wait")], lambda given, _: given[0], self.work_is_done)

    def add(self, sheet: Sheet, place: Place, tensor: Any) -> None:
        if is_awaited(tensor):
            output = unwrapped(tensor).elem
            self.outputs.setdefault(storage_of(output), []).append((place, weakref.ref(output)))
        else:
            sheet.add(place, tensor)

    def check(self, sheet: Sheet, place: Place, tensor: Any) -> None:
        """Whatever uses it has a check too."""
        if not is_awaited(tensor):
            sheet.check(place, tensor)

    def add_after(self, work: Any, outputs: list[tuple[Place, Any]]) -> None:
        """The work holds these tensors anyway."""
        key = id(work)

        def dropped(_reference: object) -> None:
            sheet = self.current()
            for place, _ in self.works.pop(key, (None, []))[1]:
                if sheet:
                    sheet.miss(NEVER_AWAITED, place.name)

        self.works[key] = weakref.ref(work, dropped), outputs

    def work_is_done(self, work: Any, _result: object) -> None:
        sheet = self.current()
        for place, tensor in self.works.pop(id(work), (None, []))[1]:
            if sheet:
                sheet.add(place, tensor)

    def tensor_is_ready(self, _state: object, whole: Any) -> None:
        sheet = self.current()
        if sheet and type(whole) is torch.Tensor:
            for place, reference in self.outputs.pop(storage_of(whole), []):
                sheet.add(place, whole if reference() is None else reference())

    def end_step(self, sheet: Sheet) -> None:
        while self.outputs:
            for place, _ in self.outputs.popitem()[1]:
                sheet.miss(NEVER_AWAITED, place.name)
