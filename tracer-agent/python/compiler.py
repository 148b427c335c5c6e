"""Keeps us out of whatever torch records of the job, to compile, export or trace it.

torch.compile reads the job's code, and on each later call checks that this code is still the same. So from the moment a
thread enters a compiled function until it has left, all our patches are out: the compiler only ever meets the job's own
objects. The same holds during a strict export, which runs that compiler without calling a compiled function. Only the
patches stay that tell us of these: on the function that switches the compiler on and off, and on the one that compiles.

torch's other tracers run the job's code and record its operators. While one does, `is_tracing` keeps our hooks idle.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import operator
import os
import sys
import time
from types import CodeType, FrameType
from typing import Any, Callable, Iterator, TypeVar

from .slot import Patch

EVAL_FRAME = "torch._dynamo.eval_frame"
SWITCHES = ["set_eval_frame", "_maybe_set_eval_frame"]
# Whoever compiles without a compiled function does so from a frame in one of these, and checks its guards there too.
EXPORTING_FILES = (
    "/torch/export/_trace.py",
    "/torch/_dynamo/functional_export.py",
    "/torch/_dynamo/aot_compile.py",
    "/torch/_dynamo/convert_frame.py",
)
OUR_FILES = "<npu-trace>"
# How often a compiled region whose end we may have missed is looked for.
RECHECK_S = 1.0

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tracing() -> bool:
    torch = sys.modules.get("torch")
    if not hasattr(torch, "compiler"):
        return False
    native = torch._C  # type: ignore[union-attr]
    if native._is_tracing() or native._functorch.peek_interpreter_stack() is not None:
        return True
    if getattr(torch.compiler, "_is_compiling_flag", False):  # type: ignore[union-attr]
        return True
    if getattr(sys.modules.get("torch.fx._symbolic_trace"), "_is_fx_tracing_flag", False):
        return True
    modes = [native._get_dispatch_stack_at(at) for at in range(native._len_torch_dispatch_stack())]
    return any(getattr(it, "_mode_key", None) is not None for it in modes)


def current_frames() -> dict[int, FrameType]:
    """In one call and with no collection, as one in there can deadlock CPython 3.11."""
    calls = [gc.disable, sys._current_frames, gc.enable if gc.isenabled() else int]
    frames: dict[int, FrameType] = list(map(operator.methodcaller("__call__"), calls))[1]
    return frames


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def enters_region(code: CodeType) -> bool:
    """The wrapper of `torch.compiler.disable` has no callback of its own."""
    is_wrapper = code.co_filename.endswith("/torch/_dynamo/eval_frame.py") and "prior" in code.co_varnames
    return is_wrapper and (code.co_name != "_fn" or "callback" in code.co_freevars)


def exports(code: CodeType) -> bool:
    return code.co_filename.endswith(EXPORTING_FILES)


class AtReturn:
    """As a frame's trace function, which nothing calls unless the job is traced, it is released when that returns."""

    def __init__(self, action: Callable[[], object]) -> None:
        self.action = action

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.action()


