"""One value of ours in the place of one of the job's. Those of several tracers form a chain down to the job's own."""

from __future__ import annotations

from typing import Any

MARK = "_npu_trace"


def patch_of(held: Any) -> Patch | None:
    """`functools.wraps` copies the mark to the job's own wrappers, so the patch must know the value as its own."""
    patch = getattr(undressed(held), "__dict__", {}).get(MARK)
    return patch if getattr(patch, "value", None) is held else None


def undressed(held: Any) -> Any:
    """The function in a static method, a class method, or a method of pybind11."""
    return held.__func__ if type(held).__name__ in ("staticmethod", "classmethod", "instancemethod") else held


class Patch:
    def __init__(self, owners: list[tuple[Any, str]]) -> None:
        self.owners = owners
        # What the first owner held, and the same as a function to call. Our value shares the list.
        self.held = vars(owners[0][0])[owners[0][1]]
        self.below = [undressed(self.held)]
        self.value: Any = None
        self.action: Any = None
        # The action, while the patch is in force.
        self.around: Any = None
        self.is_linked = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """cloudpickle copies a function with its closure. There, this becomes False."""
        return bool, ()

    def use(self, value: Any, action: Any) -> None:
        vars(value)[MARK] = self
        is_dressed = type(self.held) in (staticmethod, classmethod)
        self.value, self.action = type(self.held)(value) if is_dressed else value, action

    def rest_on(self, held: Any) -> None:
        self.held, self.below[0] = held, undressed(held)

    def current(self) -> Any:
        return vars(self.owners[0][0]).get(self.owners[0][1])

    def replace(self, old: Any, new: Any) -> None:
        for owner, name in self.owners:
            if vars(owner).get(name) is old:
                setattr(owner, name, new)

    def place(self) -> None:
        self.around, held = self.action, self.current()
        if not self.is_linked and held is not None:
            self.rest_on(held)
            self.is_linked = True
            self.replace(held, self.value)

    def lift(self) -> None:
        """Under a wrapper that the job has put on it since, it has to stay. It then does nothing."""
        self.around = None
        top = held = self.current()
        chain = []
        while patch := patch_of(held):
            chain.append(patch)
            held = patch.held
        if self not in chain:
            return
        for patch in reversed(chain):
            patch.is_linked = patch.around is not None
            if patch.is_linked:
                patch.rest_on(held)
                held = patch.value
        self.replace(top, held)
