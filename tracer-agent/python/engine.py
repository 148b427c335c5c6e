"""The part that follows an inference engine's loop. The engine catalogue says which functions that loop calls.

A step reaches from the end of the previous step to its own end. If the engine has waited for work in between, the step
begins with its batch instead. Each such edge is an empty range of torch's profiler, which the probes see in order with
everything else. What a step held follows later, as an event.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
import time
from typing import Any, Callable

from .batches import DECODE, DUMMY, MIXED, READERS, UNKNOWN, Batch, BatchReader
from .bridge import Part, Refusal, require_module
from .compiler import current_frames, walk_stack
from .patches import class_tree, method_owners, observe

# Where an engine does not show whether it has requests, a longer gap before a batch of new ones is a wait for work.
MIN_WAIT_NS = 10_000_000
# While no batch comes, such an engine counts as waiting after this long.
QUIET_NS = 500_000_000

Hook = Callable[..., Any]


def find_functions(names: list[str]) -> list[list[tuple[Any, str]]]:
    """Returns the owners of each `module:Class.method` and its overrides, or `module:function`, that the job has."""
    found: dict[tuple[tuple[Any, str], ...], list[tuple[Any, str]]] = {}
    for name in names:
        module_name, _, path = name.partition(":")
        class_name, _, function_name = path.rpartition(".")
        module = sys.modules.get(module_name)
        held: Any = vars(module).get(class_name or function_name) if module else None
        if class_name and issubclass(type(held), type):
            found.update((tuple(owners), owners) for owners in method_owners(held, function_name))
        elif callable(held) and not class_name:
            found[((module, function_name),)] = [(module, function_name)]
    return list(found.values())


def in_other_classes(rules: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns the same methods of the classes that can begin a step, for an engine whose classes have been moved."""

    def methods(role: str) -> set[str]:
        return {name.rpartition(".")[2] for name in rules[role] if "__" not in name.partition(":")[2]}

    begins = methods("begins")
    modules = {cls.__module__ for cls in class_tree(object) if not begins.isdisjoint(vars(cls))}
    scopes = [(name, vars(sys.modules[name]).copy()) for name in modules if name in sys.modules]
    classes = [
        f"{module}:{name}"
        for module, scope in scopes
        for name, held in scope.items()
        if issubclass(type(held), type) and held.__module__ == module
    ]
    return {role: [f"{cls}.{method}" for cls in classes for method in methods(role)] for role in rules}


def find_beginning_functions(names: list[str]) -> list[list[tuple[Any, str]]]:
    """Returns the functions that begin a step, wherever their classes are."""
    return find_functions(names) or find_functions(in_other_classes({"begins": names})["begins"])


def is_any_running(functions: list[list[tuple[Any, str]]]) -> bool:
    """Whether some thread is inside one of these functions. Decorators hide a function's code, so its name is used."""
    places = set()
    for owners in functions:
        for owner, name in owners:
            module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
            places.add((getattr(module, "__file__", None), name))
    frames = (frame for innermost in current_frames().values() for frame in walk_stack(innermost))
    return any((frame.f_code.co_filename, frame.f_code.co_name) in places for frame in frames)


class OpenStep:
    """A step whose batch has arrived. Its times are on the wall clock."""

    __slots__ = ("batch", "prepared", "sampling", "start", "thread")

    def __init__(self, batch: Batch, thread: int) -> None:
        self.batch = batch
        self.thread = thread
        self.start = self.prepared = time.time_ns()
        self.sampling = 0


