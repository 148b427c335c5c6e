"""The stand-in's server, decoding for ever, with step lines like those of `trainer --usage`.

A step takes about 10 ms: Python prepares it for 1 ms, and then one graph runs. SIGUSR1 ends the run.
tests/stacks must be on PYTHONPATH.
"""

import itertools
import os
import signal
import sys
import threading
import time
from types import ModuleType, SimpleNamespace

import serving_graphs
from setproctitle import setproctitle

LAYERS = 170
PREPARING_LOOPS = 30_000


class Runner(serving_graphs.NPUModelRunner):
    def _prepare_inputs(self, tokens: int) -> None:
        sum(index for index in range(PREPARING_LOOPS))
        self.scale = self.inputs * tokens

    def sample_tokens(self) -> list[float]:
        return [self.hidden.sum().item()]


def define(module: str, name: str, value: type) -> None:
    """Puts a class where vLLM has it."""
    sys.modules[module] = ModuleType(module)
    setattr(sys.modules[module], name, value)


def main() -> None:
    setproctitle("VLLM::EngineCore")
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: stop.set())
    define("vllm.v1.worker.worker_base", "WorkerBase", serving_graphs.NPUWorker)
    define("vllm.v1.worker.gpu_model_runner", "GPUModelRunner", Runner)
    worker = serving_graphs.NPUWorker(SimpleNamespace(tp=1, dp=1, layers=LAYERS), 0, Runner)
    _, batch, *_ = serving_graphs.schedule(0)

    previous = time.perf_counter()
    for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        worker.execute_model(batch)
        worker.sample_tokens()
        now = time.perf_counter()
        usage = (
            f"pid {os.getpid()} threads-ms {time.thread_time() * 1e3:.6f} process-ms {time.process_time() * 1e3:.6f}"
        )
        os.write(sys.stdout.fileno(), f"step {step} ms {(now - previous) * 1e3:.6f} {usage}\n".encode())
        previous = now


if __name__ == "__main__":
    main()
