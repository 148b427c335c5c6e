"""The job's nn.Modules: their calls, and their names."""

from __future__ import annotations

import _thread
import re
import weakref
from typing import Any, Callable

from .bridge import Part, imported
from .patches import observe

WRAPPERS = re.compile(r"^(module\b\.?)+|\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\b\.?")


def bare(name: str) -> str:
    """Without what DDP, FSDP and the like put in it."""
    return WRAPPERS.sub("", name).rstrip(".")


def has_parameters(module: Any) -> bool:
    return next(module.parameters(), None) is not None


class Names:
    """A module that is called and has no name yet is a model, and names all that it holds."""

    def __init__(self, found: Callable[[], object] = bool) -> None:
        self.known: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], str]] = {}
        # Those that have parameters, in the order in which they were first called.
        self.references: list[weakref.ref[Any]] = []
        self.found = found

    def models(self) -> list[Any]:
        return [model for model in (it() for it in self.references) if model is not None]

    def add(self, model: Any) -> None:
        if len(self.known) > 1_000_000:
            self.known.clear()
        for name, module in model.named_modules():
            self.known[id(module)] = weakref.ref(module), weakref.ref(model), bare(name) or type(module).__name__
        if has_parameters(model):
            outermost = [it for it in self.models() if it is not model and self.find(it)[0] is it]
            self.references = [weakref.ref(it) for it in [*outermost, model]]
            self.found()

    def find(self, module: Any) -> tuple[Any, str]:
        """Its model, and its name there. None and nothing, if it has none."""
        entry = self.known.get(id(module))
        return (entry[1](), entry[2]) if entry and entry[0]() is module else (None, "")

    def stage_of(self, model: Any) -> int:
        """msprobe's virtual stage: the model's place among the rank's."""
        return next((stage for stage, it in enumerate(self.references) if it() is model), 0)


class Call:
    def __init__(self, module: Any, caller: Call | None, stage: int, name: str) -> None:
        self.module, self.caller, self.stage, self.name = module, caller, stage, name
        # For whoever watches, from the call's start to its end.
        self.note: Any = None


class Calls:
    """`enter` gets each call with its arguments and keywords, and `leave` with its result."""

    def __init__(self, part: Part, names: Names, enter: Callable[..., object], leave: Callable[..., object]) -> None:
        self.names, self.on_enter, self.on_leave = names, enter, leave
        self.innermost: dict[int, Call | None] = {}
        observe(part, [(imported("torch").nn.Module, "_call_impl")], self.enter, self.leave)

    def current(self) -> Call | None:
        return self.innermost.get(_thread.get_ident())

    def enter(self, arguments: Any, keywords: Any) -> Call:
        module, caller = arguments[0], self.current()
        model, name = self.names.find(module)
        if model is None and caller and not has_parameters(module):
            # It belongs to no model, and may serve every layer.
            call = Call(module, caller, caller.stage, f"{caller.name}.{type(module).__name__}")
        else:
            if model is None:
                self.names.add(module)
                model, name = self.names.find(module)
            call = Call(module, caller, self.names.stage_of(model), name)
        self.innermost[_thread.get_ident()] = call
        self.on_enter(call, arguments[1:], keywords)
        return call

    def leave(self, call: Call, result: Any) -> None:
        self.innermost[_thread.get_ident()] = call.caller
        self.on_leave(call, result)