class Compiler:
    def __init__(self) -> None:
        self.patches: list[Patch] = []
        self.switches: list[Patch] = []
        # torch's own switch, once ours are in.
        self.switch: Callable[[Any], Any] | None = None
        # For each thread that is in a compiled function, the id of the frame that entered it.
        self.regions: dict[int, int] = {}
        # Each hears, on that thread and with the compiler off, whether a region has begun or ended.
        self.listeners: list[Callable[[bool], object]] = []
        self.codes: set[CodeType] = set()
        self.locks: dict[int, Any] = {}
        self.is_clear, self.checked_at = True, 0.0

    def lock(self) -> Any:
        """A forked child has its own, as ours may have been held."""
        return self.locks.get(os.getpid()) or self.locks.setdefault(os.getpid(), _thread.RLock())

    def has_compiled(self) -> bool:
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        return bool(self.regions or counters.get("frames") or counters.get("stats"))

    def compiles_backward(self) -> bool:
        """Compiled autograd takes the hooks of tensors into its graph."""
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        config = sys.modules.get("torch._dynamo.config")
        return bool(counters.get("compiled_autograd") or getattr(config, "compiled_autograd", False))

    def add(self, patch: Patch) -> None:
        with self.lock():
            self.patches.append(patch)
            self.tick()
            if self.is_clear:
                patch.place()

    def remove(self, patch: Patch) -> None:
        with self.lock():
            self.patches.remove(patch)
            patch.lift()
            if not self.patches:
                while self.switches:
                    self.switches.pop().lift()
                self.switch, self.regions, self.is_clear = None, {}, True

    def tick(self) -> None:
        """The job may import the compiler at any time. That takes long enough for us to step aside."""
        with self.lock():
            if not self.patches or "torch._dynamo" not in sys.modules:
                return
            module = sys.modules.get(EVAL_FRAME)
            is_imported = module and not getattr(sys.modules["torch._dynamo"].__spec__, "_initializing", False)
            if not self.switch and is_imported:
                self.take_switches(module)
                self.watch_exports()
                self.find_regions()
            elif self.regions and time.monotonic() - self.checked_at > RECHECK_S:
                self.find_regions()
            self.settle()

    def take_switches(self, module: Any) -> None:
        self.switch = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
        for code in list(self.codes):
            module.skip_code(code)
        first = vars(module)[SWITCHES[0]]
        patch = Patch([(module, name) for name in SWITCHES if vars(module).get(name) is first])
        switch, below = self.switch, patch.below

        def set_eval_frame(callback: Any) -> Any:
            prior = switch(None)
            try:
                if patch.around:
                    patch.around(callback)
            finally:
                below[0](callback)
            return prior

        patch.use(never_compiled(set_eval_frame), self.switched)
        self.switches.append(patch)
        patch.place()

    def watch_exports(self) -> None:
        """Before torch 2.9, an export goes through the switch."""
        module = sys.modules.get("torch._dynamo.convert_frame")
        if not hasattr(module, "compile_frame"):
            return
        patch = Patch([(module, "compile_frame")])

        def compile_frame(*arguments: Any, **keywords: Any) -> Any:
            if patch.around:
                patch.around()
            return patch.below[0](*arguments, **keywords)

        patch.use(never_compiled(compile_frame), self.compiles)
        self.switches.append(patch)
        patch.place()

    def compiles(self) -> None:
        thread = _thread.get_ident()
        with self.lock(), contextlib.suppress(Exception):
            if thread not in self.regions:
                self.regions[thread] = self.follow(
                    thread, [it for it in outwards(sys._getframe()) if exports(it.f_code)][-1]
                )
                self.settle()

    def follow(self, thread: int, frame: FrameType) -> int:
        """Returns its id. An export does not end with the switch, but when this frame returns."""
        entry = id(frame)

        def leave() -> None:
            with self.lock():
                if self.regions.get(thread) == entry:
                    del self.regions[thread]
                    self.settle()

        if exports(frame.f_code) and frame.f_trace is None:
            frame.f_trace = AtReturn(leave)
        return entry

    def find_regions(self) -> None:
        """Those that began before our switches were in."""
        self.checked_at, found = time.monotonic(), {}
        for thread, innermost in current_frames().items():
            entries = [it for it in outwards(innermost) if enters_region(it.f_code) or exports(it.f_code)]
            if self.regions.get(thread, 0) in map(id, entries):
                found[thread] = self.regions[thread]
            elif entries:
                found[thread] = self.follow(thread, entries[-1])
        self.regions = found

    def switched(self, callback: Any) -> None:
        thread = _thread.get_ident()
        entry = self.regions.get(thread)
        begins = callback is not None
        if begins == (entry is not None):
            return
        caller = sys._getframe(2)
        while caller.f_back and (caller.f_code.co_filename.startswith(OUR_FILES) or caller.f_code.co_name in SWITCHES):
            caller = caller.f_back
        if not begins and id(caller) != entry:
            return
        with self.lock(), contextlib.suppress(Exception):
            if begins:
                self.regions[thread] = id(caller)
            else:
                self.regions.pop(thread, None)
            self.settle()
        for listener in list(self.listeners):
            listener(begins)

    def settle(self) -> None:
        is_clear = self.switch is not None and not self.regions
        if is_clear != self.is_clear:
            self.is_clear = is_clear
            for patch in self.patches:
                patch.place() if is_clear else patch.lift()


compiler = Compiler()


def never_compiled(function: Function) -> Function:
    """For those of our functions that the job can call while the compiler is on."""
    if function.__code__ not in compiler.codes:
        compiler.codes.add(function.__code__)
        if compiler.switch:
            sys.modules[EVAL_FRAME].skip_code(function.__code__)
    return function
