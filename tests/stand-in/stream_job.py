"""A job on real torch_npu that waits for its stream once a step, and then sleeps. SIGUSR1 ends it."""

import importlib
import itertools
import signal
import threading
import time

import torch


def main() -> None:
    npu = importlib.import_module("torch_npu").npu
    npu.set_device(0)
    weight = torch.ones(4).to("npu").requires_grad_()
    optimizer = torch.optim.AdamW([weight], foreach=True)
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    for step in itertools.count():
        torch.autograd.backward(weight.relu(), weight.detach())
        optimizer.step()
        npu.current_stream().synchronize()
        print(f"step {step}", flush=True)
        time.sleep(0.03)
        if stop.is_set():
            break


if __name__ == "__main__":
    main()
