"""The part that reports each call of an nn.Module."""

from __future__ import annotations

import _thread
import time
from typing import Any

from .bridge import Part
from .models import CallObserver, ModuleCall, ModuleNames


class Main(Part):
    """Sends an event with the start, the end, the thread, the name and the class of each call."""

    def start(self, settings: dict[str, Any]) -> None:
        CallObserver(self, ModuleNames(), self.enter_module, self.leave_module)

    def enter_module(self, call: ModuleCall, *_: object) -> None:
        call.state = time.time_ns()

    def leave_module(self, call: ModuleCall, _result: object) -> None:
        start_time = call.state
        fields = [start_time, time.time_ns(), _thread.get_native_id(), call.name, type(call.module).__name__]
        self.bridge.emit({"kind": "module", "call": fields})
