"""A DDP job over Gloo in which one rank fails at one step, in the way that the arguments choose."""

import argparse
import ctypes
import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def load_batch() -> None:
    raise ValueError("a sample has no label")


def fail(fault: str) -> None:
    if fault == "raise":
        load_batch()
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "segfault":
        ctypes.string_at(0)
    elif fault == "memory":
        torch.empty(1 << 50, dtype=torch.uint8)
    elif fault == "exit":
        os._exit(7)
    elif fault == "stall":
        time.sleep(3600)
    elif fault == "mismatch":
        dist.broadcast(torch.zeros(3), src=0)


def main() -> None:
    parser = argparse.ArgumentParser()
    faults = ["none", "raise", "kill", "segfault", "memory", "exit", "stall", "skip", "mismatch"]
    parser.add_argument("fault", choices=faults)
    parser.add_argument("--rank", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=5, help="seconds that a collective waits")
    arguments = parser.parse_args()

    # Only the group of the steps gets the short time-out, as the ranks can start far apart.
    dist.init_process_group("gloo")
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=arguments.timeout))
    model = torch.nn.Linear(8, 8)
    for step in range(6):
        model(torch.ones(8)).sum().backward()
        is_faulty = step == 3 and dist.get_rank() == arguments.rank
        if is_faulty:
            fail(arguments.fault)
        if not (is_faulty and arguments.fault == "skip"):
            dist.all_reduce(model.weight.grad, group=group)
        dist.barrier(group=group)
        print(f"rank {dist.get_rank()} step {step}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
