"""The tensors of the collectives that the job calls through torch.distributed. We start none, and wait for none."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any, Callable

from .activations import tensors_in
from .bridge import Part, imported
from .patches import holders, modules, refuse_if_compiled, wrap
from .sheet import Sheet, stack

# Which argument goes in, and which comes out.
FUNCTIONS = {
    "all_reduce": (0, 0),
    "broadcast": (0, 0),
    "reduce": (0, 0),
    "all_gather": (1, 0),
    "all_gather_into_tensor": (1, 0),
    "reduce_scatter": (1, 0),
    "reduce_scatter_tensor": (1, 0),
    "all_to_all": (1, 0),
    "all_to_all_single": (1, 0),
    "send": (0, None),
    "recv": (None, 0),
}


def watch_collectives(part: Part, current: Callable[[], Sheet | None]) -> None:
    refuse_if_compiled()
    distributed = imported("torch.distributed")

    def record(kind: str, name: str, function: Any, place: int | None, arguments: Any, keywords: Any) -> None:
        sheet = current()
        if sheet is None or place is None or kind not in sheet.settings["collectives"]:
            return
        frames, lines = stack(), sheet.settings["collective_lines"]
        if lines and not any(line in frame for line in lines for frame in frames):
            return
        site = os.path.basename(next((it for it in frames if "/torch/" not in it), "").rpartition(" ")[0])
        given = list(inspect.signature(function).bind(*arguments, **keywords).arguments.values())
        tensors = tensors_in(given[place])
        for nth, tensor in enumerate(tensors):
            own = f"{name}@{site}" + (f"_{nth}" if len(tensors) > 1 else "")
            sheet.add(kind, 0, own, tensor, sheet.count(kind, 0, own))

    def around(name: str, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        part.guarded(record)("cc_pre", name, function, FUNCTIONS[name][0], arguments, keywords)
        result = function(*arguments, **keywords)
        # An asynchronous one has no output yet.
        if not hasattr(result, "wait"):
            part.guarded(record)("cc_post", name, function, FUNCTIONS[name][1], arguments, keywords)
        return result

    for name in FUNCTIONS:
        for owners in holders(name, modules()):
            if distributed in owners:
                wrap(part, owners, name, functools.partial(around, name))
