"""Plain Python from 3.8 on, with a stack that is known. It prints `step 0` once all its threads are in place."""

import gc
import sys
import threading
import time
from typing import Iterator  # noqa: UP035


def wait_in_générateur(event: threading.Event) -> Iterator[bool]:
    yield event.wait()


def 侧线程() -> None:  # noqa: N802
    print("step 0", flush=True)
    list(wait_in_générateur(threading.Event()))


def far_below() -> None:
    """Its line is further from the one before than a byte of the line table can say."""
    exec(compile("import time" + "\n" * 300 + "time.sleep(100_000)", "far.py", "exec"), {})


def collect_for_ever() -> None:
    gc.disable()
    objects: list[list[int]] = [[] for _ in range(400_000)]
    print("step 0", flush=True)
    while objects:
        start = time.time_ns()
        gc.collect()
        print("gc", start, time.time_ns(), flush=True)
        time.sleep(0.05)


if sys.argv[1:] == ["collect"]:
    collect_for_ever()
threading.Thread(target=侧线程, daemon=True).start()
far_below()
