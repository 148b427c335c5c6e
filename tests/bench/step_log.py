"""Prints step lines like those of `trainer --usage` for a job on real torch.

The job's baseline is torch_npu.profiler, which SIGUSR2 starts and stops between steps. SIGUSR1 asks the job to end.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path


class Profiler:
    """Records host and device, and leaves the parsing for later."""

    def __init__(self, record_shapes: bool) -> None:
        module = importlib.import_module("torch_npu.profiler")
        self.directory = tempfile.TemporaryDirectory(dir=".")
        self.profile = module.profile(
            activities=[module.ProfilerActivity.CPU, module.ProfilerActivity.NPU],
            record_shapes=record_shapes,
            on_trace_ready=module.tensorboard_trace_handler(self.directory.name, analyse_flag=False),
        )
        self.profile.start()

    def stop(self) -> None:
        self.profile.stop()
        # A profiler that cannot start only logs that.
        if not any(path.stat().st_size for path in Path(self.directory.name).glob("*/FRAMEWORK/torch.op_range")):
            sys.exit("torch_npu.profiler recorded nothing")


def say(line: str) -> None:
    """In one write, so that the lines of several processes do not mix."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


class StepLog:
    """Make it after the job's first step, when the job has all its threads."""

    def __init__(self, record_shapes: bool = False) -> None:
        self.record_shapes = record_shapes
        self.stop = threading.Event()
        self.switch = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: self.stop.set())
        signal.signal(signal.SIGUSR2, lambda *_: self.switch.set())
        # The kernel's ids for the CPU clocks of this process's threads.
        self.clocks = [~int(thread) << 3 | 6 for thread in os.listdir("/proc/self/task")]
        self.profiler: Profiler | None = None
        self.step = 0
        self.previous_end = time.perf_counter()

    def end_step(self) -> None:
        now = time.perf_counter()
        threads = sum(map(time.clock_gettime, self.clocks))
        usage = f"pid {os.getpid()} threads-ms {threads * 1e3:.6f} process-ms {time.process_time() * 1e3:.6f}"
        say(f"step {self.step} ms {(now - self.previous_end) * 1e3:.6f} {usage}")
        self.step += 1
        self.previous_end = now
        if self.switch.is_set():
            self.switch.clear()
            self.switch_profiler()

    def switch_profiler(self) -> None:
        if self.profiler is None:
            self.profiler = Profiler(self.record_shapes)
        else:
            self.profiler.stop()
            self.profiler = None
        say("baseline off" if self.profiler is None else "baseline on")
