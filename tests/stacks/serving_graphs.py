"""A server like vllm-ascend on torch_npu: its titles, the methods of its worker, its batches, and its ACL graphs.

The same requests arrive in every run, in waves of six. Decode batches of up to GRAPH_SIZE requests replay a graph, and
all others run eagerly. Each step prints faults.py's line, with `batch KIND REQUESTS TOKENS` in it.
SIGUSR1 ends a server of one process. Files in the working directory steer it:
  idle              no wave begins, and the server prints `idle`
  stuck_scheduler   the next wave is never scheduled, and the server prints `stuck`
  stall             holds `RANK SECONDS`, for which that rank stalls once in preparing a decode step
  faults            as faults.py describes; they are planted in preparing too
"""

import argparse
import contextlib
import itertools
import multiprocessing
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import faults
import torch
import torch_npu
from setproctitle import setproctitle

CONTEXT = multiprocessing.get_context("spawn")
GRAPH_SIZE = 4
PROMPT_TOKENS = 20
# The step of a wave in which each request arrives, and how many tokens it generates.
WAVE = [(0, 24), (0, 24), (0, 24), (0, 24), (8, 6), (8, 6)]
WAVE_STEPS = 24


def stall_if_asked():
    file = Path("stall")
    with contextlib.suppress(FileNotFoundError, ValueError):
        rank, seconds = file.read_text().split()
        if int(rank) == faults.RANK:
            file.unlink()
            time.sleep(float(seconds))


class NPUModelRunner:
    def __init__(self, options, device):
        self.options = options
        self.inputs = torch.ones(GRAPH_SIZE, 32).to(device)
        self.weights = torch.full((32, 32), 1 / 32).to(device)
        self.graph = torch_npu.npu.NPUGraph()
        with torch_npu.npu.graph(self.graph):
            self.graph_output = self.layers()
        self.steps = itertools.count()
        self.fault = SimpleNamespace(forward=lambda _: None)
        faults.plant_in(self.fault)
        self.last_sampled = None

    def layers(self):
        hidden = self.inputs
        for _ in range(self.options.layers):
            hidden = torch.relu(hidden @ self.weights)
        return hidden

    def _prepare_inputs(self, tokens):
        self.step = next(self.steps)
        faults.begin_step(self.step)
        self.fault.forward(None)
        if tokens == GRAPH_SIZE:
            stall_if_asked()
        self.scale = self.inputs * tokens

    def run(self, kind, requests, tokens):
        self._prepare_inputs(tokens)
        self.batch = f"batch {kind} {requests} {tokens} "
        if kind in ("decode", "dummy") and requests <= GRAPH_SIZE:
            self.graph.replay()
            self.hidden = self.graph_output + self.scale
        else:
            self.hidden = self.layers() + self.scale
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(self.hidden)

    def execute_model(self, scheduler_output):
        requests = len(scheduler_output.num_scheduled_tokens)
        new = len(scheduler_output.scheduled_new_reqs)
        kind = "decode" if not new else "prefill" if new == requests else "mixed"
        self.run(kind, requests, scheduler_output.total_num_scheduled_tokens)

    def sample_tokens(self):
        """With --overlap, the host waits only for the step before, as under asynchronous scheduling."""
        total = self.hidden.sum()
        if self.options.overlap:
            sampled = torch_npu.npu.Event()
            sampled.record()
            (self.last_sampled or sampled).synchronize()
            self.last_sampled = sampled
        faults.end_step(self.step, None if self.options.overlap else total.item(), self.batch)
        return []


class NPUWorker:
    def __init__(self, options, rank, runner=NPUModelRunner):
        faults.RANK = rank
        torch_npu.npu.set_device(rank)
        ranks = options.tp * options.dp
        if ranks > 1:
            address = "tcp://127.0.0.1:29655"
            torch.distributed.init_process_group("hccl", init_method=address, rank=rank, world_size=ranks)
        self.model_runner = runner(options, f"npu:{rank}")

    @torch.inference_mode()
    def execute_model(self, scheduler_output):
        return self.model_runner.execute_model(scheduler_output) if scheduler_output.num_scheduled_tokens else []

    @torch.inference_mode()
    def sample_tokens(self):
        return self.model_runner.sample_tokens()

    @torch.inference_mode()
    def execute_dummy_batch(self):
        self.model_runner.run("dummy", 0, 0)
        self.model_runner.sample_tokens()


def schedule(wave):
    """Yields a wave's batches. The last is empty, and only says which requests have finished."""
    for step in range(WAVE_STEPS + 1):
        ages = {f"{wave}-{index}": (step - arrival, length) for index, (arrival, length) in enumerate(WAVE)}
        running = {request: age for request, (age, length) in ages.items() if 0 <= age < length}
        tokens = {request: 1 if age else PROMPT_TOKENS for request, age in running.items()}
        yield SimpleNamespace(
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=sum(tokens.values()),
            scheduled_new_reqs=[SimpleNamespace(req_id=request) for request, age in running.items() if not age],
            scheduled_cached_reqs=SimpleNamespace(num_output_tokens=[age for age in running.values() if age]),
            finished_req_ids={request for request, (age, length) in ages.items() if age == length},
        )


def dequeue(pipe):
    return pipe.recv()


def worker_busy_loop(options, rank, pipe):
    setproctitle(f"VLLM::Worker_TP{rank}")
    worker = NPUWorker(options, rank)
    while True:
        method, arguments = dequeue(pipe)
        pipe.send(getattr(worker, method)(*arguments))


def get_response(pipe):
    return pipe.recv()


def start_workers(options, replica):
    """Returns the function that calls a method of every worker. A single worker runs in this process."""
    if options.tp == 1:
        worker = NPUWorker(options, replica)
        return lambda method, *arguments: getattr(worker, method)(*arguments)
    pipes = [CONTEXT.Pipe() for _ in range(options.tp)]
    for rank, (_, theirs) in enumerate(pipes):
        CONTEXT.Process(target=worker_busy_loop, args=(options, rank, theirs)).start()

    def collective_rpc(method, *arguments):
        for ours, _ in pipes:
            ours.send((method, arguments))
        return [get_response(ours) for ours, _ in pipes][-1]

    return collective_rpc


def _process_input_queue():
    if Path("idle").exists():
        faults.say("idle")
    while Path("idle").exists():
        time.sleep(0.02)


def _process_engine_step():
    if Path("stuck_scheduler").exists():
        faults.say("stuck")
        threading.Event().wait()


def run_busy_loop(options, replica):
    """Only the first replica gets requests. The others keep it company with dummy batches."""
    setproctitle("VLLM::EngineCore" + (f"_DP{replica}" if options.dp > 1 else ""))
    call = start_workers(options, replica)
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    for wave in itertools.count():
        _process_input_queue()
        _process_engine_step()
        for batch in schedule(wave):
            if stop.is_set():
                return
            if replica > 0 and batch.num_scheduled_tokens:
                call("execute_dummy_batch")
            elif replica == 0 and call("execute_model", batch) is None:
                call("sample_tokens")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--overlap", action="store_true")
    options = parser.parse_args()
    if options.tp * options.dp == 1:
        run_busy_loop(options, 0)
        return
    cores = [CONTEXT.Process(target=run_busy_loop, args=(options, replica)) for replica in range(options.dp)]
    for core in cores:
        core.start()
    for core in cores:
        core.join()


if __name__ == "__main__":
    main()
