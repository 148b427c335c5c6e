"""Runs torch_npu's own profiler, for the counters that MSPTI does not give. Nothing is parsed here.

It must start and stop on the thread that trains. So if the tracer goes, the hook stays for the end of one more step.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import time
from typing import Any

from .bridge import Part, Refusal, imported
from .marker import observe_named
from .steps import Listener, Step, Steps


class Main(Part, Listener):
    def start(self, settings: dict[str, Any]) -> None:
        imported("torch_npu")
        self.module, self.settings = importlib.import_module("torch_npu.profiler"), settings
        self.directory = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"npu-trace-{os.getpid()}-{time.time_ns()}")
        self.profile: Any = None
        self.wish = "wait"
        # It outlives this part, for as long as the profiler runs.
        self.watch = Part(self.bridge, self.name)
        if settings["function"]:
            observe_named(self.watch, settings["function"], lambda *_: True, lambda *_: self.step_ended(None))
        else:
            Steps(self.watch, self)

    def hear(self, order: dict[str, Any]) -> None:
        self.wish = order.get("wish", self.wish)
        self.settings["is_kept"] = order.get("is_kept")

    def step_ended(self, step: Step | None) -> None:
        if self.wish == "begin" and self.profile is None:
            self.wish = "run"
            self.begin()
        elif self.wish in ("end", "abandon"):
            self.end()

    def begin(self) -> None:
        if imported("torch").autograd._profiler_enabled():
            raise Refusal("the job's own profiler is recording\nAttach again when it has finished.")
        module, wanted = self.module, self.settings
        metrics = getattr(module.AiCMetrics, wanted["metrics"], None)
        if metrics is None:
            raise Refusal(f"this torch_npu has no metrics {wanted['metrics']}")
        config = module._ExperimentalConfig(
            profiler_level=getattr(module.ProfilerLevel, f"Level{wanted['level']}"),
            aic_metrics=metrics,
            l2_cache=wanted["l2_cache"],
            op_attr=wanted["op_attr"],
            export_type="db" if wanted["op_attr"] else "text",
        )
        os.mkdir(self.directory, 0o700)
        # One object remembers where every profiler of the process writes, the job's own too.
        self.paths = vars(importlib.import_module("torch_npu.profiler._profiler_path_creator").ProfPathCreator())
        self.paths_before = dict(self.paths)
        try:
            self.profile = module.profile(
                activities=[module.ProfilerActivity.CPU, module.ProfilerActivity.NPU],
                on_trace_ready=module.tensorboard_trace_handler(self.directory, analyse_flag=False),
                record_shapes=wanted["shapes"],
                profile_memory=wanted["memory"],
                experimental_config=config,
            )
            self.profile.start()
            # It only logs a failure.
            if not os.listdir(self.directory):
                raise Refusal("torch_npu's profiler did not start\nThe job's log says why.")
        except Exception:
            self.wish = "abandon"
            self.end()
            raise
        self.say("profiling", time=time.time_ns(), has_op_attr=bool(config._op_attr))

    def end(self) -> None:
        profile, self.profile, wish, self.wish = self.profile, None, self.wish, "wait"
        try:
            if profile is not None:
                profile.stop()
                self.say("profiled", directory=self.directory)
        finally:
            with contextlib.suppress(AttributeError):
                self.paths.update(self.paths_before)
            if wish == "abandon":
                self.leave()

    def leave(self) -> None:
        self.watch.stop()
        if not self.settings.get("is_kept"):
            shutil.rmtree(self.directory, ignore_errors=True)

    def at_exit(self) -> None:
        self.settings["is_kept"] = True
        self.end()

    def stop(self) -> None:
        was_on = hasattr(self, "watch") and self.wish != "abandon"
        is_running = was_on and (self.profile is not None or self.wish == "run") and self.watch.is_on
        super().stop()
        if is_running:
            self.wish = "abandon"
        elif was_on:
            self.wish = "wait"
            self.leave()
