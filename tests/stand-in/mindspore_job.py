"""A small MindSpore job on the CPU. It prints `step N end T` for each step, and SIGUSR1 ends it."""

import itertools
import signal
import sys
import threading
import time
from typing import Any

import mindspore
import numpy
from mindspore import nn


def main(mode: str) -> None:
    """`mode` is eager, jit or graph."""
    mindspore.set_context(mode=mindspore.GRAPH_MODE if mode == "graph" else mindspore.PYNATIVE_MODE)
    mindspore.set_device("CPU")
    model = nn.WithLossCell(nn.SequentialCell(nn.Dense(16, 32), nn.ReLU(), nn.Dense(32, 4)), nn.MSELoss())
    optimizer = nn.Adam(model.trainable_params())
    differentiate = mindspore.value_and_grad(model, None, optimizer.parameters)

    def by_hand(inputs: Any, targets: Any) -> Any:
        loss, gradients = differentiate(inputs, targets)
        optimizer(gradients)
        return loss

    train = {"eager": by_hand, "jit": mindspore.jit(by_hand), "graph": nn.TrainOneStepCell(model, optimizer)}[mode]
    batch = [mindspore.Tensor(numpy.ones((8, width), numpy.float32)) for width in (16, 4)]
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    for step in itertools.count():
        train(*batch).asnumpy()
        print(f"step {step} end {time.time_ns()}", flush=True)
        if stop.wait(0.05):
            break


if __name__ == "__main__":
    main(sys.argv[1])
