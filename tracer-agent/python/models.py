"""The job's nn.Modules: their calls, and their names."""

from __future__ import annotations

import re
import weakref
from typing import Any, Callable

from .bridge import Part, imported
from .patches import refuse_if_compiled, wrap

WRAPPERS = re.compile(r"^(module\b\.?)+|\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\b\.?")


def bare(name: str) -> str:
    """Without what DDP, FSDP and the like put in it."""
    return WRAPPERS.sub("", name).rstrip(".")


class Names:
    """A module that is called and has no name yet is a model, and names all that it holds."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], str]] = {}

    def add(self, model: Any) -> None:
        if len(self.known) > 1_000_000:
            self.known.clear()
        for name, module in model.named_modules():
            self.known[id(module)] = weakref.ref(module), weakref.ref(model), bare(name) or type(module).__name__

    def find(self, module: Any) -> tuple[Any, str] | None:
        """Its model, and its name there."""
        entry = self.known.get(id(module))
        return (entry[1](), entry[2]) if entry and entry[0]() is module else None


def watch_calls(part: Part, enter: Callable[..., object], leave: Callable[..., object]) -> None:
    """Both get a list for what they share, and the module; then the arguments and keywords, or the result."""
    refuse_if_compiled()
    guarded_enter, guarded_leave = part.guarded(enter), part.guarded(leave)

    def around(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        shared: list[Any] = []
        result = None
        guarded_enter(shared, arguments[0], arguments[1:], keywords)
        try:
            result = function(*arguments, **keywords)
            return result
        finally:
            if shared:
                guarded_leave(shared, arguments[0], result)

    wrap(part, [imported("torch").nn.Module], "_call_impl", around)
