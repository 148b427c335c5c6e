"""The part that makes each call of a Python function a range. The end of that range ends a step."""

from __future__ import annotations

import _thread
import inspect
import itertools
import sys
import time
from typing import Any, Callable

from .bridge import Part, Refusal
from .patches import class_tree, find_global, holders_by_function, imported_modules, observe

MAX_FUNCTIONS = 12
MAX_LISTED_NAMES = 24


def full_name(holder: Any, name: str) -> str:
    is_class = issubclass(type(holder), type)
    return f"{holder.__module__}.{holder.__qualname__}.{name}" if is_class else f"{holder.__name__}.{name}"


def returns_before_running(function: Any) -> bool:
    checks = [inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction]
    return any(check(function) for check in checks)


class CellOwner:
    """Shows a variable of a closure as an attribute, so that it can be patched like one."""

    __slots__ = ("cell", "name")
    cell: Any
    name: str

    def __init__(self, cell: Any, name: str) -> None:
        object.__setattr__(self, "cell", cell)
        object.__setattr__(self, "name", name)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return {self.name: self.cell.cell_contents}

    def __setattr__(self, _name: str, value: Any) -> None:
        self.cell.cell_contents = value


def ray_owners(function: Any, name: str) -> list[tuple[Any, str]]:
    """Ray does not look an actor's method up in its class. It calls it from a closure that it made at the start."""
    worker = find_global("ray._private.worker", "global_worker")
    tasks = getattr(getattr(worker, "function_actor_manager", None), "_function_execution_info", {})
    executors = (getattr(task, "function", None) for task in list(tasks.values()))
    own_executors = (executor for executor in executors if getattr(executor, "name", None) == name)
    cells = (cell for executor in own_executors for cell in getattr(executor, "__closure__", None) or ())
    return [(CellOwner(cell, name), name) for cell in cells if cell.cell_contents is function]


def observe_by_name(part: Part, user_text: str, enter: Callable[..., Any], leave: Callable[..., Any]) -> None:
    """Observes every function whose full name ends in `user_text`, except generators and coroutines."""
    wanted = user_text.replace(":", ".")
    name = wanted.rpartition(".")[2]

    def is_wanted(holder: Any) -> bool:
        return f".{full_name(holder, name)}".endswith(f".{wanted}")

    # Each of these has one entry for each function: the modules or classes that hold it.
    same_name = holders_by_function(name, itertools.chain(imported_modules(), class_tree(object)))
    matching = [holders for holders in same_name if any(map(is_wanted, holders))]
    usable = [holders for holders in matching if not returns_before_running(vars(holders[0])[name])]

    full_names = sorted(full_name(holders[0], name) for holders in usable or matching or same_name)
    listed = ", ".join(full_names[:MAX_LISTED_NAMES])
    if not matching:
        advice = f"There are: {listed}" if listed else "Give the name of a method, or of a module's function."
        raise Refusal(f"the job has no Python function {wanted}", advice)
    if not usable:
        raise Refusal(f"{listed} returns before it has run", "Name a function that is not async or a generator.")
    if len(usable) > MAX_FUNCTIONS:
        raise Refusal(f"{len(usable)} functions are called {wanted}", f"Name one with its class, such as: {listed}")
    for holders in usable:
        owners = [(holder, name) for holder in holders]
        observe(part, owners + ray_owners(vars(holders[0])[name], name), enter, leave)


class Main(Part):
    """With torch, it opens a range that the probes see in order with everything else. Otherwise it sends events."""

    def start(self, settings: dict[str, Any]) -> None:
        self.range_name = settings["range"]
        self.is_probed = settings["is_probed"]
        observe_by_name(self, settings["function"], self.enter_function, self.leave_function)

    def enter_function(self, *_: object) -> list[Any]:
        """Returns the open range, if there is one. It is in a list because None would leave out `leave_function`."""
        if self.is_probed:
            return [sys.modules["torch"].autograd.profiler.record_function(self.range_name).__enter__()]
        self.emit("edge", time=time.time_ns(), tid=_thread.get_native_id(), is_start=True)
        return []

    def leave_function(self, open_ranges: list[Any], *_: object) -> None:
        if open_ranges:
            open_ranges.pop().__exit__(None, None, None)
        else:
            self.emit("edge", time=time.time_ns(), tid=_thread.get_native_id(), is_start=False)
