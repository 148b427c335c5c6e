"""Ways into the job's code that are safe from another thread, and can be undone in any order.

Each is one assignment, and nothing that the job may be iterating over is changed. compiler.py takes them all out for as
long as torch.compile is at work.
"""

from __future__ import annotations

import functools
import gc
import itertools
import sys
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator

from .bridge import Part
from .compiler import compiler, never_compiled
from .slot import Patch

# Calls the function that it is given, with the arguments and the keywords.
Around = Callable[[Callable[..., Any], Any, Any], Any]


def install(part: Part, patch: Patch) -> None:
    part.undo.append(lambda: compiler.remove(patch))
    compiler.add(patch)


def wrap(part: Part, owners: Iterable[tuple[Any, str]], around: Around) -> None:
    """Each owner holds one and the same function, under the name beside it.

    Whoever still has the wrapper later, or has a pickled copy of it, is passed straight through.
    """
    our_patch = Patch(list(owners))
    our_below = our_patch.below

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if our_patch and our_patch.around:
            return our_patch.around(our_below[0], arguments, keywords)
        return our_below[0](*arguments, **keywords)

    # TorchScript reads the source of the wrapped function, and looks its names up in the wrapper's globals and closure.
    scope = getattr(our_below[0], "__globals__", {})
    in_scope = FunctionType(wrapper.__code__, scope, closure=wrapper.__closure__)
    our_patch.use(never_compiled(functools.update_wrapper(in_scope, our_below[0])), around)
    install(part, our_patch)


def observe(
    part: Part, owners: Iterable[tuple[Any, str]], enter: Callable[..., Any], leave: Callable[..., Any] | None = None
) -> None:
    """`enter` gets the arguments and the keywords. If it returns something, `leave` gets that and the call's result.

    The result is None if the call raised. Neither can change the call.
    """
    on_enter, on_leave = part.hook(enter), leave and part.hook(leave)

    def around(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        state, result = on_enter(arguments, keywords), None
        try:
            result = function(*arguments, **keywords)
            return result
        finally:
            if on_leave and state is not None:
                on_leave(state, result)

    wrap(part, owners, around)


def classes(base: type) -> set[type]:
    found, waiting = {id(base): base}, [base]
    while waiting:
        children: list[type] = type.__subclasses__(waiting.pop())
        new = [it for it in children if id(it) not in found]
        found.update((id(it), it) for it in new)
        waiting += new
    return {it for it in found.values() if type(it).__hash__ is type.__hash__}


def is_overridden(base: type) -> bool:
    """For a class of pybind11. Its C++ would take a patch for an override in Python, and call it without end."""
    subclasses: list[type] = type.__subclasses__(base)
    return any(instances(it) for it in subclasses)


def methods(base: type, name: str) -> list[list[tuple[Any, str]]]:
    """The method of this class, and of each subclass that has its own."""
    return [[(it, name) for it in owners] for owners in holders(name, iter(classes(base)))]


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


def aliases(module: ModuleType, names: Iterable[str]) -> dict[str, list[tuple[Any, str]]]:
    """For each of these functions that the module has, all the globals that hold it, under whatever name."""
    wanted = {id(vars(module)[name]): name for name in names if name in vars(module)}
    found: dict[str, list[tuple[Any, str]]] = {}
    for owner in modules():
        scope = vars(owner).copy()
        if not wanted.keys().isdisjoint(map(id, scope.values())):
            for alias, value in scope.items():
                if id(value) in wanted:
                    found.setdefault(wanted[id(value)], []).append((owner, alias))
    return found


def instances(base: type) -> list[Any]:
    """In one call that keeps the GIL, as a list of all objects breaks other threads' tuples while it exists."""
    objects, copies = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, range(3))))
    wanted = set(map(id, classes(base)))
    return list(itertools.compress(objects, map(wanted.__contains__, map(id, map(type, copies)))))


def loaded(module: str, name: str) -> Any:
    """None unless the job has imported it."""
    return vars(sys.modules[module]).get(name) if sys.modules.get(module) else None


class Beside:
    """Stands in for one of torch's tables of global hooks, with one more in it."""

    def __init__(self, part: Part, module: ModuleType, name: str, hook: Callable[..., None]) -> None:
        self.patch, self.hook = Patch([(module, name)]), hook
        self.patch.use(self, hook)
        install(part, self.patch)

    @property
    def table(self) -> Any:
        return self.patch.below[0]

    def values(self) -> list[Any]:
        return [*self.table.values(), *([self.hook] if self.patch.around else [])]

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
