"""A small, seeded PyTorch job for tests to attach to. It knows nothing of the tracer.

Each step prints `step N loss L end T`, where T is time.time_ns() just after the step's last optimizer returned.
SIGUSR1 ends the run after the current step.
"""

import argparse
import importlib
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch_faults
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore
from torch.autograd.profiler import record_function
from torch.optim import AdamW, Optimizer
from torch.utils.data import DataLoader, TensorDataset

INPUTS = 16
HIDDEN = 32
OUTPUTS = 4
BATCH_SIZE = 8
BATCHES_PER_EPOCH = 6
LEARNING_RATE = 0.01

Batch = tuple[Tensor, Tensor]


class DerivedAdamW(AdamW):
    """Opens two nested step ranges, provided that a plain AdamW has been made too."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        parent_step: Callable[..., Any] = super().step
        return parent_step(closure)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="stop after this many steps (default: never)")
    parser.add_argument("--step-ms", type=float, default=0, help="extra host time in each step")
    parser.add_argument("--device", choices=["npu", "cpu"], default="npu")
    parser.add_argument("--accumulate", type=positive, default=1, help="backward passes a step")
    parser.add_argument("--optimizers", type=int, choices=range(1, 5), default=1, help="chained optimizers")
    parser.add_argument("--nested", action="store_true", help="use a subclass that calls super().step()")
    parser.add_argument("--all-reduce", action="store_true", help="average the gradients with one all-reduce a step")
    parser.add_argument("--ddp", action="store_true", help="wrap the model in DistributedDataParallel")
    parser.add_argument("--forget-rank", action="store_true", help="unset the rank, as if it had been an argument")
    parser.add_argument("--inference", action="store_true", help="only run forward, in a range named serve")
    parser.add_argument("--throw", action="store_true", help="raise and catch errors in backward and in an operator")
    parser.add_argument("--workers", type=int, default=0, help="data loader processes, forked anew each epoch")
    parser.add_argument("--compile", choices=["model", "step"], help="torch.compile the model, or the optimizers too")
    parser.add_argument("--ballast-mib", type=int, default=0, help="device memory to hold, and half more in each pass")
    parser.add_argument("--copy-mib", type=int, default=0, help="copy this much to the device four times a step")
    parser.add_argument("--copy-async", action="store_true", help="from pinned memory, without blocking")
    parser.add_argument("--vary", choices=["start", "end"], help="give that edge of each step other operators")
    parser.add_argument("--faulty-rank", type=int, default=0, help="the rank to which the next three apply")
    parser.add_argument("--hang", choices=torch_faults.HANGS, help="how it hangs after its third step")
    parser.add_argument("--dawdle-ms", type=float, default=0, help="extra time at the start of each step")
    parser.add_argument("--collect", action="store_true", help="collect much garbage in each step")
    return parser.parse_args()


def join_process_group(device: torch.device) -> None:
    backend = "hccl" if device.type == "npu" else "gloo"
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)


def remove_openmp_registration(_worker: int) -> None:
    """LLVM's OpenMP would leave one such file behind for every worker, as workers skip their exit handlers."""
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink(missing_ok=True)


def endless_batches(workers: int, device: torch.device) -> Iterator[Batch]:
    """Makes the data on the CPU, so that every device gets the same numbers."""
    generator = torch.Generator().manual_seed(1 + int(os.environ.get("RANK", "0")))
    inputs = torch.randn(BATCH_SIZE * BATCHES_PER_EPOCH, INPUTS, generator=generator)
    targets = inputs[:, :OUTPUTS].sin()
    loader = DataLoader(
        TensorDataset(inputs, targets),
        batch_size=BATCH_SIZE,
        num_workers=workers,
        worker_init_fn=remove_openmp_registration,
        multiprocessing_context="fork" if workers else None,
    )
    while True:
        for batch_inputs, batch_targets in loader:
            yield batch_inputs.to(device), batch_targets.to(device)


def make_optimizers(model: nn.Module, count: int, nested: bool) -> list[Optimizer]:
    parameters = list(model.parameters())
    if nested:
        AdamW(parameters)
    kind = DerivedAdamW if nested else AdamW
    return [kind(parameters[index::count], lr=LEARNING_RATE, foreach=True) for index in range(count)]


