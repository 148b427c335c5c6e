"""Which of a job's updates end its steps.

Of several updaters, the one that comes last in the job's loop ends the step, as a GAN's generator does. If it is called
several times with no forward pass between, the step ends with as many calls as the last one had.
"""

from __future__ import annotations

import sys
import weakref
from types import CodeType
from typing import Any, Callable, List, Tuple

from .compiler import OUR_FILES, outwards

# After so many updates by others, the last updater is taken to have been retired.
MOST_UPDATES = 4096

# For each frame from the outermost: its code, and how far it has got.
Site = List[Tuple[CodeType, int]]


def call_site() -> Site:
    frames = [it for it in outwards(sys._getframe()) if not it.f_code.co_filename.startswith(OUR_FILES)]
    return [(it.f_code, it.f_lasti) for it in reversed(frames)]


def is_later(site: Site, other: Site) -> bool:
    parting = next(((own, theirs) for own, theirs in zip(site, other) if own != theirs), None)
    return parting is not None and parting[0][0] is parting[1][0] and parting[0][1] > parting[1][1]


class Cycle:
    def __init__(self) -> None:
        self.known: weakref.WeakSet[Any] = weakref.WeakSet()
        # The updater that ends steps, where it is called, and how often it was in a row.
        self.last: Callable[[], Any] = lambda: None
        self.last_site: Site = []
        self.calls, self.usual_calls, self.other_calls = 0, 1, 0
        self.has_ended = False
        # The update under way belongs to the step that has ended: as one more call, or as a new last updater's.
        self.is_repeated = self.is_continued = False

    def begin(self, updater: Any, has_forward: bool) -> bool:
        """Returns whether the step before this has ended unnoticed, as it had fewer calls than usual."""
        self.is_continued = self.is_repeated = False
        is_vacant = self.last() is None or self.other_calls > MOST_UPDATES
        if is_vacant or updater not in self.known:
            self.known.add(updater)
            site = call_site()
            self.is_continued = not is_vacant and self.has_ended and (not has_forward or is_later(site, self.last_site))
            if is_vacant or self.is_continued:
                self.last, self.last_site, self.calls, self.usual_calls = weakref.ref(updater), site, 0, 1
        was_short = False
        if updater is not self.last():
            self.other_calls, self.has_ended = self.other_calls + 1, False
        elif has_forward or not 0 < self.calls < MOST_UPDATES:
            was_short = 0 < self.calls < self.usual_calls
            self.usual_calls, self.calls, self.other_calls, self.has_ended = max(self.calls, 1), 1, 0, False
        else:
            self.calls, self.is_repeated = self.calls + 1, self.has_ended
        return was_short

    def ends_step(self, updater: Any) -> bool:
        return updater is self.last() and self.calls >= self.usual_calls and not self.is_repeated
