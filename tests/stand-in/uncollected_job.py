"""A job that never collects garbage, and spends its steps inside a forward pass.

Each step prints `step N allocated B`, where B is the number of bytes that tensors hold on the device.
"""

import gc
import importlib
import itertools
import time

import torch
from torch import Tensor, nn

WIDTH = 256
PAUSE_S = 0.01


class Pause(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        time.sleep(PAUSE_S)
        return hidden.relu()


def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    batch = torch.ones(WIDTH, WIDTH).to("npu")
    loss = nn.functional.mse_loss(model(batch), batch)
    torch.autograd.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()


def main() -> None:
    torch.set_num_threads(1)
    npu = importlib.import_module("torch_npu").npu
    npu.set_device(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Pause(), nn.Linear(WIDTH, WIDTH)).to("npu")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    gc.disable()
    for step in itertools.count():
        train(model, optimizer)
        print("step", step, "allocated", npu.memory_allocated(), flush=True)


main()
