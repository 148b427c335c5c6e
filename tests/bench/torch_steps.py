"""The stand-in's job for real torch, with the step lines and the baseline of step_log.py.

Options that it does not know go to the job. The stand-in's folder must be on PYTHONPATH.
"""

import argparse
import ctypes
import os
import signal
import sys

import torch
from step_log import StepLog
from torch_job import Job, parse_options

PR_SET_PDEATHSIG = 1


def train(record_shapes: bool) -> None:
    torch.set_num_threads(1)
    device = torch.device("npu", 0)
    torch.get_device_module(device).set_device(device)
    job = Job(parse_options(), device)
    job.train().item()

    log = StepLog(record_shapes)
    while not log.stop.is_set():
        job.train().item()
        log.end_step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, help="independent jobs, forked once torch is imported")
    parser.add_argument("--record-shapes", action="store_true", help="the baseline records shapes")
    options, sys.argv[1:] = parser.parse_known_args()
    children = []
    for _ in range(options.processes - 1):
        if (child := os.fork()) == 0:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            return train(options.record_shapes)
        children.append(child)
    train(options.record_shapes)
    for child in children:
        os.kill(child, signal.SIGUSR1)
    if any(os.waitpid(child, 0)[1] for child in children):
        sys.exit("a process failed")


if __name__ == "__main__":
    main()
