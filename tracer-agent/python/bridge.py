"""The conversation with one tracer. However it ends, every part is stopped and every hook removed.

The tracer sends a line of JSON for each order, and an empty one every second. We send frames: a letter, a length, and
JSON or operators. No thread of the job waits for any of it.
"""

from __future__ import annotations

import _socket
import atexit
import contextlib
import json
import os
import select
import struct
import sys
import time
from collections import deque
from types import ModuleType
from typing import Any, Callable

from .compiler import compiler, is_tracing, never_compiled

TICK_MS = 25
PATIENCE_S = 10
EXIT_PATIENCE_S = 4
MOST_EVENTS = 200_000
MOST_UNSENT_BYTES = 16 << 20


class Refusal(Exception):
    """Its text is for the user: the cause, and on a second line the remedy."""


def imported(name: str) -> Any:
    """Importing a framework is the job's business."""
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        raise Refusal(f"the job has not imported {name}")
    return module


class Part:
    """One thing that the tracer can switch on. Each file of this kind has a class called Main."""

    def __init__(self, bridge: Bridge, name: str) -> None:
        self.bridge, self.name = bridge, name
        self.is_on = True
        # In the order in which they were done.
        self.undo: list[Callable[[], object]] = []

    def start(self, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def hear(self, order: dict[str, Any]) -> None:
        pass

    def tick(self) -> None:
        """On the bridge's own thread."""

    def at_exit(self) -> None:
        """On the job's main thread."""

    def stop(self) -> None:
        self.is_on = False
        while self.undo:
            with contextlib.suppress(Exception):
                self.undo.pop()()

    def say(self, kind: str, **members: object) -> None:
        self.bridge.say({"kind": kind, "part": self.name, **members})

    def guarded(self, function: Callable[..., object]) -> Callable[..., None]:
        """An error ends this part, and goes no further."""

        def call(*arguments: object) -> None:
            if self.is_on and os.getpid() == self.bridge.pid:
                try:
                    function(*arguments)
                except Exception as error:
                    self.fail(error)

        return call

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For the job to call: guarded, never compiled, and idle while torch traces the job. None if it did not run."""
        is_compiling = getattr(getattr(sys.modules.get("torch"), "compiler", None), "is_compiling", bool)

        def call(*arguments: object) -> Any:
            # The compiler reads no further than this.
            if is_compiling():
                return None
            switch = compiler.switch
            prior = switch and switch(None)
            try:
                if self.is_on and os.getpid() == self.bridge.pid and not is_tracing():
                    return function(*arguments)
            except Exception as error:
                self.fail(error)
            finally:
                if switch and prior is not None:
                    switch(prior)
            return None

        # torch.save would warn that it leaves out a tensor's hook.
        vars(call)["__torch_unserializable__"] = True
        return never_compiled(call)

    def on_compiled_region(self, listener: Callable[[bool], object]) -> None:
        hook = self.hook(listener)
        self.undo.append(lambda: compiler.listeners.remove(hook))
        compiler.listeners.append(hook)

    def on_tick(self, chore: Callable[[], object]) -> None:
        guarded = self.guarded(chore)
        self.undo.append(lambda: self.bridge.chores.remove(guarded))
        self.bridge.chores.append(guarded)

    def fail(self, error: Exception) -> None:
        self.is_on = False
        self.say("failed", text=str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}")


class Bridge:
    def __init__(self, stream: int, operators: int, load: Callable[[str], ModuleType]) -> None:
        self.socket = _socket.socket(fileno=stream)
        self.socket.setblocking(False)
        self.operators, self.load, self.pid = operators, load, os.getpid()
        self.parts: dict[str, Part] = {}
        self.chores: list[Callable[[], None]] = [compiler.tick]
        self.events: deque[dict[str, Any]] = deque()
        self.dropped = 0
        self.unsent = bytearray()
        self.is_open = True
        self.is_exiting = False

    def say(self, event: dict[str, Any]) -> None:
        if len(self.events) < MOST_EVENTS:
            self.events.append(event)
        else:
            self.dropped += 1

    def send(self, letter: bytes, payload: bytes, count: int) -> None:
        if len(self.unsent) < MOST_UNSENT_BYTES:
            self.unsent += letter + struct.pack("<I", len(payload)) + payload
        else:
            self.dropped += count

    def send_events(self, until: int) -> None:
        """A piece of a file ends the frame, so that neither a frame nor our turn with the GIL gets long."""
        events = []
        for _ in range(len(self.events)):
            events.append(self.events.popleft())
            if events[-1]["kind"] == "piece":
                break
        self.send(b"J", json.dumps({"until": until, "dropped": self.dropped, "events": events}).encode(), len(events))

    def flush(self) -> None:
        until = time.time_ns()
        for chore in list(self.chores):
            chore()
        for name, part in list(self.parts.items()):
            part.guarded(part.tick)()
            if not part.is_on:
                self.parts.pop(name).stop()
        if len(self.unsent) < MOST_UNSENT_BYTES:
            self.send_events(until)
        with contextlib.suppress(BlockingIOError):
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _socket.MSG_NOSIGNAL)]

    def obey(self, order: dict[str, Any]) -> None:
        name = order["part"]
        part = self.parts.get(name) or Part(self, name)
        try:
            if "start" in order:
                part = self.parts[name] = self.load(name).Main(self, name)
                part.start(order["start"])
                part.say("started")
            elif "stop" in order:
                part.guarded(part.tick)()
                part.stop()
                part.say("stopped")
            else:
                part.hear(order["tell"])
        except Exception as error:
            part.fail(error)

    def converse(self) -> None:
        poll, unread, heard_at = select.poll(), b"", time.monotonic()
        poll.register(self.socket, select.POLLIN)
        while not self.is_exiting:
            self.flush()
            if poll.poll(1 if self.unsent or self.events else TICK_MS):
                chunk = self.socket.recv(1 << 16)
                if not chunk:
                    return
                *lines, unread = (unread + chunk).split(b"\n")
                for line in filter(None, lines):
                    self.obey(json.loads(line))
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > PATIENCE_S and not poll.poll(0):
                return
        self.flush()
        deadline = time.monotonic() + EXIT_PATIENCE_S / 2
        while (self.unsent or self.events) and time.monotonic() < deadline:
            time.sleep(0.001)
            self.flush()

    def at_exit(self) -> None:
        """A thread that is in torch while the interpreter ends can crash it, so ours goes first."""
        if os.getpid() == self.pid:
            for part in list(self.parts.values()):
                part.guarded(part.at_exit)()
            self.say({"kind": "exiting"})
            self.is_exiting, deadline = True, time.monotonic() + EXIT_PATIENCE_S
            while self.is_open and time.monotonic() < deadline:
                time.sleep(0.005)


def serve(stream: int, operators: int, load: Callable[[str], ModuleType]) -> None:
    bridge = Bridge(stream, operators, load)
    try:
        atexit.register(bridge.at_exit)
        bridge.converse()
    finally:
        while bridge.parts:
            bridge.parts.popitem()[1].stop()
        bridge.socket.detach()
        if not bridge.is_exiting:
            atexit.unregister(bridge.at_exit)
        bridge.is_open = False
