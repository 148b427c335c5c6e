"""Reports each call of an nn.Module."""

from __future__ import annotations

import threading
import time
from typing import Any

from .bridge import Part
from .models import Names, watch_calls


class Main(Part):
    def start(self, settings: dict[str, Any]) -> None:
        self.names = Names()
        watch_calls(self, self.enter, self.leave)

    def enter(self, shared: list[Any], module: Any, *_: object) -> None:
        if not self.names.find(module):
            self.names.add(module)
        shared += [self.names.find(module), time.time_ns()]

    def leave(self, shared: list[Any], module: Any, _result: object) -> None:
        (_, name), start = shared
        call = [start, time.time_ns(), threading.get_native_id(), name, type(module).__name__]
        self.bridge.say({"kind": "module", "call": call})
