"""Ways into the job's code that are safe from another thread, and can be undone in any order.

Each is one assignment. Nothing that the job may be iterating over is changed.
"""

from __future__ import annotations

import functools
import gc
import itertools
import sys
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterator

from .bridge import Part, Refusal

# Calls the function that it is given, with the arguments and the keywords.
Around = Callable[[Callable[..., Any], Any, Any], Any]


def wrap(part: Part, owners: list[Any], name: str, around: Around) -> None:
    """`owners` all hold one function under `name`. Whoever still has the wrapper later is passed straight through."""
    held = vars(owners[0])[name]
    inner = getattr(held, "__func__", held)
    is_on = [True]

    @functools.wraps(inner)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return around(inner, arguments, keywords) if is_on and part.is_on else inner(*arguments, **keywords)

    def is_spent(function: Any) -> bool:
        return bool(vars(function).get("_npu_trace") == (function, []))

    def undo() -> None:
        is_on.clear()
        before = inner
        while is_spent(before):
            before = before.__wrapped__
        for owner in owners:
            if vars(owner).get(name) is replacement:
                setattr(owner, name, held if before is inner else dress(before))

    def dress(function: Any) -> Any:
        return function if held is inner else type(held)(function)

    vars(wrapper)["_npu_trace"] = (wrapper, is_on)
    replacement = dress(wrapper)
    part.undo.append(undo)
    for owner in owners:
        setattr(owner, name, replacement)


def classes(base: type) -> set[type]:
    found, waiting = {id(base): base}, [base]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        new = [it for it in children if id(it) not in found]
        found.update((id(it), it) for it in new)
        waiting += new
    return {it for it in found.values() if type(it).__hash__ is type.__hash__}


def modules() -> Iterator[ModuleType]:
    return (it for it in list(sys.modules.values()) if type(it) is ModuleType)


def holders(name: str, owners: Iterator[Any]) -> list[list[Any]]:
    """For each Python function that is known by this name, the modules or classes that hold it."""
    found: dict[int, list[Any]] = {}
    for owner in owners:
        held = vars(owner).get(name)
        if type(held) in (FunctionType, staticmethod, classmethod):
            found.setdefault(id(held), []).append(owner)
    return list(found.values())


def instances(base: type) -> list[Any]:
    """In one call that keeps the GIL, as a list of all objects breaks other threads' tuples while it exists."""
    objects, copies = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, range(3))))
    wanted = set(map(id, classes(base)))
    return list(itertools.compress(objects, map(wanted.__contains__, map(id, map(type, copies)))))


def is_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("frames") or counters.get("stats"))


def refuse_if_compiled() -> None:
    if is_compiled():
        raise Refusal("the job uses torch.compile, which would compile anew around a hook")


class Beside:
    """Stands in for one of torch's tables of global hooks, with one more in it."""

    def __init__(self, part: Part, module: ModuleType, name: str, hook: Callable[..., None]) -> None:
        self.table, self.hooks = getattr(module, name), [hook]
        part.undo.append(lambda: self.leave(module, name))
        setattr(module, name, self)

    def leave(self, module: ModuleType, name: str) -> None:
        self.hooks = []
        table = getattr(module, name)
        while type(table).__name__ == "Beside" and not table.hooks:
            table = table.table
        setattr(module, name, table)

    def values(self) -> list[Any]:
        return [*self.table.values(), *self.hooks]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)

    def __iter__(self) -> Iterator[Any]:
        yield from self.table

    def __len__(self) -> int:
        return len(self.table)

    def __delitem__(self, key: object) -> None:
        del self.table[key]

    def __setitem__(self, key: object, hook: object) -> None:
        # The job's handle refers to this object weakly, so it must live as long as the table.
        vars(self.table)[id(self)] = self
        self.table[key] = hook
