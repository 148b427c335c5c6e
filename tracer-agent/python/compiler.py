"""Keeps our code out of whatever torch records of the job, to compile, export or trace it.

torch.compile reads the job's code, and on each later call checks that this code is still the same. So all our patches
are removed from the moment a thread enters a compiled function until it has left. We call that time a region. The
compiler therefore only ever meets the job's own objects. A strict export is a region too: it runs the same compiler
without calling a compiled function. Only the two patches that detect regions stay. One is on the switch, which is
torch's function that turns the compiler on and off, and the other is on the function that compiles.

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

from .patch_chain import Patch

EVAL_FRAME = "torch._dynamo.eval_frame"
SWITCH_NAMES = ["set_eval_frame", "_maybe_set_eval_frame"]
# Code that compiles without a compiled function does so from a frame in one of these, and checks its guards there too.
EXPORTING_FILES = (
    "/torch/export/_trace.py",
    "/torch/_dynamo/functional_export.py",
    "/torch/_dynamo/aot_compile.py",
    "/torch/_dynamo/convert_frame.py",
)
# The start of the file name of all our code.
OUR_FILES = "<npu-trace>"
# We may miss the end of a region. So the threads' stacks are checked this often while there is one.
RECHECK_INTERVAL_S = 1.0

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tracing() -> bool:
    """Whether torch.export, jit.trace, fx or torch.func is recording this thread's operators."""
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
    modes = [native._get_dispatch_stack_at(index) for index in range(native._len_torch_dispatch_stack())]
    return any(getattr(mode, "_mode_key", None) is not None for mode in modes)


def current_frames() -> dict[int, FrameType]:
    """Returns the innermost frame of each thread, apart from our own frames on the calling thread.

    One of those would hold the result, which holds it in turn. That cycle would keep the job's frames, and so their
    tensors, until the next garbage collection. Many jobs have none for hours.

    A garbage collection inside `sys._current_frames` can deadlock CPython 3.11, so the collector is off meanwhile. All
    three calls are made from C, so no other thread runs between them.
    """
    calls = [gc.disable, sys._current_frames, gc.enable if gc.isenabled() else int]
    frames: dict[int, FrameType] = list(map(operator.methodcaller("__call__"), calls))[1]
    thread = _thread.get_ident()
    for frame in walk_stack(frames.pop(thread)):
        if not frame.f_code.co_filename.startswith(OUR_FILES):
            frames[thread] = frame
            break
    return frames


def walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frame, and then its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def enters_compiled_function(code: CodeType) -> bool:
    """The wrapper of `torch.compiler.disable` looks alike, but has no callback of its own."""
    is_wrapper = code.co_filename.endswith("/torch/_dynamo/eval_frame.py") and "prior" in code.co_varnames
    return is_wrapper and (code.co_name != "_fn" or "callback" in code.co_freevars)


def is_export(code: CodeType) -> bool:
    return code.co_filename.endswith(EXPORTING_FILES)


class AtReturn:
    """Runs an action when a frame returns.

    It is set as the frame's trace function, and so is released with the frame. It is only called if the job is traced.
    """

    def __init__(self, action: Callable[[], object]) -> None:
        self.action = action

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.action()


