"""The part that runs torch_npu's own profiler, for the counters that MSPTI does not give. Nothing is parsed here.

The profiler must start and stop on the thread that trains. So if the tracer goes, our hook stays until one more step
has ended.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import time
from typing import Any

from .bridge import Part, Refusal, require_module
from .engine import find_beginning_functions
from .marker import observe_by_name
from .patches import observe
from .steps import Step, StepListener, StepObserver

# What to do at the next end of a step. The tracer sends WAIT, BEGIN and END.
WAIT = "wait"
BEGIN = "begin"
KEEP_RUNNING = "run"
END = "end"
# End, and then remove our hook, because this part has stopped.
ABANDON = "abandon"


class Main(Part, StepListener):
    """Starts and stops the profiler at the ends of steps, as the tracer commands."""

    def start(self, settings: dict[str, Any]) -> None:
        require_module("torch_npu")
        self.module = importlib.import_module("torch_npu.profiler")
        self.settings = settings
        self.directory = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"npu-trace-{os.getpid()}-{time.time_ns()}")
        self.profile: Any = None
        self.next_action = WAIT
        # The hooks have a part of their own, which outlives this one for as long as the profiler runs.
        self.step_hooks = Part(self.bridge, self.name)
        if settings["function"]:
            observe_by_name(self.step_hooks, settings["function"], lambda *_: True, lambda *_: self.on_step_end(None))
        elif settings["engine_functions"]:
            for owners in find_beginning_functions(settings["engine_functions"]):
                observe(self.step_hooks, owners, lambda *_: True, lambda *_: self.on_step_end(None))
        else:
            StepObserver(self.step_hooks, self)

    def on_command(self, command: dict[str, Any]) -> None:
        self.next_action = command.get("wish", self.next_action)
        self.settings["is_kept"] = command.get("is_kept")

    def on_step_end(self, step: Step | None) -> None:
        if self.next_action == BEGIN and self.profile is None:
            self.next_action = KEEP_RUNNING
            self.start_profiler()
        elif self.next_action in (END, ABANDON):
            self.stop_profiler()

    def experimental_config(self) -> Any:
        settings = self.settings
        metrics = getattr(self.module.AiCMetrics, settings["metrics"], None)
        if metrics is None:
            raise Refusal(f"this torch_npu has no metrics {settings['metrics']}")
        return self.module._ExperimentalConfig(
            profiler_level=getattr(self.module.ProfilerLevel, f"Level{settings['level']}"),
            aic_metrics=metrics,
            l2_cache=settings["l2_cache"],
            op_attr=settings["op_attr"],
            export_type="db" if settings["op_attr"] else "text",
        )

    def start_profiler(self) -> None:
        if require_module("torch").autograd._profiler_enabled():
            raise Refusal("the job's own profiler is recording", "Attach again when it has finished.")
        module = self.module
        config = self.experimental_config()
        os.mkdir(self.directory, 0o700)
        # One object remembers where every profiler of the process writes, the job's own too. It is restored afterwards.
        self.paths = vars(importlib.import_module("torch_npu.profiler._profiler_path_creator").ProfPathCreator())
        self.paths_before = dict(self.paths)
        try:
            self.profile = module.profile(
                activities=[module.ProfilerActivity.CPU, module.ProfilerActivity.NPU],
                on_trace_ready=module.tensorboard_trace_handler(self.directory, analyse_flag=False),
                record_shapes=self.settings["shapes"],
                profile_memory=self.settings["memory"],
                experimental_config=config,
            )
            self.profile.start()
            # torch_npu only logs a failure to start, and does not raise.
            if not os.listdir(self.directory):
                raise Refusal("torch_npu's profiler did not start", "The job's log says why.")
        except Exception:
            self.next_action = ABANDON
            self.stop_profiler()
            raise
        self.emit("profiling", time=time.time_ns(), has_op_attr=bool(config._op_attr))

    def stop_profiler(self) -> None:
        profile = self.profile
        action = self.next_action
        self.profile = None
        self.next_action = WAIT
        try:
            if profile is not None:
                profile.stop()
                self.emit("profiled", directory=self.directory)
        finally:
            # The attributes do not exist if the profiler was never started.
            with contextlib.suppress(AttributeError):
                self.paths.update(self.paths_before)
            if action == ABANDON:
                self.clean_up()

    def clean_up(self) -> None:
        self.step_hooks.stop()
        if not self.settings.get("is_kept"):
            shutil.rmtree(self.directory, ignore_errors=True)

    def at_exit(self) -> None:
        self.settings["is_kept"] = True
        self.stop_profiler()

    def stop(self) -> None:
        # `start` may have failed before it made the hooks, and `stop` may be called twice.
        has_hooks = hasattr(self, "step_hooks") and self.next_action != ABANDON
        is_running = (
            has_hooks and (self.profile is not None or self.next_action == KEEP_RUNNING) and self.step_hooks.is_active
        )
        super().stop()
        if is_running:
            self.next_action = ABANDON
        elif has_hooks:
            self.next_action = WAIT
            self.clean_up()
