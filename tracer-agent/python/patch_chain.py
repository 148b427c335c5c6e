"""Puts one value of ours in the place of one of the job's. The patches of several tracers form a chain.

Those tracers may be of different releases, and a patch can outlive its tracer. So MARK, and the members of Patch that
`patch_of` and `remove` use on other patches, must keep their names: value, held, around, is_linked and rest_on.
"""

from __future__ import annotations

from typing import Any

# The attribute of our value that leads to its patch.
MARK = "_npu_trace"


def patch_of(held: Any) -> Patch | None:
    """Returns the patch whose value this is.

    `functools.wraps` copies the mark to the job's own wrappers, so the mark alone proves nothing.
    """
    patch = getattr(plain_function(held), "__dict__", {}).get(MARK)
    return patch if getattr(patch, "value", None) is held else None


def plain_function(held: Any) -> Any:
    """Returns the function inside a static method, a class method or a method of pybind11. Other values stay."""
    return held.__func__ if type(held).__name__ in ("staticmethod", "classmethod", "instancemethod") else held


class Patch:
    """Replaces one object in all its owners. An owner is a module or a class, with the name of the attribute."""

    def __init__(self, owners: list[tuple[Any, str]]) -> None:
        self.owners = owners
        first_owner, name = owners[0]
        # The next in the chain: the job's own object, or the value of another patch.
        self.held = vars(first_owner)[name]
        # The same as a function to call. It is in a list, which our value shares, so that it can be changed.
        self.below = [plain_function(self.held)]
        # What the owners hold while the patch is in place.
        self.value: Any = None
        self.action: Any = None
        # The action while the patch is in force, and otherwise None.
        self.around: Any = None
        self.is_linked = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """cloudpickle copies a function with its closure. In the copy, this patch becomes False."""
        return bool, ()

    def set_value(self, value: Any, action: Any) -> None:
        """Sets what the owners will hold, and the action that this value is to run."""
        vars(value)[MARK] = self
        is_decorated = type(self.held) in (staticmethod, classmethod)
        self.value = type(self.held)(value) if is_decorated else value
        self.action = action

    def rest_on(self, held: Any) -> None:
        """Makes `held` the next in the chain."""
        function = plain_function(held)
        self.held = held
        self.below[0] = function

    def top_of_chain(self) -> Any:
        first_owner, name = self.owners[0]
        return vars(first_owner).get(name)

    def replace_in_owners(self, old: Any, new: Any) -> None:
        for owner, name in self.owners:
            if vars(owner).get(name) is old:
                setattr(owner, name, new)

    def apply(self) -> None:
        """Puts the patch in force, and on top of the chain unless it is still in there."""
        top = self.top_of_chain()
        self.around = self.action
        if not self.is_linked and top is not None:
            self.rest_on(top)
            self.is_linked = True
            self.replace_in_owners(top, self.value)

    def remove(self) -> None:
        """Takes this patch out of the chain, together with any other that is no longer in force.

        If the job has put a wrapper of its own on top, the patch has to stay. It then only passes calls on.
        """
        self.around = None
        top = self.top_of_chain()
        held = top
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
        self.replace_in_owners(top, held)
