"""Makes each call of a Python function a range, whose end ends a step."""

from __future__ import annotations

import inspect
import itertools
import sys
import threading
import time
from typing import Any, Callable

from .bridge import Part, Refusal
from .patches import Around, classes, holders, modules, wrap

MOST_FUNCTIONS = 12


def full_name(owner: Any, name: str) -> str:
    is_class = issubclass(type(owner), type)
    return f"{owner.__module__}.{owner.__qualname__}.{name}" if is_class else f"{owner.__name__}.{name}"


def wrap_named(part: Part, text: str, around: Around) -> None:
    """Wraps every function whose full name ends in `text`."""
    wanted = text.replace(":", ".")
    name = wanted.rpartition(".")[2]
    every = holders(name, itertools.chain(modules(), classes(object)))
    found = [owners for owners in every if any(f".{full_name(it, name)}".endswith(f".{wanted}") for it in owners)]
    some = ", ".join(sorted(full_name(owners[0], name) for owners in found or every)[:6])
    if not found:
        advice = f"There are: {some}" if some else "Give the name of a method, or of a module's function."
        raise Refusal(f"the job has no Python function {wanted}\n{advice}")
    if len(found) > MOST_FUNCTIONS:
        raise Refusal(f"{len(found)} functions are called {wanted}\nName one with its class, such as: {some}")
    for function in (vars(owners[0])[name] for owners in found):
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise Refusal(f"{wanted} returns before it has run\nName a function that is not async or a generator.")
    for owners in found:
        wrap(part, owners, name, around)


class Main(Part):
    def start(self, settings: dict[str, Any]) -> None:
        self.range, self.is_probed = settings["range"], settings["is_probed"]
        wrap_named(self, settings["function"], self.around)

    def around(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        ranges: list[Any] = []
        self.guarded(self.enter)(ranges)
        try:
            return function(*arguments, **keywords)
        finally:
            self.guarded(self.leave)(ranges)

    def enter(self, ranges: list[Any]) -> None:
        """With torch, the probes see the range in order with everything else."""
        if self.is_probed:
            ranges.append(sys.modules["torch"].autograd.profiler.record_function(self.range).__enter__())
        else:
            self.say("edge", time=time.time_ns(), tid=threading.get_native_id(), is_start=True)

    def leave(self, ranges: list[Any]) -> None:
        if ranges:
            ranges.pop().__exit__(None, None, None)
        else:
            self.say("edge", time=time.time_ns(), tid=threading.get_native_id(), is_start=False)
