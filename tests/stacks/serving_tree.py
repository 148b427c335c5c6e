"""The processes of a vLLM server on torch_npu: an API server, an engine core, and two workers with no rank variables.

They have vLLM's titles, and its names for the functions of their loops. The engine has no requests while the file
`idle` exists in the working directory. faults.py says how faults are planted.
"""

import multiprocessing
import os
import time

import faults
import torch
import torch_npu
from setproctitle import setproctitle

CONTEXT = multiprocessing.get_context("spawn")
WORKERS = 2


class NPUWorker:
    def __init__(self, rank):
        faults.RANK = rank
        torch_npu.npu.set_device(rank)
        address = "tcp://127.0.0.1:29655"
        torch.distributed.init_process_group("hccl", init_method=address, rank=rank, world_size=WORKERS)
        self.model = torch.nn.Linear(32, 32).to(f"npu:{rank}").eval()
        self.batch = torch.ones(4, 32).to(f"npu:{rank}")
        faults.plant_in(self.model)

    @torch.inference_mode()
    def execute_model(self, step):
        faults.begin_step(step)
        output = self.model(self.batch)
        torch.distributed.all_reduce(output)
        faults.end_step(step, output.sum().item())


def dequeue(pipe):
    return pipe.recv()


def worker_busy_loop(rank, pipe):
    setproctitle(f"VLLM::Worker_TP{rank}")
    worker = NPUWorker(rank)
    while True:
        pipe.send(worker.execute_model(dequeue(pipe)))


def _process_input_queue():
    while os.path.exists("idle"):
        time.sleep(0.1)


def get_response(pipe):
    return pipe.recv()


def run_busy_loop():
    setproctitle("VLLM::EngineCore")
    pipes = [CONTEXT.Pipe() for _ in range(WORKERS)]
    for rank, (_, theirs) in enumerate(pipes):
        CONTEXT.Process(target=worker_busy_loop, args=(rank, theirs)).start()
    for step in range(10**9):
        _process_input_queue()
        for ours, _ in pipes:
            ours.send(step)
        for ours, _ in pipes:
            get_response(ours)


if __name__ == "__main__":
    core = CONTEXT.Process(target=run_busy_loop)
    core.start()
    core.join()
