"""The transformer on the CPU, with step lines like those of `trainer --usage`.

Its baseline is msprobe's Monitor, which cannot be taken off a model: SIGUSR2 changes to a twin that has it, and back.
SIGUSR1 ends the run. The stand-in's folder must be on PYTHONPATH.
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
from importlib import import_module
from pathlib import Path

import torch
from tensor_job import Model, parse_options


class WatchedAdamW(torch.optim.AdamW):
    """msprobe patches the optimizer's class."""


def main() -> None:
    options, stop, switch = parse_options(), threading.Event(), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    signal.signal(signal.SIGUSR2, lambda *_: switch.set())
    torch.set_num_threads(1)
    models = [Model(options.width, recomputes=False) for _ in range(2)]
    optimizers = [kind(it.parameters(), lr=1e-5) for kind, it in zip([torch.optim.AdamW, WatchedAdamW], models)]  # noqa: B905

    Path("msprobe.json").write_text(json.dumps({"targets": {}, "ops": ["norm"], "wg_distribution": True}))
    vars(sys)["modules"]["torch_npu"] = None
    monitor = import_module("msprobe.pytorch").TrainerMon("msprobe.json", params_have_main_grad=False)
    monitor.set_monitor(models[1], grad_acc_steps=1, optimizer=optimizers[1])

    inputs, is_watched, previous = torch.randn(options.batch, 4, 32), False, time.perf_counter()
    for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        if switch.is_set():
            switch.clear()
            is_watched = not is_watched
            print("baseline", "on" if is_watched else "off", flush=True)
        models[is_watched](inputs).square().mean().backward()
        optimizers[is_watched].step()
        optimizers[is_watched].zero_grad()
        now = time.perf_counter()
        usage = (
            f"pid {os.getpid()} threads-ms {time.thread_time() * 1e3:.6f} process-ms {time.process_time() * 1e3:.6f}"
        )
        print(f"step {step} ms {(now - previous) * 1e3:.6f} {usage}", flush=True)
        previous = now


if __name__ == "__main__":
    main()
