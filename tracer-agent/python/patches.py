"""Ways into the job's code that are safe from another thread, and can be undone in any order.

Each patch is one assignment, and nothing that the job may be iterating over is changed. compiler.py removes all patches
for as long as torch.compile is at work. An owner is a module or a class, with the name of one of its attributes.
"""

from __future__ import annotations

import functools
import gc
import itertools
import sys
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator

from .bridge import Part
from .compiler import compile_guard, never_compiled
from .patch_chain import Patch

GC_GENERATIONS = 3

# It gets the job's function, the arguments and the keywords, and must call that function with them.
Around = Callable[[Callable[..., Any], Any, Any], Any]


def install(part: Part, patch: Patch) -> None:
    """Keeps the patch in place until the part stops."""
    if part.may_be_compiled:
        part.undo_actions.append(lambda: compile_guard.remove(patch))
        compile_guard.add(patch)
    else:
        part.undo_actions.append(patch.remove)
        patch.apply()


def wrap(part: Part, owners: Iterable[tuple[Any, str]], around: Around) -> None:
    """Sends each call of a function through `around`. All owners must hold the same function.

    If the job keeps the wrapper after the part has stopped, or has a pickled copy of it, calls go straight through.
    """
    # TorchScript reads the source of the wrapped function, and looks its names up in the wrapper's globals and closure.
    # So the wrapper gets that function's globals, and its closure has only names that the function will not use.
    our_patch = Patch(list(owners))
    our_below = our_patch.below

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if our_patch and our_patch.around:
            return our_patch.around(our_below[0], arguments, keywords)
        return our_below[0](*arguments, **keywords)

    job_globals = getattr(our_below[0], "__globals__", {})
    with_job_globals = FunctionType(wrapper.__code__, job_globals, closure=wrapper.__closure__)
    our_patch.set_value(never_compiled(functools.update_wrapper(with_job_globals, our_below[0])), around)
    install(part, our_patch)


def observe(
    part: Part, owners: Iterable[tuple[Any, str]], enter: Callable[..., Any], leave: Callable[..., Any] | None = None
) -> None:
    """Calls `enter` before each call of a function, and `leave` after it. Neither can change the call.

    `enter` gets the arguments and the keywords. Unless it returns None, `leave` gets what it returned, and the call's
    result. That result is None if the call raised.
    """
    guard = part.hook if part.may_be_compiled else part.guarded
    on_enter = guard(enter)
    on_leave = leave and guard(leave)

    def around(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        state = on_enter(arguments, keywords)
        result = None
        try:
            result = function(*arguments, **keywords)
            return result
        finally:
            if on_leave and state is not None:
                on_leave(state, result)

    wrap(part, owners, around)


def class_tree(base: type) -> set[type]:
    """Returns the class and all its subclasses, except those whose metaclass has a hash function of its own."""
    found = {id(base): base}
    unvisited = [base]
    while unvisited:
        children: list[type] = type.__subclasses__(unvisited.pop())
        new_children = [child for child in children if id(child) not in found]
        found.update((id(child), child) for child in new_children)
        unvisited += new_children
    return {cls for cls in found.values() if type(cls).__hash__ is type.__hash__}


def has_subclass_instances(base: type) -> bool:
    """Such a class of pybind11 must not be patched. Its C++ would take the patch for an override, and recurse."""
    subclasses: list[type] = type.__subclasses__(base)
    return any(instances_of(subclass) for subclass in subclasses)


def method_owners(base: type, name: str) -> list[list[tuple[Any, str]]]:
    """Returns the owners of this method, and those of each override of it in a subclass."""
    return [[(cls, name) for cls in classes] for classes in holders_by_function(name, iter(class_tree(base)))]


def imported_modules() -> Iterator[ModuleType]:
    return (module for module in list(sys.modules.values()) if type(module) is ModuleType)


def holders_by_function(name: str, candidates: Iterator[Any]) -> list[list[Any]]:
    """For each Python function with this name, returns the modules or classes among `candidates` that hold it."""
    holders: dict[int, list[Any]] = {}
    for candidate in candidates:
        held = vars(candidate).get(name)
        if type(held) in (FunctionType, staticmethod, classmethod):
            holders.setdefault(id(held), []).append(candidate)
    return list(holders.values())


def alias_owners(module: ModuleType, names: Iterable[str]) -> dict[str, list[tuple[Any, str]]]:
    """For each of these functions that the module has, returns all globals that hold it, under whatever name."""
    names_by_id = {id(vars(module)[name]): name for name in names if name in vars(module)}
    owners: dict[str, list[tuple[Any, str]]] = {}
    for candidate in imported_modules():
        scope = vars(candidate).copy()
        if not names_by_id.keys().isdisjoint(map(id, scope.values())):
            for alias, value in scope.items():
                if id(value) in names_by_id:
                    owners.setdefault(names_by_id[id(value)], []).append((candidate, alias))
    return owners


def instances_of(base: type) -> list[Any]:
    """Returns the living instances of a class and its subclasses.

    While a list of all objects exists, another thread that is building a tuple fails. So the iterators are lazy, and
    all the work is done inside the last call, which is in C and keeps the GIL.
    """
    all_objects = itertools.chain.from_iterable(map(gc.get_objects, range(GC_GENERATIONS)))
    objects, same_objects = itertools.tee(all_objects)
    class_ids = set(map(id, class_tree(base)))
    is_instance = map(class_ids.__contains__, map(id, map(type, same_objects)))
    return list(itertools.compress(objects, is_instance))


def find_global(module: str, name: str) -> Any:
    """Returns a global of a module, or None if the job has not imported that module."""
    return vars(sys.modules[module]).get(name) if sys.modules.get(module) else None


class HookTableProxy:
    """Takes the place of one of torch's tables of global hooks, and shows one more hook when torch runs them."""

    def __init__(self, part: Part, module: ModuleType, name: str, hook: Callable[..., None]) -> None:
        self.patch = Patch([(module, name)])
        self.hook = hook
        self.patch.set_value(self, hook)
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
        # The job's handle refers to this object weakly, so this object must live as long as the table.
        vars(self.table)[id(self)] = self
        self.table[key] = hook
