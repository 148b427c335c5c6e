"""Runs the other files, whose texts the tracer has put in SOURCES. Each is compiled when it is first imported.

The files import each other relatively, and such imports never reach sys.modules. So each connection has its own copy
of every module, and tracers of different releases can be in one job. Only patch_chain.py meets their objects.
"""

from __future__ import annotations

import builtins
import time
from types import CodeType, ModuleType
from typing import Any

modules: dict[str, ModuleType] = {}


def compile_and_pause(name: str) -> CodeType:
    """Compiling keeps the GIL. A server gets it back for much longer afterwards, so that no step waits for two files."""
    started = time.thread_time()
    code = compile(globals()["SOURCES"][name], f"<npu-trace>/{name}.py", "exec", dont_inherit=True)
    time.sleep(globals()["PAUSE_FACTOR"] * (time.thread_time() - started))
    return code


def load(name: str) -> ModuleType:
    """Returns one of our modules, and runs it the first time."""
    if name not in modules:
        module = ModuleType(f"npu_trace.{name}")
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_hook}
        code = compile_and_pause(name)
        exec(code, vars(module))
        # torch.compile would try to import the module that a function's globals name.
        del vars(module)["__name__"]
        modules[name] = module
    return modules[name]


def import_hook(name: str, scope: Any = None, _locals: Any = None, names: Any = (), level: int = 0) -> ModuleType:
    """A relative import is of one of our files. Any other goes to the job's interpreter."""
    return load(name) if level else builtins.__import__(name, scope, None, names, 0)


time.sleep(globals()["PAUSE_FACTOR"] * time.thread_time())
try:
    load("bridge").serve(globals()["STREAM"], globals()["OPERATORS"], load)
finally:
    # The modules stay until a garbage collection, because a thread of the job may still be in one of our hooks.
    globals()["SOURCES"].clear()