class Main(Part):
    """Marks the edges of steps, and reports each step and each wait for work."""

    def start(self, settings: dict[str, Any]) -> None:
        self.record_function = require_module("torch").autograd.profiler.record_function
        self.start_range, self.end_range = settings["ranges"]
        rules = settings["step"]
        self.reader = READERS.get(rules.pop("batch"), BatchReader)()
        self.may_be_compiled = rules.pop("may_be_compiled")
        found = {role: find_functions(names) for role, names in rules.items()}
        if not found["begins"]:
            found = {role: find_functions(names) for role, names in in_other_classes(rules).items()}
        if not found["begins"]:
            advice = "Name the function that runs a batch with --step-marker py:FUNCTION, or record with --duration."
            raise Refusal(f"the job has no function {rules['begins'][0]}", advice)

        self.step_functions = found["begins"] + found["dummy"] + found["finishes"]
        self.step: OpenStep | None = None
        self.is_in_call = False
        self.last_end = self.checked_at = time.time_ns()
        self.has_begun = False
        # Whether the engine has had a request ever since the last end. It is None if that is not known.
        self.has_requests: bool | None = None
        self.is_wait_reported = False
        self.has_finishing_function = bool(found["finishes"])
        self.shows_waits = bool(found["waits"])
        self.begins_by_preparing = any(owners in found["prepares"] for owners in found["begins"])
        # The functions that begin a step come last, so that the first step is seen whole.
        self.observe(found["finishes"], self.enter_sampling, self.end_step)
        self.observe(found["samples"], self.enter_sampling, None)
        self.observe(found["prepares"], self.current_step, self.leave_preparing)
        self.observe(found["waits"], self.on_waiting, None)
        self.observe(found["dummy"], self.enter_dummy, self.leave_dummy)
        self.observe(found["begins"], self.enter_batch, self.leave_batch)

    def tick(self) -> None:
        now = time.time_ns()
        is_undecided = self.has_requests is None and not self.is_wait_reported and not self.step
        if is_undecided and now - max(self.last_end, self.checked_at) > QUIET_NS:
            self.checked_at = now
            # A call that began before the hooks may be stuck.
            if not is_any_running(self.step_functions):
                self.report_wait()

    def observe(self, functions: list[list[tuple[Any, str]]], enter: Hook, leave: Hook | None) -> None:
        for owners in functions:
            observe(self, owners, enter, leave)

    def mark(self, name: str) -> None:
        with self.record_function(name):
            pass

    def current_step(self, *_: object) -> OpenStep | None:
        step = self.step
        return step if step and step.thread == _thread.get_ident() else None

    def enter_batch(self, arguments: Any, keywords: Any) -> OpenStep | None:
        if self.is_in_call:
            return None
        try:
            batch = self.reader.read(arguments, keywords)
        except (AttributeError, LookupError, TypeError):
            batch = UNKNOWN
        if self.step:
            self.end_step(self.step)
        if self.reader.has_requests is False:
            self.on_waiting()
        return batch and self.begin_step(batch)

    def leave_batch(self, step: OpenStep, result: Any) -> None:
        self.is_in_call = False
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            step.batch = self.reader.read_result(step.batch, result)
        if not self.has_finishing_function or self.reader.ends_step(result):
            self.end_step(step)
        elif self.begins_by_preparing:
            step.prepared = time.time_ns()
        else:
            self.enter_sampling()

    def enter_dummy(self, *_: object) -> OpenStep | None:
        if self.is_in_call:
            return None
        if self.step:
            self.end_step(self.step)
        return self.begin_step(DUMMY)

    def leave_dummy(self, step: OpenStep, _result: Any) -> None:
        self.is_in_call = False
        self.end_step(step)

    def leave_preparing(self, step: OpenStep, _result: Any) -> None:
        if not step.sampling:
            step.prepared = time.time_ns()

    def enter_sampling(self, *_: object) -> OpenStep | None:
        step = self.current_step()
        if step and not step.sampling:
            step.sampling = time.time_ns()
        return step

    def on_waiting(self, *_: object) -> None:
        if not self.step:
            self.has_requests = False
            self.report_wait()

    def report_wait(self) -> None:
        if not self.is_wait_reported:
            self.is_wait_reported = True
            self.emit("engine_waiting", time=self.last_end)

    def begin_step(self, batch: Batch) -> OpenStep:
        self.is_in_call = True
        may_be_new_work = self.has_requests is None and batch[0] not in (DECODE, MIXED)
        if may_be_new_work and time.time_ns() - self.last_end > MIN_WAIT_NS:
            self.on_waiting()
        has_waited = self.has_requests is False
        if has_waited or not self.has_begun:
            self.has_begun = True
            self.mark(self.start_range)
        if self.is_wait_reported:
            self.emit("engine_woke", time=time.time_ns(), has_waited=has_waited)
        self.step = OpenStep(batch, _thread.get_ident())
        return self.step

    def end_step(self, step: OpenStep, *_: object) -> None:
        if step is not self.step:
            return
        self.step = None
        self.last_end = end = time.time_ns()
        will_show_wait = self.shows_waits or (self.reader.has_requests is not None and step.batch is not DUMMY)
        self.has_requests = will_show_wait or None
        self.is_wait_reported = False
        self.emit("engine_step", batch=step.batch, phase_ends=(step.start, step.prepared, step.sampling or end, end))
        self.mark(self.end_range)
