"""Decides which of a job's updates end its steps.

Of several updaters, the one that comes last in the job's loop ends the step, as a GAN's generator does. If it is called
several times with no forward pass between, the step ends after as many calls as the step before it had.
"""

from __future__ import annotations

import sys
import weakref
from types import CodeType
from typing import Any, Callable, List, Tuple

from .compiler import OUR_FILES, walk_stack

# After this many updates by others, the last updater is taken to be out of use. No step has more calls of it either.
MAX_UPDATES_PER_STEP = 4096

# For each frame from the outermost: its code, and the offset of its current instruction.
CallSite = List[Tuple[CodeType, int]]


def call_site() -> CallSite:
    """Returns where in the job's code this thread is."""
    frames = [frame for frame in walk_stack(sys._getframe()) if not frame.f_code.co_filename.startswith(OUR_FILES)]
    return [(frame.f_code, frame.f_lasti) for frame in reversed(frames)]


def is_later(site: CallSite, other_site: CallSite) -> bool:
    """Whether `site` is further on, in the function in which the two first differ."""
    for position, other_position in zip(site, other_site):
        if position != other_position:
            code, offset = position
            other_code, other_offset = other_position
            return code is other_code and offset > other_offset
    return False


class UpdateCycle:
    """Learns the order of the job's updates as they come."""

    def __init__(self) -> None:
        self.known_updaters: weakref.WeakSet[Any] = weakref.WeakSet()
        # A weak reference to the updater that ends steps, and where it is called.
        self.last_updater: Callable[[], Any] = lambda: None
        self.last_site: CallSite = []
        # How often it has been called in a row: in this step, and in the step before.
        self.calls = 0
        self.usual_calls = 1
        # How often other updaters have been called since.
        self.other_calls = 0
        self.has_step_ended = False
        # The current update belongs to the step that has ended, as one more call of the last updater.
        self.is_repeated = False
        # The current update belongs to the step that has ended, and its updater ends the steps from now on.
        self.is_extension = False

    def begin_update(self, updater: Any, has_forward: bool) -> bool:
        """Returns whether the previous step has ended unnoticed, because it had fewer calls than usual."""
        self.is_extension = False
        self.is_repeated = False
        needs_last_updater = self.last_updater() is None or self.other_calls > MAX_UPDATES_PER_STEP
        if needs_last_updater or updater not in self.known_updaters:
            self.add_updater(updater, has_forward, needs_last_updater)

        if updater is not self.last_updater():
            self.other_calls += 1
            self.has_step_ended = False
            return False
        if not has_forward and 0 < self.calls < MAX_UPDATES_PER_STEP:
            self.calls += 1
            self.is_repeated = self.has_step_ended
            return False
        was_short = 0 < self.calls < self.usual_calls
        self.usual_calls = max(self.calls, 1)
        self.calls = 1
        self.other_calls = 0
        self.has_step_ended = False
        return was_short

    def add_updater(self, updater: Any, has_forward: bool, needs_last_updater: bool) -> None:
        """Makes it the last updater if there is none, or if it comes later in the job's loop than that one."""
        self.known_updaters.add(updater)
        site = call_site()
        self.is_extension = (
            not needs_last_updater and self.has_step_ended and (not has_forward or is_later(site, self.last_site))
        )
        if needs_last_updater or self.is_extension:
            self.last_updater = weakref.ref(updater)
            self.last_site = site
            self.calls = 0
            self.usual_calls = 1

    def ends_step(self, updater: Any) -> bool:
        return updater is self.last_updater() and self.calls >= self.usual_calls and not self.is_repeated
