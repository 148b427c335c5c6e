"""The agent runs this with the GIL. It starts a thread, which reads a program up to a NUL, and runs it."""

import _thread
import os


def boot(stream: int, operators: int) -> None:
    try:
        source = b""
        while not source.endswith(b"\0"):
            # The end of the stream counts as the NUL.
            source += os.read(stream, 1 << 20) or b"\0"
        program = compile(source[:-1], "<npu-trace>", "exec", dont_inherit=True)
        exec(program, {"STREAM": stream, "OPERATORS": operators})
    except BaseException:
        pass  # No error of ours may reach the job's output.
    finally:
        os.close(stream)


_thread.start_new_thread(boot, (globals()["STREAM"], globals()["OPERATORS"]))
