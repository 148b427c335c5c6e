"""Saves the inputs of the first module that makes a NaN or an infinity, as a file for `torch.load`.

Each output is checked at once, which waits for the device. Otherwise all inputs would have to stay in its memory.
"""

from __future__ import annotations

import base64
import io
import weakref
from typing import Any

from .bridge import Part
from .models import ModuleCall
from .statistics import are_finite, hidden_from_job, readable, torch

# The most host memory for the inputs that wait for their backward pass. No file is larger either.
MAX_BYTES = 1 << 30
PIECE_BYTES = 1 << 20
PLAIN_TYPES = (type(None), bool, int, float, str)


class CopiedInputs:
    """Copies of one call's inputs, on the host. What cannot be copied is replaced by a text that says what it was."""

    def __init__(self, call: ModuleCall, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self.is_whole = True
        model_call = call
        while model_call.caller and model_call.caller.state:
            model_call = model_call.caller
        # What the file will hold.
        self.content = {
            "module": call.name,
            "args": self.copy(call.state.arguments),
            "kwargs": self.copy(call.state.keywords),
        }
        # The outermost call, whose inputs are the batch.
        self.model_call = weakref.ref(model_call)

    def copy(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): self.copy(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.copy(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value if type(value) in PLAIN_TYPES else f"<{type(value).__name__}>"
        with hidden_from_job():
            elements = readable(value)
            size = 0 if elements is None else elements.numel() * elements.element_size()
            if elements is None or self.size + size > self.max_bytes:
                self.is_whole = False
                return f"<{value.dtype} {list(value.shape)}>"
            self.size += size
            return elements.detach().to("cpu", copy=True)


class InputSaver:
    """Looks for the first module that fails, and sends its inputs to the tracer. That happens once."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.kept_for_backward: weakref.WeakSet[CopiedInputs] = weakref.WeakSet()
        self.failed_inputs: CopiedInputs | None = None
        self.has_sent = False

    def is_searching(self) -> bool:
        return not self.has_sent and self.failed_inputs is None

    def forget(self) -> None:
        self.failed_inputs = None

    def check_forward(self, call: ModuleCall, outputs: list[Any]) -> None:
        if self.is_searching() and not are_finite(outputs):
            inputs = CopiedInputs(call, MAX_BYTES)
            self.failed_inputs = inputs
            model_call = inputs.model_call()
            inputs.content["phase"] = "forward"
            if model_call:
                inputs.content["model_args"] = inputs.copy(model_call.state.arguments)
                inputs.content["model_kwargs"] = inputs.copy(model_call.state.keywords)

    def keep_for_backward(self, call: ModuleCall) -> CopiedInputs | None:
        """The hooks on the call's nodes hold the copies, so the copies live as long as those nodes."""
        if not self.is_searching():
            return None
        inputs = CopiedInputs(call, MAX_BYTES - sum(kept.size for kept in self.kept_for_backward))
        self.kept_for_backward.add(inputs)
        return inputs

    def check_backward(self, inputs: CopiedInputs, outgoing_gradients: list[Any], incoming_gradients: Any) -> None:
        if self.is_searching() and not are_finite(outgoing_gradients):
            self.failed_inputs = inputs
            inputs.max_bytes = MAX_BYTES
            inputs.content.update(phase="backward", gradients=inputs.copy(incoming_gradients))

    def send(self, is_overflow: bool) -> dict[str, object] | None:
        """Sends the file in pieces, if a module has failed, and returns a description of it."""
        inputs = self.failed_inputs
        self.failed_inputs = None
        # An overflow in backward comes from the loss scale, and is no failure.
        if inputs is None or (is_overflow and inputs.content["phase"] == "backward"):
            return None
        file = io.BytesIO()
        torch.save(inputs.content, file)
        data = file.getbuffer()
        self.has_sent = True
        for start in range(0, len(data), PIECE_BYTES):
            self.part.emit("piece", bytes=base64.b64encode(data[start : start + PIECE_BYTES]).decode())
        return {"module": inputs.content["module"], "is_whole": inputs.is_whole}