class CompileGuard:
    """Holds all patches of this connection, and removes them while any thread is in a region."""

    def __init__(self) -> None:
        self.patches: list[Patch] = []
        # The patches that detect regions.
        self.detectors: list[Patch] = []
        # torch's own switch. It is None until the detectors are in place.
        self.switch: Callable[[Any], Any] | None = None
        # For each thread that is in a region, the id of the frame that entered it.
        self.regions: dict[int, int] = {}
        # Each is told whether a region has begun or ended. It runs on that thread, with the compiler off.
        self.listeners: list[Callable[[bool], object]] = []
        # Our code that the compiler must skip.
        self.skipped_codes: set[CodeType] = set()
        self.locks_by_pid: dict[int, Any] = {}
        self.are_patches_applied = True
        self.checked_at = 0.0

    def lock(self) -> Any:
        """A forked child has a lock of its own, because the parent's may have been held at the fork."""
        return self.locks_by_pid.get(os.getpid()) or self.locks_by_pid.setdefault(os.getpid(), _thread.RLock())

    def has_compiled(self) -> bool:
        """Whether the job uses torch.compile."""
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        return bool(self.regions or counters.get("frames") or counters.get("stats"))

    def compiles_backward(self) -> bool:
        """Whether the job uses compiled autograd, which would take the hooks of tensors into its graph."""
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        config = sys.modules.get("torch._dynamo.config")
        return bool(counters.get("compiled_autograd") or getattr(config, "compiled_autograd", False))

    def add(self, patch: Patch) -> None:
        with self.lock():
            self.patches.append(patch)
            self.tick()
            if self.are_patches_applied:
                patch.apply()

    def remove(self, patch: Patch) -> None:
        """The detectors go with the last patch."""
        with self.lock():
            self.patches.remove(patch)
            patch.remove()
            if not self.patches:
                while self.detectors:
                    self.detectors.pop().remove()
                self.switch = None
                self.regions = {}
                self.are_patches_applied = True

    def tick(self) -> None:
        """The job may import the compiler at any time. The import takes long enough for us to remove our patches."""
        with self.lock():
            if not self.patches or "torch._dynamo" not in sys.modules:
                return
            module = sys.modules.get(EVAL_FRAME)
            is_imported = module and not getattr(sys.modules["torch._dynamo"].__spec__, "_initializing", False)
            if not self.switch and is_imported:
                self.patch_switch(module)
                self.patch_compile_frame()
                self.find_regions()
            elif self.regions and time.monotonic() - self.checked_at > RECHECK_INTERVAL_S:
                self.find_regions()
            self.update_patches()

    def patch_switch(self, module: Any) -> None:
        self.switch = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
        for code in list(self.skipped_codes):
            module.skip_code(code)
        original = vars(module)[SWITCH_NAMES[0]]
        patch = Patch([(module, name) for name in SWITCH_NAMES if vars(module).get(name) is original])
        switch = self.switch
        below = patch.below

        def set_eval_frame(callback: Any) -> Any:
            prior = switch(None)
            try:
                if patch.around:
                    patch.around(callback)
            finally:
                below[0](callback)
            return prior

        patch.set_value(never_compiled(set_eval_frame), self.on_switch)
        self.detectors.append(patch)
        patch.apply()

    def patch_compile_frame(self) -> None:
        """This detects exports. Before torch 2.9, they go through the switch instead."""
        module = sys.modules.get("torch._dynamo.convert_frame")
        if not hasattr(module, "compile_frame"):
            return
        patch = Patch([(module, "compile_frame")])

        def compile_frame(*arguments: Any, **keywords: Any) -> Any:
            if patch.around:
                patch.around()
            return patch.below[0](*arguments, **keywords)

        patch.set_value(never_compiled(compile_frame), self.on_compile_frame)
        self.detectors.append(patch)
        patch.apply()

    def on_compile_frame(self) -> None:
        thread = _thread.get_ident()
        with self.lock(), contextlib.suppress(Exception):
            if thread not in self.regions:
                export_frames = [frame for frame in walk_stack(sys._getframe()) if is_export(frame.f_code)]
                self.regions[thread] = self.watch_entry_frame(thread, export_frames[-1])
                self.update_patches()

    def watch_entry_frame(self, thread: int, frame: FrameType) -> int:
        """Returns the id of the frame that entered a region. An export ends when it returns, and not by the switch."""
        entry_id = id(frame)

        def end_region() -> None:
            with self.lock():
                if self.regions.get(thread) == entry_id:
                    del self.regions[thread]
                    self.update_patches()

        if is_export(frame.f_code) and frame.f_trace is None:
            frame.f_trace = AtReturn(end_region)
        return entry_id

    def find_regions(self) -> None:
        """Reads the regions from the threads' stacks. That finds those that began before the detectors were there."""
        self.checked_at = time.monotonic()
        regions = {}
        for thread, innermost in current_frames().items():
            entry_frames = [
                frame
                for frame in walk_stack(innermost)
                if enters_compiled_function(frame.f_code) or is_export(frame.f_code)
            ]
            if self.regions.get(thread, 0) in map(id, entry_frames):
                regions[thread] = self.regions[thread]
            elif entry_frames:
                regions[thread] = self.watch_entry_frame(thread, entry_frames[-1])
        self.regions = regions

    def on_switch(self, callback: Any) -> None:
        """A callback turns the compiler on, and None turns it off."""
        thread = _thread.get_ident()
        entry_id = self.regions.get(thread)
        begins = callback is not None
        if begins == (entry_id is not None):
            return
        # The first two frames are this method and our `set_eval_frame`.
        caller = sys._getframe(2)
        while caller.f_back and (
            caller.f_code.co_filename.startswith(OUR_FILES) or caller.f_code.co_name in SWITCH_NAMES
        ):
            caller = caller.f_back
        # Only the frame that entered the region can end it.
        if not begins and id(caller) != entry_id:
            return
        with self.lock(), contextlib.suppress(Exception):
            if begins:
                self.regions[thread] = id(caller)
            else:
                self.regions.pop(thread, None)
            self.update_patches()
        for listener in list(self.listeners):
            listener(begins)

    def update_patches(self) -> None:
        """Applies the patches if we would notice a region and there is none. Otherwise removes them."""
        is_safe = self.switch is not None and not self.regions
        if is_safe != self.are_patches_applied:
            self.are_patches_applied = is_safe
            for patch in self.patches:
                if is_safe:
                    patch.apply()
                else:
                    patch.remove()


compile_guard = CompileGuard()


def never_compiled(function: Function) -> Function:
    """Makes the compiler skip a function of ours that the job can call while the compiler is on."""
    if function.__code__ not in compile_guard.skipped_codes:
        compile_guard.skipped_codes.add(function.__code__)
        if compile_guard.switch:
            sys.modules[EVAL_FRAME].skip_code(function.__code__)
    return function
