"""Makes each call of a Python function a range, whose end ends a step."""

from __future__ import annotations

import _thread
import inspect
import itertools
import sys
import time
from typing import Any, Callable

from .bridge import Part, Refusal
from .patches import classes, holders, modules, observe

MOST_FUNCTIONS = 12


def full_name(owner: Any, name: str) -> str:
    is_class = issubclass(type(owner), type)
    return f"{owner.__module__}.{owner.__qualname__}.{name}" if is_class else f"{owner.__name__}.{name}"


def returns_at_once(function: Any) -> bool:
    checks = [inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction]
    return any(check(function) for check in checks)


def observe_named(part: Part, text: str, enter: Callable[..., Any], leave: Callable[..., Any]) -> None:
    """Every function whose full name ends in `text`, but for generators and coroutines."""
    wanted = text.replace(":", ".")
    name = wanted.rpartition(".")[2]
    every = holders(name, itertools.chain(modules(), classes(object)))
    found = [owners for owners in every if any(f".{full_name(it, name)}".endswith(f".{wanted}") for it in owners)]
    plain = [owners for owners in found if not returns_at_once(vars(owners[0])[name])]
    some = ", ".join(sorted(full_name(owners[0], name) for owners in plain or found or every)[: 2 * MOST_FUNCTIONS])
    if not found:
        advice = f"There are: {some}" if some else "Give the name of a method, or of a module's function."
        raise Refusal(f"the job has no Python function {wanted}\n{advice}")
    if not plain:
        raise Refusal(f"{some} returns before it has run\nName a function that is not async or a generator.")
    if len(plain) > MOST_FUNCTIONS:
        raise Refusal(f"{len(plain)} functions are called {wanted}\nName one with its class, such as: {some}")
    for owners in plain:
        observe(part, [(it, name) for it in owners], enter, leave)


class Main(Part):
    def start(self, settings: dict[str, Any]) -> None:
        self.range, self.is_probed = settings["range"], settings["is_probed"]
        observe_named(self, settings["function"], self.enter, self.leave)

    def enter(self, *_: object) -> list[Any]:
        """With torch, the probes see the range in order with everything else."""
        if self.is_probed:
            return [sys.modules["torch"].autograd.profiler.record_function(self.range).__enter__()]
        self.say("edge", time=time.time_ns(), tid=_thread.get_native_id(), is_start=True)
        return []

    def leave(self, ranges: list[Any], *_: object) -> None:
        if ranges:
            ranges.pop().__exit__(None, None, None)
        else:
            self.say("edge", time=time.time_ns(), tid=_thread.get_native_id(), is_start=False)
