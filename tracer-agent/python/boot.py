"""The agent runs this with the GIL. It starts a thread, which reads a program up to a NUL, and runs it."""

import _thread
import os


def boot(stream: int, operators: int) -> None:
    try:
        text = b""
        while not text.endswith(b"\0"):
            text += os.read(stream, 1 << 20) or b"\0"
        exec(compile(text[:-1], "<npu-trace>", "exec", dont_inherit=True), {"STREAM": stream, "OPERATORS": operators})
    except BaseException:
        pass
    finally:
        os.close(stream)


_thread.start_new_thread(boot, (globals()["STREAM"], globals()["OPERATORS"]))
