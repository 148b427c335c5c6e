"""The stand-in's job for real torch, with step lines like those of `trainer --usage`.

Its baseline is torch_npu.profiler, which SIGUSR2 starts and stops between steps. SIGUSR1 ends the run.
Options that it does not know go to the job. The stand-in's folder must be on PYTHONPATH.
"""

import argparse
import ctypes
import importlib
import itertools
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch_job import Job, parse_options

PR_SET_PDEATHSIG = 1


class Profiler:
    """Records host and device with the default settings, and leaves the parsing for later."""

    def __init__(self) -> None:
        module = importlib.import_module("torch_npu.profiler")
        self.directory = tempfile.mkdtemp(dir=".")
        self.profile = module.profile(
            activities=[module.ProfilerActivity.CPU, module.ProfilerActivity.NPU],
            on_trace_ready=module.tensorboard_trace_handler(self.directory, analyse_flag=False),
        )
        self.profile.start()

    def stop(self) -> None:
        self.profile.stop()
        # A profiler that cannot start only logs that.
        if not any(path.stat().st_size for path in Path(self.directory).glob("*/FRAMEWORK/torch.op_range")):
            sys.exit("torch_npu.profiler recorded nothing")


def say(line: str) -> None:
    """In one write, so that the lines of several processes do not mix."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def thread_clocks() -> list[int]:
    """The kernel's ids for the CPU clocks of this process's threads."""
    return [~int(thread) << 3 | 6 for thread in os.listdir("/proc/self/task")]


def train() -> None:
    stop, switch = threading.Event(), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    signal.signal(signal.SIGUSR2, lambda *_: switch.set())
    torch.set_num_threads(1)
    device = torch.device("npu", 0)
    torch.get_device_module(device).set_device(device)
    job = Job(parse_options(), device)
    job.train().item()

    clocks, profiler, previous = thread_clocks(), None, time.perf_counter()
    for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        if switch.is_set():
            switch.clear()
            if profiler is None:
                profiler = Profiler()
            else:
                profiler.stop()
                profiler = None
            say("baseline off" if profiler is None else "baseline on")
        job.train().item()
        now, threads, process = time.perf_counter(), sum(map(time.clock_gettime, clocks)), time.process_time()
        usage = f"pid {os.getpid()} threads-ms {threads * 1e3:.6f} process-ms {process * 1e3:.6f}"
        say(f"step {step} ms {(now - previous) * 1e3:.6f} {usage}")
        previous = now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, help="independent jobs, forked once torch is imported")
    options, sys.argv[1:] = parser.parse_known_args()
    children = []
    for _ in range(options.processes - 1):
        if (child := os.fork()) == 0:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            return train()
        children.append(child)
    train()
    for child in children:
        os.kill(child, signal.SIGUSR1)
    if any(os.waitpid(child, 0)[1] for child in children):
        sys.exit("a process failed")


if __name__ == "__main__":
    main()
