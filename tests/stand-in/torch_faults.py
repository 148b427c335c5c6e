"""What goes wrong on purpose in torch_job.py."""

import ctypes
import gc
import os
import signal
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset


class StuckDataset(Dataset[int]):
    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> int:
        return len(os.read(os.pipe()[0], 1))


def sleep(_tensor: Tensor) -> None:
    time.sleep(100_000)


def lock(_tensor: Tensor) -> None:
    held = threading.Lock()
    held.acquire()
    held.acquire()


def io(_tensor: Tensor) -> None:
    os.read(os.pipe()[0], 1)


def gil(_tensor: Tensor) -> None:
    ctypes.PyDLL(None).pause()


def loop(_tensor: Tensor) -> None:
    while True:
        pass


def poll(_tensor: Tensor) -> None:
    while not os.path.exists("never"):
        time.sleep(0.2)


def loader(_tensor: Tensor) -> None:
    next(iter(DataLoader(StuckDataset(), num_workers=1, multiprocessing_context="fork")))


def backward(tensor: Tensor) -> None:
    result = tensor.detach().requires_grad_().relu()
    register: Callable[..., object] = result.register_hook
    register(lock)
    torch.autograd.backward(result, tensor)


def stop(_tensor: Tensor) -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def leave(_tensor: Tensor) -> None:
    os._exit(0)


def mismatch(tensor: Tensor) -> None:
    dist.broadcast(tensor, 0)
    tensor.cpu()


HANGS = {it.__name__: it for it in [sleep, lock, io, gil, loop, poll, loader, backward, stop, leave, mismatch]}


def dawdle(milliseconds: float) -> None:
    time.sleep(milliseconds / 1000)


class Garbage:
    """So many objects that collecting takes tens of milliseconds."""

    def __init__(self) -> None:
        gc.disable()
        self.objects: list[list[int]] = [[] for _ in range(300_000)]

    def collect(self) -> None:
        start = time.time_ns()
        gc.collect()
        os.write(1, f"gc {start} {time.time_ns()}\n".encode())
