"""Plain Python from 3.8 on, with a stack that is known. It prints `step 0` once all its threads are in place."""

import ctypes
import gc
import itertools
import random
import sys
import threading
import time
from typing import Iterator  # noqa: UP035


def wait_in_générateur(event: threading.Event) -> Iterator[bool]:
    yield event.wait()


def 侧线程() -> None:
    print("step 0", flush=True)
    list(wait_in_générateur(threading.Event()))


def far_below() -> None:
    """Its line is further from the one before than a byte of the line table can say."""
    exec(compile("import time" + "\n" * 300 + "time.sleep(100_000)", "far.py", "exec"), {})  # noqa: S102


def collect_for_ever() -> None:
    gc.disable()
    objects: list[list[int]] = [[] for _ in range(400_000)]
    print("step 0", flush=True)
    while objects:
        start = time.time_ns()
        gc.collect()
        print("gc", start, time.time_ns(), flush=True)
        time.sleep(0.05)


class Engine:
    def execute_model(self, step: int) -> float:
        start = time.monotonic()
        time.sleep(0.02)
        assert time.monotonic() - start >= 0.02
        if step % 3 == 2:
            raise ValueError
        return random.random()


def serve() -> None:
    """Ends with an error if its random numbers, its sleeps, its exceptions or its class are not its own."""
    random.seed(1)
    twin, engine, own = random.Random(1), Engine(), Engine.execute_model
    for step in itertools.count():
        try:
            assert engine.execute_model(step) == twin.random()
        except ValueError:
            assert step % 3 == 2
        print("step", step, "own" if Engine.execute_model is own else "wrapped", "end", time.time_ns(), flush=True)


if sys.argv[1:] == ["serve"]:
    serve()
if sys.argv[1:] == ["gil"]:
    threading.Thread(target=侧线程, daemon=True).start()
    time.sleep(0.05)
    ctypes.PyDLL(None).sleep(12)
    serve()
if sys.argv[1:] == ["collect"]:
    collect_for_ever()
threading.Thread(target=侧线程, daemon=True).start()
far_below()
