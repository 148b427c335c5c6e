"""A small MindSpore job on the CPU. It prints `step N end T` for each step, and SIGUSR1 ends it.

Before that line it prints `figures`, with its loss and some norms that NumPy has computed. A file called `nan` makes
the cell `mlp` return NaN, and one called `overflow` makes the loss scale too large, each in one pass.
"""

import itertools
import json
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import mindspore
import numpy
from mindspore import nn

# The squares of such inputs add up to more than float16 can hold.
INPUT_SIZE = 30


def is_planted(fault: str) -> bool:
    was_there = Path(fault).exists()
    Path(fault).unlink(missing_ok=True)
    return was_there


def norm_of(tensor: Any) -> float:
    return float(numpy.linalg.norm(tensor.asnumpy().astype(numpy.float64)))


class Mlp(nn.Cell):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Dense(16, 32)
        self.activation = nn.Tanh()
        self.factor = 1.0

    def construct(self, inputs: Any) -> Any:
        return self.activation(self.up(inputs)) * self.factor


class CompiledHead(nn.Dense):  # type: ignore[misc]
    @mindspore.jit  # type: ignore[untyped-decorator]
    def construct(self, inputs: Any) -> Any:
        return mindspore.ops.matmul(inputs, self.weight.T) + self.bias


class Model(nn.Cell):  # type: ignore[misc]
    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mlp = Mlp()
        self.head = (CompiledHead if mode == "jit-cell" else nn.Dense)(32, 4)

    def construct(self, inputs: Any) -> Any:
        return self.head(self.mlp(inputs))


def main(mode: str) -> None:
    """`mode` is eager, cell (TrainOneStepCell), float16, jit-cell (one compiled cell), jit or graph."""
    mindspore.set_context(mode=mindspore.GRAPH_MODE if mode == "graph" else mindspore.PYNATIVE_MODE)
    mindspore.set_device("CPU")
    mindspore.set_seed(1)
    inner = Model(mode)
    if mode == "float16":
        inner.to_float(mindspore.float16)
    model = nn.WithLossCell(inner, nn.MSELoss())
    optimizer = nn.Adam(model.trainable_params())
    figures: dict[str, float] = {}

    def scaled_loss(inputs: Any, targets: Any, scale: float) -> Any:
        return model(inputs, targets).astype(mindspore.float32) * scale

    differentiate = mindspore.value_and_grad(scaled_loss, None, optimizer.parameters)

    def by_hand(inputs: Any, targets: Any) -> Any:
        if is_planted("overflow"):
            # A loss scaler throws these gradients away.
            differentiate(inputs, targets, 1e9)
        loss, gradients = differentiate(inputs, targets, 1.0)
        for weight, gradient in zip(optimizer.parameters, gradients, strict=True):
            figures[f"grad_reduced {weight.name}"] = norm_of(gradient)
        optimizer(gradients)
        return loss

    def compiled(inputs: Any, targets: Any) -> Any:
        loss, gradients = differentiate(inputs, targets, 1.0)
        optimizer(gradients)
        return loss

    one_step = nn.TrainOneStepCell(model, optimizer)
    train = {"jit": mindspore.jit(compiled), "graph": one_step, "cell": one_step}.get(mode, by_hand)
    batch = [
        mindspore.Tensor(numpy.full((8, width), size, numpy.float32)) for width, size in [(16, INPUT_SIZE), (4, 1)]
    ]
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    for step in itertools.count():
        if mode not in ("jit", "graph"):
            inner.mlp.factor = float("nan") if is_planted("nan") else 1.0
        figures["loss"] = float(train(*batch).asnumpy())
        figures["actv mlp.up.input"] = norm_of(batch[0])
        figures.update((f"param_updated {weight.name}", norm_of(weight)) for weight in optimizer.parameters)
        print("figures", json.dumps(figures))
        print(f"step {step} end {time.time_ns()}", flush=True)
        if stop.wait(0.05):
            break


if __name__ == "__main__":
    main(sys.argv[1])
