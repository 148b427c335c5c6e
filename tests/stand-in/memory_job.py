"""A small PyTorch job that uses memory in healthy ways, and leaks it on request. It knows nothing of the tracer.

Each step prints `step N`. SIGUSR1 ends the run after the current step. The last line says whether the allocator's
history is on.
"""

import argparse
import importlib
import itertools
import os
import random
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

KIB = 1024
QUEUE_LENGTH = 200


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=50, help="extra host time in each step")
    parser.add_argument("--leak-kib", type=int, default=0, help="device memory to keep in each step")
    parser.add_argument("--grow-kib", type=int, default=0, help="by how much one tensor grows in each step")
    parser.add_argument("--host-leak-kib", type=int, default=0, help="host memory to keep in each step")
    parser.add_argument("--worker-leak-kib", type=int, default=0, help="the same in a data loader's worker")
    parser.add_argument("--clear-s", type=float, help="free what was kept after this time, again and again")
    parser.add_argument("--own-history", type=int, metavar="STEP", help="record the allocator's history from then on")
    return parser.parse_args()


class Samples(IterableDataset[Tensor]):
    def __init__(self, leak_kib: int) -> None:
        self.leak_kib = leak_kib
        self.cache: list[bytes] = []

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            self.cache.append(os.urandom(1) * (self.leak_kib * KIB))
            yield torch.ones(16)


def on_device(kib: int) -> Tensor:
    return torch.empty(kib * KIB, dtype=torch.uint8, device="npu")


class Job:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to("npu")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=True)
        workers = int(options.worker_leak_kib > 0)
        self.batches = iter(DataLoader(Samples(options.worker_leak_kib), batch_size=1, num_workers=workers))
        self.random = random.Random(0)
        self.recent = deque((on_device(300) for _ in range(QUEUE_LENGTH)), QUEUE_LENGTH)
        self.recent_of_any_size = deque((on_device(self.any_size()) for _ in range(QUEUE_LENGTH)), QUEUE_LENGTH)
        self.kept: list[object] = []
        self.steps = 0

    def any_size(self) -> int:
        return self.random.randrange(16, 64)

    def replace_tensors(self) -> None:
        self.latest = torch.empty(256 * KIB, device="npu")
        self.latest_of_any_size = torch.empty(self.random.randrange(400 * KIB, 800 * KIB), device="npu")
        self.recent.append(torch.empty(300 * KIB, dtype=torch.uint8, device="npu"))
        self.recent_of_any_size.append(torch.empty(self.any_size() * KIB, dtype=torch.uint8, device="npu"))

    def leak(self) -> None:
        self.kept.append(torch.empty(self.options.leak_kib * KIB, dtype=torch.uint8, device="npu"))
        self.kept.append(os.urandom(1) * (self.options.host_leak_kib * KIB))

    def grow(self) -> None:
        self.growing = torch.empty(self.steps * self.options.grow_kib * KIB, dtype=torch.uint8, device="npu")

    def train(self) -> None:
        self.steps += 1
        self.optimizer.zero_grad()
        outputs = self.model(next(self.batches).to("npu"))
        loss = nn.functional.mse_loss(outputs, torch.ones(1, 4).to("npu"))
        self.replace_tensors()
        self.leak()
        self.grow()
        time.sleep(self.options.step_ms / 1000)
        torch.autograd.backward(loss)
        self.optimizer.step()


def main() -> None:
    options = parse_options()
    torch.set_num_threads(1)
    backend = importlib.import_module("torch_npu")
    backend.npu.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    job = Job(options)
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    cleared_at = time.monotonic()
    for step in itertools.count():
        if step == options.own_history:
            backend.npu.memory._record_memory_history(stacks="python", max_entries=100)
        if options.clear_s and time.monotonic() - cleared_at > options.clear_s:
            job.kept.clear()
            cleared_at = time.monotonic()
        job.train()
        print(f"step {step}", flush=True)
        if stop.is_set():
            break
    print(f"history {backend._C._npu_isHistoryEnabled()}")


if __name__ == "__main__":
    main()
