"""The connection to one tracer. However it ends, every part is stopped and every hook is removed.

The tracer sends a line of JSON for each command, and an empty line every second as a heartbeat. We send frames: a
letter, a length, and then events as JSON or records of operators. No thread of the job waits for any of this.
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

from .compiler import compile_guard, is_tracing, never_compiled

TICK_MS = 25
# The tick while something waits to be sent.
BUSY_TICK_MS = 1
# A tracer that has been silent for this long is taken to be gone.
SILENCE_TIMEOUT_S = 10
# How long the job's exit may be delayed, so that our thread can end first.
EXIT_TIMEOUT_S = 4
MAX_QUEUED_EVENTS = 200_000
MAX_UNSENT_BYTES = 16 << 20
RECEIVE_BYTES = 1 << 16

EVENTS_FRAME = b"J"
OPERATORS_FRAME = b"O"


class Refusal(Exception):
    """An error that is written for the user: what is wrong, and perhaps what to do about it."""

    def __init__(self, text: str, advice: str | None = None) -> None:
        super().__init__(text)
        self.advice = advice


def require_module(name: str) -> Any:
    """Returns a module that the job has finished importing. We never import a framework ourselves."""
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        raise Refusal(f"the job has not imported {name}")
    return module


class Part:
    """One feature that the tracer can switch on, with all that must be undone when it stops.

    The file of such a feature has a subclass called Main. A plain Part groups patches that are removed together.
    """

    def __init__(self, bridge: Bridge, name: str) -> None:
        self.bridge = bridge
        self.name = name
        self.is_active = True
        # It is False if all that the part patches is called outside the compiler, as the loop of a server is.
        self.may_be_compiled = True
        # They are run in reverse order. They must also let go of tensors and buffers, because a stopped part is freed
        # only by a garbage collection, which the job may have switched off.
        self.undo_actions: list[Callable[[], object]] = []

    def start(self, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def on_command(self, command: dict[str, Any]) -> None:
        """Called on the bridge's own thread, for each further command of the tracer."""

    def tick(self) -> None:
        """Called on the bridge's own thread, many times a second."""

    def at_exit(self) -> None:
        """Called on the job's main thread, when the interpreter ends."""

    def stop(self) -> None:
        self.is_active = False
        while self.undo_actions:
            with contextlib.suppress(Exception):
                self.undo_actions.pop()()

    def emit(self, kind: str, **fields: object) -> None:
        """Queues an event for the tracer."""
        self.bridge.emit({"kind": kind, "part": self.name, **fields})

    def guarded(self, function: Callable[..., object]) -> Callable[..., Any]:
        """Wraps a function so that an error only ends this part. In a forked child it does nothing."""

        def call(*arguments: object) -> Any:
            if self.is_active and os.getpid() == self.bridge.pid:
                try:
                    return function(*arguments)
                except Exception as error:
                    self.fail(error)
            return None

        return call

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function for the job to call. The wrapper returns None if the function did not run.

        It is guarded, it is never compiled, and it does nothing while torch traces the job.
        """
        is_compiling = getattr(getattr(sys.modules.get("torch"), "compiler", None), "is_compiling", bool)

        def call(*arguments: object) -> Any:
            # The compiler reads no further than this.
            if is_compiling():
                return None
            switch = compile_guard.switch
            prior_callback = switch and switch(None)
            try:
                if self.is_active and os.getpid() == self.bridge.pid and not is_tracing():
                    return function(*arguments)
            except Exception as error:
                self.fail(error)
            finally:
                if switch and prior_callback is not None:
                    switch(prior_callback)
            return None

        # Without this, torch.save warns that it leaves out a tensor's hook.
        vars(call)["__torch_unserializable__"] = True
        return never_compiled(call)

    def add_region_listener(self, listener: Callable[[bool], object]) -> None:
        """The listener is called with True when a compiled region begins, and with False when it ends."""
        hook = self.hook(listener)
        self.undo_actions.append(lambda: compile_guard.listeners.remove(hook))
        compile_guard.listeners.append(hook)

    def add_tick_callback(self, callback: Callable[[], object]) -> None:
        """The callback is called on the bridge's own thread, many times a second."""
        guarded = self.guarded(callback)
        self.undo_actions.append(lambda: self.bridge.tick_callbacks.remove(guarded))
        self.bridge.tick_callbacks.append(guarded)

    def fail(self, error: Exception) -> None:
        """Reports the error, unless the part has already ended. The bridge's next tick removes the part's hooks."""
        if not self.is_active:
            return
        self.is_active = False
        if isinstance(error, Refusal):
            self.emit("failed", text=str(error), advice=error.advice)
        else:
            # The tracer shows the text as one line, so further lines go below it.
            first_line, _, further_lines = f"{type(error).__name__}: {error}".partition("\n")
            self.emit("failed", text=first_line, advice=further_lines or None)


