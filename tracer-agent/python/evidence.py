"""The inputs of the first module that makes a NaN or an infinity, as a file for `torch.load`.

Each output is judged at once, which waits for the device. Otherwise all inputs would have to stay in its memory.
"""

from __future__ import annotations

import base64
import io
import weakref
from typing import Any

from .bridge import Part
from .models import Call
from .statistics import are_finite, elements, torch, unseen

# Of the host's memory, for the inputs that wait for their backward pass. No file is larger either.
MOST_BYTES = 1 << 30
PIECE_BYTES = 1 << 20


class Inputs:
    """Copies on the host. What cannot be copied is replaced by a text that says what it was."""

    def __init__(self, call: Call, room: int) -> None:
        self.room, self.size, self.is_whole = room, 0, True
        root = call
        while root.caller and root.caller.note:
            root = root.caller
        self.content = {
            "module": call.name,
            "args": self.copy(call.note.arguments),
            "kwargs": self.copy(call.note.keywords),
        }
        self.root = weakref.ref(root)

    def copy(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): self.copy(it) for key, it in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.copy(it) for it in value]
        if not isinstance(value, torch.Tensor):
            return value if type(value) in (type(None), bool, int, float, str) else f"<{type(value).__name__}>"
        with unseen():
            own = elements(value)
            size = 0 if own is None else own.numel() * own.element_size()
            if own is None or self.size + size > self.room:
                self.is_whole = False
                return f"<{value.dtype} {list(value.shape)}>"
            self.size += size
            return own.detach().to("cpu", copy=True)


class Evidence:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.kept: weakref.WeakSet[Inputs] = weakref.WeakSet()
        self.found: Inputs | None = None
        self.is_sent = False

    def is_looking(self) -> bool:
        return not self.is_sent and self.found is None

    def check_forward(self, call: Call, outputs: list[Any]) -> None:
        if self.is_looking() and not are_finite(outputs):
            found = self.found = Inputs(call, MOST_BYTES)
            model = found.root()
            found.content["phase"] = "forward"
            if model:
                found.content["model_args"] = found.copy(model.note.arguments)
                found.content["model_kwargs"] = found.copy(model.note.keywords)

    def keep(self, call: Call) -> Inputs | None:
        """For as long as the call's nodes live."""
        if not self.is_looking():
            return None
        inputs = Inputs(call, MOST_BYTES - sum(it.size for it in self.kept))
        self.kept.add(inputs)
        return inputs

    def check_backward(self, inputs: Inputs, made: list[Any], given: Any) -> None:
        if self.is_looking() and not are_finite(made):
            self.found, inputs.room = inputs, MOST_BYTES
            inputs.content.update(phase="backward", gradients=inputs.copy(given))

    def send(self, is_overflow: bool) -> dict[str, object] | None:
        """Returns what the file is of. An overflow in backward is the loss scale's, and no failure."""
        found, self.found = self.found, None
        if found is None or (is_overflow and found.content["phase"] == "backward"):
            return None
        file = io.BytesIO()
        torch.save(found.content, file)
        data, self.is_sent = file.getbuffer(), True
        for start in range(0, len(data), PIECE_BYTES):
            self.part.say("piece", bytes=base64.b64encode(data[start : start + PIECE_BYTES]).decode())
        return {"module": found.content["module"], "is_whole": found.is_whole}
