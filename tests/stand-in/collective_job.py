"""Collectives on real torch_npu in the forms that bend its sequence numbers. It knows nothing of the tracer.

Each step prints `step N markers M`, where M says whether MSPTI's markers are on. SIGUSR1 ends a job of one rank.
"""

import argparse
import ctypes
import importlib
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from torch.distributed.distributed_c10d import _coalescing_manager, _get_default_group

MARKER_KIND = 1
STEP_SECONDS = 0.03


def gather_coalesced(device: torch.device) -> None:
    """One piece of work with one number, and three calls of HCCL, two of them of one size."""
    parts = [torch.ones(size).to(device) for size in (4, 4, 12)]
    wholes = [torch.zeros(part.numel() * dist.get_world_size()).to(device) for part in parts]
    with _coalescing_manager():
        for whole, part in zip(wholes, parts, strict=True):
            dist.all_gather_into_tensor(whole, part)


def exchange_coalesced(tensor: Tensor, peer: int) -> None:
    """What torch_npu's batch_isend_irecv does from CANN 9 on: a group of sends and receives, which takes no number."""
    operation = dist.isend if peer > dist.get_rank() else dist.irecv
    with _coalescing_manager(device=tensor.device, async_ops=True) as works:
        operation(tensor, peer)
    works.wait()


def exchange_numbered(tensor: Tensor, peer: int) -> None:
    """What it does on older CANN: one batch of HCCL's, which takes a number."""
    backend: Any = _get_default_group()._get_backend(tensor.device)
    backend.batch_isend_irecv(["isend" if peer > dist.get_rank() else "irecv"], [tensor], [peer]).wait()


EXCHANGES = {"grouped-sends": exchange_coalesced, "batched-sends": exchange_numbered}


def pass_down_pipeline(tensor: Tensor, form: str) -> None:
    """The stages in the middle make twice as many batches as the first and the last."""
    for peer in (dist.get_rank() - 1, dist.get_rank() + 1):
        if 0 <= peer < dist.get_world_size():
            EXCHANGES[form](tensor, peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=["plain", "coalesced", *EXCHANGES])
    parser.add_argument("--hang-rank", type=int, help="this rank stops before the all-reduce once a file `hang` exists")
    options = parser.parse_args()

    torch.set_num_threads(1)
    device = torch.device("npu", int(os.environ.get("LOCAL_RANK", "0")))
    importlib.import_module("torch_npu").npu.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("hccl")
    else:
        dist.init_process_group("hccl", store=HashStore(), rank=0, world_size=1)
    mspti = ctypes.CDLL("libmspti.so")
    mspti.msptiActivityIsEnabled.restype = ctypes.c_bool

    weight = torch.ones(8).to(device).requires_grad_()
    optimizer = torch.optim.AdamW([weight], foreach=True)
    gradient = torch.ones(8).to(device)
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        time.sleep(STEP_SECONDS)
        optimizer.zero_grad()
        torch.autograd.backward(weight.relu(), gradient)
        if options.form == "coalesced":
            gather_coalesced(device)
        elif options.form in EXCHANGES:
            pass_down_pipeline(torch.ones(6).to(device), options.form)
        if dist.get_rank() == options.hang_rank and Path("hang").exists():
            print("hanging", flush=True)
            time.sleep(1e6)
        dist.all_reduce(weight.grad)
        optimizer.step()
        weight.detach().cpu()
        sys.stdout.write(f"step {step} markers {mspti.msptiActivityIsEnabled(MARKER_KIND)}\n")
        sys.stdout.flush()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