class Bridge:
    """The socket to the tracer, the parts that the tracer has started, and their queue of events."""

    def __init__(self, stream: int, operators_control: int, load: Callable[[str], ModuleType]) -> None:
        self.socket = _socket.socket(fileno=stream)
        self.socket.setblocking(False)
        # The address of the agent's function that operators.py calls.
        self.operators_control = operators_control
        self.load = load
        self.pid = os.getpid()
        self.parts: dict[str, Part] = {}
        self.tick_callbacks: list[Callable[[], None]] = [compile_guard.tick]
        self.events: deque[dict[str, Any]] = deque()
        # How many events there was no room for.
        self.dropped = 0
        self.unsent = bytearray()
        self.is_open = True
        self.is_exiting = False

    def emit(self, event: dict[str, Any]) -> None:
        """Queues an event. Any thread may call this."""
        if len(self.events) < MAX_QUEUED_EVENTS:
            self.events.append(event)
        else:
            self.dropped += 1

    def queue_frame(self, letter: bytes, payload: bytes, event_count: int) -> None:
        if len(self.unsent) < MAX_UNSENT_BYTES:
            self.unsent += letter + struct.pack("<I", len(payload)) + payload
        else:
            self.dropped += event_count

    def queue_events_frame(self, until: int) -> None:
        """A piece of a file ends the frame, so that the frame stays small and we do not keep the GIL for long."""
        events = []
        for _ in range(len(self.events)):
            events.append(self.events.popleft())
            if events[-1]["kind"] == "piece":
                break
        batch = {"until": until, "dropped": self.dropped, "events": events}
        self.queue_frame(EVENTS_FRAME, json.dumps(batch).encode(), len(events))

    def tick(self) -> None:
        """Runs the periodic work, stops the parts that have failed, and sends what the socket takes."""
        until = time.time_ns()
        for callback in list(self.tick_callbacks):
            callback()
        for name, part in list(self.parts.items()):
            part.guarded(part.tick)()
            if not part.is_active:
                self.parts.pop(name).stop()
        if len(self.unsent) < MAX_UNSENT_BYTES:
            self.queue_events_frame(until)
        with contextlib.suppress(BlockingIOError):
            while self.unsent:
                sent = self.socket.send(self.unsent, _socket.MSG_NOSIGNAL)
                del self.unsent[:sent]

    def handle_command(self, command: dict[str, Any]) -> None:
        name = command["part"]
        part = self.parts.get(name) or Part(self, name)
        try:
            if "start" in command:
                part = self.load(name).Main(self, name)
                self.parts[name] = part
                part.start(command["start"])
                part.emit("started")
            elif "stop" in command:
                part.guarded(part.tick)()
                part.stop()
                part.emit("stopped")
            else:
                part.on_command(command["tell"])
        except Exception as error:
            part.fail(error)

    def has_backlog(self) -> bool:
        return bool(self.unsent or self.events)

    def run(self) -> None:
        """Returns when the tracer has closed the socket or gone silent, or when the job exits."""
        poller = select.poll()
        unread = b""
        received_at = time.monotonic()
        poller.register(self.socket, select.POLLIN)
        while not self.is_exiting:
            self.tick()
            if poller.poll(BUSY_TICK_MS if self.has_backlog() else TICK_MS):
                chunk = self.socket.recv(RECEIVE_BYTES)
                if not chunk:
                    return
                *lines, unread = (unread + chunk).split(b"\n")
                for line in filter(None, lines):
                    self.handle_command(json.loads(line))
                received_at = time.monotonic()
            # The time may have passed while we waited for the GIL, so the socket is checked once more.
            elif time.monotonic() - received_at > SILENCE_TIMEOUT_S and not poller.poll(0):
                return
        self.send_last_events()

    def send_last_events(self) -> None:
        self.tick()
        deadline = time.monotonic() + EXIT_TIMEOUT_S / 2
        while self.has_backlog() and time.monotonic() < deadline:
            time.sleep(0.001)
            self.tick()

    def at_exit(self) -> None:
        """A thread that is inside torch while the interpreter ends can crash it. So this waits for ours to end."""
        if os.getpid() != self.pid:
            return
        for part in list(self.parts.values()):
            part.guarded(part.at_exit)()
        self.emit({"kind": "exiting"})
        deadline = time.monotonic() + EXIT_TIMEOUT_S
        self.is_exiting = True
        while self.is_open and time.monotonic() < deadline:
            time.sleep(0.005)


def serve(stream: int, operators_control: int, load: Callable[[str], ModuleType]) -> None:
    """The body of our thread. boot.py closes `stream` afterwards."""
    bridge = Bridge(stream, operators_control, load)
    try:
        atexit.register(bridge.at_exit)
        bridge.run()
    finally:
        while bridge.parts:
            _, part = bridge.parts.popitem()
            part.stop()
        bridge.socket.detach()
        if not bridge.is_exiting:
            atexit.unregister(bridge.at_exit)
        bridge.is_open = False
