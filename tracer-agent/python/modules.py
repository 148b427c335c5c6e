"""Reports each call of an nn.Module."""

from __future__ import annotations

import _thread
import time
from typing import Any

from .bridge import Part
from .models import Call, Calls, Names


class Main(Part):
    def start(self, settings: dict[str, Any]) -> None:
        Calls(self, Names(), self.enter, self.leave)

    def enter(self, call: Call, *_: object) -> None:
        call.note = time.time_ns()

    def leave(self, call: Call, _result: object) -> None:
        said = [call.note, time.time_ns(), _thread.get_native_id(), call.name, type(call.module).__name__]
        self.bridge.say({"kind": "module", "call": said})
