"""The job's nn.Modules: their names, and their calls."""

from __future__ import annotations

import _thread
import re
import weakref
from typing import Any, Callable, Iterator

from .bridge import Part, require_module
from .patches import observe

WRAPPER_NAMES = re.compile(r"^(module\b\.?)+|\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\b\.?")
# A job may make new modules for ever, so all names are forgotten when there are this many.
MAX_KNOWN_MODULES = 1_000_000


def without_wrappers(name: str) -> str:
    """Removes from a name what DDP, FSDP and the like add to it."""
    return WRAPPER_NAMES.sub("", name).rstrip(".")


def has_parameters(module: Any) -> bool:
    return next(module.parameters(), None) is not None


class ModuleNames:
    """The name of each module. One that is called and has no name yet is a model, and names all that it holds."""

    def __init__(self, on_new_model: Callable[[], object] = lambda: None) -> None:
        # By the id of each module: the module, its model, and its name there.
        self.entries: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], str]] = {}
        # The models that have parameters, in the order in which they were first called.
        self.model_references: list[weakref.ref[Any]] = []
        self.on_new_model = on_new_model

    def named_parts(self, model: Any) -> Iterator[tuple[str, Any]]:
        """Yields the model and all modules in it, each after its path. The model's own path is empty."""
        return ((without_wrappers(path), module) for path, module in model.named_modules())

    def has_parameters(self, module: Any) -> bool:
        return has_parameters(module)

    def models(self) -> list[Any]:
        models = (reference() for reference in self.model_references)
        return [model for model in models if model is not None]

    def add_model(self, model: Any) -> None:
        if len(self.entries) > MAX_KNOWN_MODULES:
            self.entries.clear()
        for path, module in self.named_parts(model):
            name = path or type(module).__name__
            self.entries[id(module)] = weakref.ref(module), weakref.ref(model), name
        if self.has_parameters(model):
            # What was taken for a model may have turned out to be a part of this one.
            others = [other for other in self.models() if other is not model and self.model_of(other) is other]
            self.model_references = [weakref.ref(kept) for kept in [*others, model]]
            self.on_new_model()

    def find(self, module: Any) -> tuple[Any, str]:
        """Returns the module's model, and its name there. They are None and empty if it has none."""
        entry = self.entries.get(id(module))
        if entry:
            module_reference, model_reference, name = entry
            # The id may be that of a module which is gone.
            if module_reference() is module:
                return model_reference(), name
        return None, ""

    def model_of(self, module: Any) -> Any:
        model, _ = self.find(module)
        return model

    def stage_of(self, model: Any) -> int:
        """Returns msprobe's virtual stage: the index of the model among the rank's models."""
        return next((stage for stage, reference in enumerate(self.model_references) if reference() is model), 0)


class ModuleCall:
    """One call of a module, from its start to its end."""

    def __init__(self, module: Any, caller: ModuleCall | None, stage: int, name: str) -> None:
        self.module = module
        self.caller = caller
        self.stage = stage
        self.name = name
        # Whoever observes the call may keep something here until its end.
        self.state: Any = None


class CallStack:
    """Follows the calls of modules. `enter` gets each call, its arguments and its keywords; `leave` gets its result."""

    def __init__(
        self, part: Part, names: ModuleNames, enter: Callable[..., object], leave: Callable[..., object]
    ) -> None:
        self.names = names
        self.on_enter = enter
        self.on_leave = leave
        self.innermost_by_thread: dict[int, ModuleCall | None] = {}
        part.undo_actions.append(self.innermost_by_thread.clear)

    def current_call(self) -> ModuleCall | None:
        return self.innermost_by_thread.get(_thread.get_ident())

    def enter(self, arguments: Any, keywords: Any) -> ModuleCall:
        module = arguments[0]
        caller = self.current_call()
        model, name = self.names.find(module)
        if model is None and caller and not self.names.has_parameters(module):
            # It belongs to no model, and may serve every layer. So it is named after its caller.
            call = ModuleCall(module, caller, caller.stage, f"{caller.name}.{type(module).__name__}")
        else:
            if model is None:
                self.names.add_model(module)
                model, name = self.names.find(module)
            call = ModuleCall(module, caller, self.names.stage_of(model), name)
        self.innermost_by_thread[_thread.get_ident()] = call
        self.on_enter(call, arguments[1:], keywords)
        return call

    def leave(self, call: ModuleCall, result: Any) -> None:
        self.innermost_by_thread[_thread.get_ident()] = call.caller
        self.on_leave(call, result)


class CallObserver(CallStack):
    """Follows the calls of all torch's modules, until `part` stops."""

    def __init__(
        self, part: Part, names: ModuleNames, enter: Callable[..., object], leave: Callable[..., object]
    ) -> None:
        super().__init__(part, names, enter, leave)
        observe(part, [(require_module("torch").nn.Module, "_call_impl")], self.enter, self.leave)
