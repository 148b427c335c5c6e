"""Runs the other files, whose texts the tracer has put in SOURCES. Each is compiled when it is first imported.

They import each other relatively, which never reaches sys.modules.
"""

from __future__ import annotations

import builtins
from types import ModuleType
from typing import Any

modules: dict[str, ModuleType] = {}


def load(name: str) -> ModuleType:
    if name not in modules:
        module = ModuleType(f"npu_trace.{name}")
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_either}
        exec(compile(globals()["SOURCES"][name], f"<npu-trace>/{name}.py", "exec", dont_inherit=True), vars(module))
        # torch.compile imports the module that a function's globals name.
        del vars(module)["__name__"]
        modules[name] = module
    return modules[name]


def import_either(name: str, scope: Any = None, _locals: Any = None, names: Any = (), level: int = 0) -> ModuleType:
    return load(name) if level else builtins.__import__(name, scope, None, names, 0)


load("bridge").serve(globals()["STREAM"], globals()["OPERATORS"], load)
