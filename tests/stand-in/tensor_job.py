"""A small, seeded transformer on the CPU, with real numbers. It knows nothing of the tracer.

Each step prints `step N loss L hooks H`, where H counts what others have put into torch and the model.
A file named `nan` or `spike` in the working directory plants that fault on the last rank. SIGUSR1 ends the run.
"""

import argparse
import itertools
import json
import os
import signal
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

HEADS = 2


class Attention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads = [it.transpose(1, 2) for it in (query, key, value)]
        return nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2]).transpose(1, 2).flatten(2)


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down, self.factor = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), 1.0

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = self.down(nn.functional.dropout(self.up(hidden).relu(), 0.1))
        return result * self.factor


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.attention, self.mlp = nn.Linear(width, 3 * width), Attention(), Mlp(width)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attention(*self.qkv(hidden).unflatten(2, (3, HEADS, -1)).unbind(2))
        result: Tensor = hidden + self.mlp(hidden)
        return result


class Model(nn.Module):
    def __init__(self, width: int, recomputes: bool) -> None:
        super().__init__()
        self.stem, self.recomputes = nn.Conv1d(4, width, 3, stride=2, padding=1), recomputes
        self.layers = nn.ModuleList(Layer(width) for _ in range(3))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden: Tensor = self.stem(inputs).transpose(1, 2)
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False) if self.recomputes else layer(hidden)
        return hidden


def count_hooks(model: nn.Module) -> int:
    tables = [vars(sys.modules["torch.optim.optimizer"])[f"_global_optimizer_{it}_hooks"] for it in ["pre", "post"]]
    functions: list[object] = [
        nn.Module._call_impl,
        nn.Module.zero_grad,
        torch.optim.Optimizer.zero_grad,
        nn.utils.clip_grad_norm_,
    ]
    functions += [vars(torch.autograd)["_engine_run_backward"], vars(dist.ProcessGroup)["allreduce"]]
    functions += [vars(dist.Work)["wait"], vars(sys.modules["torch._dynamo.eval_frame"])["set_eval_frame"]]
    own = sum(len(it._post_accumulate_grad_hooks or {}) for it in model.parameters())
    return own + sum(not isinstance(it, dict) for it in tables) + sum(hasattr(it, "_npu_trace") for it in functions)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--step-ms", type=float, default=20, help="extra host time in each step")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--like", choices=["ddp", "fsdp", "compiled"])
    parser.add_argument("--sgd", action="store_true", help="an optimizer that keeps no count")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--assert-finite", action="store_true", help="end at the first NaN, before the optimizer")
    parser.add_argument("--msprobe", help="run under the real msprobe Monitor, with this file")
    parser.add_argument("--nan-at", type=int, help="plant a NaN in this step")
    parser.add_argument("--say-norms", action="store_true", help="print the norms of the gradients")
    return parser.parse_args()


def wrap(model: Model, like: str | None) -> Any:
    if like == "fsdp":
        mesh = import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (dist.get_world_size(),))
        for part in [*model.layers, model]:
            import_module("torch.distributed.fsdp").fully_shard(part, mesh=mesh)
    if like == "compiled":
        return torch.compile(model, backend="aot_eager")
    return nn.parallel.DistributedDataParallel(model) if like == "ddp" else model


def main() -> None:
    options, stop = parse_options(), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(0)
    if size > 1:
        dist.init_process_group("gloo")
    inner = Model(options.width, options.recompute)
    model, mlp = wrap(inner, options.like), inner.get_submodule("layers.1.mlp")
    optimizer = (torch.optim.SGD if options.sgd else torch.optim.AdamW)(inner.parameters(), lr=1e-3)
    if options.msprobe:
        vars(sys)["modules"]["torch_npu"] = None
        # It draws from the job's random numbers, after which the two runs could not be compared.
        features = vars(import_module("msprobe.pytorch.monitor.features"))
        features["max_eigenvalue"] = torch.random.fork_rng(devices=[])(features["max_eigenvalue"])
        monitor = import_module("msprobe.pytorch").TrainerMon(options.msprobe, params_have_main_grad=False)
        monitor.set_monitor(model, grad_acc_steps=options.accumulate, optimizer=optimizer)
    torch.default_generator.manual_seed(rank)

    for step in itertools.islice(itertools.count(), options.steps):
        fault = next((it for it in ["nan", "spike"] if rank == size - 1 and Path(it).exists()), None)
        if fault:
            Path(fault).unlink()
            # `print` writes the newline apart, and another rank's line could come between.
            sys.stdout.write(f"planted in {step}\n")
            sys.stdout.flush()
        vars(mlp)["factor"] = float("nan") if fault == "nan" or step == options.nan_at else 1.0
        spike = mlp.get_parameter("up.weight").register_hook(lambda it: it * 1000) if fault == "spike" else None  # type: ignore[no-untyped-call]
        time.sleep(options.step_ms / 1000)
        for _ in range(options.accumulate):
            loss = model(torch.randn(options.batch, 4, 32)).square().mean()
            assert loss.isfinite() or not options.assert_finite
            loss.backward()
        if spike:
            spike.remove()
        if options.say_norms:
            gradients: dict[str, Any] = {name: it.grad for name, it in inner.named_parameters()}
            norms = {name: getattr(it, "_local_tensor", it).double().norm().item() for name, it in gradients.items()}
            sys.stdout.write(f"norms {rank} {step} {json.dumps(norms)}\n")
        optimizer.step()
        optimizer.zero_grad()
        is_over = torch.tensor(float(stop.is_set()))
        if size > 1:
            dist.all_reduce(is_over)
        sys.stdout.write(f"step {step} loss {loss.item()!r} hooks {count_hooks(inner)}\n")
        sys.stdout.flush()
        if is_over:
            break


if __name__ == "__main__":
    main()