def share_gradient_storage(model: nn.Module, device: torch.device) -> Tensor:
    """Makes all gradients views of one tensor, which a single collective can then reduce."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    storage = torch.zeros(sum(sizes)).to(device)
    for parameter, gradient in zip(parameters, storage.split_with_sizes(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    return storage


def raise_and_catch(device: torch.device) -> None:
    def fail(_gradient: Tensor) -> None:
        raise RuntimeError("raised on purpose")

    matrix = torch.ones(2, 3).to(device).requires_grad_()
    activation = matrix.relu()
    cast(Any, activation).register_hook(fail)
    attempts: list[Callable[[], object]] = [
        lambda: torch.autograd.backward(activation, matrix.detach()),
        lambda: matrix.view(5),
    ]
    for attempt in attempts:
        try:
            attempt()
        except RuntimeError:
            continue
        sys.exit("an error that should have been raised was not")


class Job:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        torch.default_generator.manual_seed(0)
        self.options = options
        model = nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, OUTPUTS)).to(device)
        # Its check of the parameters needs arithmetic on integers, which the stand-in lacks.
        self.model = nn.parallel.DistributedDataParallel(model, init_sync=False) if options.ddp else model
        self.batches = endless_batches(options.workers, device)
        self.optimizers = [] if options.inference else make_optimizers(self.model, options.optimizers, options.nested)
        self.gradients = share_gradient_storage(self.model, device) if options.all_reduce else None
        self.ballast = torch.empty(options.ballast_mib << 18, device=device) if options.ballast_mib else None
        self.payload = torch.empty(options.copy_mib << 18, pin_memory=options.copy_async) if options.copy_mib else None
        self.device = device
        self.scratch = torch.ones(4).to(device) if options.vary else None
        self.steps_done = 0
        if options.vary == "end":
            self.optimizers[-1].register_step_post_hook(lambda *_: self.run_extra_operators())
        self.update: Callable[[], None] = self.step_optimizers
        self.run_model: Callable[[Tensor], Tensor] = self.model
        if options.compile:
            self.run_model = torch.compile(self.model, backend="aot_eager")
        if options.compile == "step":
            self.update = torch.compile(self.step_optimizers, backend="aot_eager")

    def step_optimizers(self) -> None:
        """As Megatron's ChainedOptimizer does, which is no torch optimizer itself."""
        for optimizer in self.optimizers:
            optimizer.step()

    def run_extra_operators(self) -> None:
        self.steps_done += 1
        for _ in range(self.steps_done % 3):
            cast(Tensor, self.scratch).relu()

    def forward(self) -> Tensor:
        if self.payload is not None:
            for _ in range(4):
                self.payload.to(self.device, non_blocking=self.options.copy_async)
        inputs, targets = next(self.batches)
        time.sleep(self.options.step_ms / 1000 / self.options.accumulate)
        return nn.functional.mse_loss(self.run_model(inputs), targets)

    def average_over_ranks(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)
        tensor.mul_(1 / dist.get_world_size())

    def serve(self) -> Tensor:
        with record_function("serve"), torch.no_grad():
            loss = self.forward()
            if self.options.all_reduce:
                self.average_over_ranks(loss)
            return loss

    def train(self) -> Tensor:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=self.gradients is None)
        for _ in range(self.options.accumulate):
            loss = self.forward()
            more = None if self.ballast is None else torch.empty_like(self.ballast[::2])
            torch.autograd.backward(loss)
            del more
        if self.gradients is not None:
            self.average_over_ranks(self.gradients)
        self.update()
        if self.options.vary == "start":
            self.run_extra_operators()
        return loss


def main() -> None:
    options = parse_options()
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if options.device == "npu":
        # Before 2.5, torch does not do this by itself.
        backend = importlib.import_module("torch_npu")
        device = torch.device("npu", int(os.environ.get("LOCAL_RANK", "0")))
        backend.npu.set_device(device)
    if options.all_reduce or options.ddp:
        join_process_group(device)
    job = Job(options, device)
    is_faulty = int(os.environ.get("RANK", "0")) == options.faulty_rank
    garbage = torch_faults.Garbage() if is_faulty and options.collect else None
    if options.forget_rank:
        del os.environ["RANK"], os.environ["LOCAL_RANK"]
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    for step in itertools.islice(itertools.count(), options.steps):
        if is_faulty and options.hang and step == 3:
            torch_faults.HANGS[options.hang](torch.ones(4).to(device))
        if is_faulty and options.dawdle_ms:
            torch_faults.dawdle(options.dawdle_ms)
        if garbage:
            garbage.collect()
        if options.throw:
            raise_and_catch(device)
        loss = job.serve() if options.inference else job.train()
        end = time.time_ns()
        # One write, so that the lines of several ranks do not mix.
        sys.stdout.write(f"step {step} loss {loss.item()!r} end {end}\n")
        sys.stdout.flush()
        if stop.is_set():
            break
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
