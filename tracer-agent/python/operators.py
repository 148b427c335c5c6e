"""Finds where this torch keeps an operator's inputs, and then passes on what the agent's callbacks record.

Every offset must be the only one that fits operators whose inputs are known. src/operators.rs is the other half.
"""

from __future__ import annotations

import ctypes
import os
import struct
from typing import Any, Callable, Iterable

from .bridge import Part, Refusal, imported

LEARN, RECORD, DRAIN, ROOM = range(4)
FLOAT, LONG = 6, 4
VALUE = struct.Struct("QI4x")
SHAPE = [3, 5, 7]


def peek(address: int, length: int) -> bytes:
    """The kernel does the reading, so a wrong address gives nothing instead of a crash."""
    reader, writer = os.pipe()
    try:
        return os.read(reader, os.write(writer, (ctypes.c_char * length).from_address(address)))
    except (OSError, OverflowError):
        return b""
    finally:
        os.close(reader)
        os.close(writer)


def words(address: int, count: int) -> list[int]:
    data = peek(address, 8 * count)
    return list(struct.unpack_from(f"{len(data) // 8}Q", data))


def values(address: int, count: int) -> list[tuple[int, int]]:
    """Each IValue's word and tag."""
    data = peek(address, VALUE.size * count)
    return list(VALUE.iter_unpack(data)) if len(data) == VALUE.size * count else []


def only(offsets: Iterable[int], what: str) -> int:
    found = set(offsets)
    if len(found) != 1:
        version = imported("torch").__version__
        raise Refusal(f"torch {version} keeps {what} in a way that is not known\nPlease report this.")
    return found.pop()


def tensor_layout(torch: Any) -> list[int]:
    small, large = torch.empty(SHAPE, dtype=torch.float32), torch.empty([2, 1, 3, 1, 4, 5], dtype=torch.int64)
    own, other = words(small._cdata, 24), words(large._cdata, 24)
    fitting = (at for at in range(len(own) - 4) if own[at : at + 4] == [3, *SHAPE] and other[at] == 6)
    rank = only((at for at in fitting if words(other[at + 1], 6) == list(large.shape)), "a tensor's sizes")
    # The type follows the number of elements.
    count = only((at for at in range(rank, len(own) - 1) if (own[at], other[at]) == (105, 120)), "a tensor's length")
    types = [it[count + 1] & 0xFFFF for it in (own, other)]
    return [8 * rank, only([8 * count + 8] * (types == [FLOAT, LONG]), "a tensor's type")]


class Main(Part):
    def start(self, settings: dict[str, Any]) -> None:
        torch = imported("torch")
        self.control = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 3, ctypes.c_void_p)(self.bridge.operators)
        self.look: Callable[[int], None] | None = None
        self.show = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(self.guarded(self.look_once))
        self.buffer = (ctypes.c_char * self.control(ROOM, 0, None))()
        refusal = self.control(LEARN, ctypes.cast(self.show, ctypes.c_void_p).value, None)
        if refusal:
            raise Refusal("another capture is recording operators" if refusal == 1 else "this torch has no callbacks")
        self.undo.append(lambda: self.control(LEARN, 0, None))
        with torch.device("cpu"):
            sizes, tensor, nothing = tensor_layout(torch), torch.empty(SHAPE), torch.empty(0)
        layout = self.input_layout(torch, tensor, nothing)
        if self.is_on:
            numbers = (ctypes.c_size_t * 9)(layout[0], *sizes, *layout[1:])
            self.control(RECORD, ctypes.addressof(numbers), None)

    def look_once(self, record: int) -> None:
        look, self.look = self.look, None
        if look:
            look(record)

    def input_layout(self, torch: Any, tensor: Any, nothing: Any) -> list[int]:
        """Of the record's inputs, and of a list's or a string's contents; then five tags."""
        found: list[int] = []

        def look_at_expand(record: int) -> None:
            head = words(record, 64)
            counted = (at for at in range(len(head) - 1) if head[at + 1] == 3)
            inputs = only((at for at in counted if words(head[at], 1) == [tensor._cdata]), "an operator's inputs")
            (_, tensor_tag), (sizes, list_tag), (_, truth_tag) = values(head[inputs], 3)
            object_ = words(sizes, 6)
            vectors = (at for at in range(5) if object_[at + 1] - object_[at] == 3 * VALUE.size)
            contents = only((at for at in vectors if [it[0] for it in values(object_[at], 3)] == SHAPE), "lists")
            found.extend(
                [8 * inputs, 8 * contents, tensor_tag, values(object_[contents], 1)[0][1], truth_tag, list_tag]
            )

        def look_at_gelu(record: int) -> None:
            text, tag = values(words(record + found[0], 1)[0], 2)[1]
            found.append(only([tag] * (peek(words(text + found[1], 1)[0], 5) == b"tanh\0"), "strings"))

        self.look = look_at_expand
        torch.ops.aten.expand.default(tensor, SHAPE, implicit=True)
        self.look = look_at_gelu if found else None
        torch.ops.aten.gelu.default(nothing, approximate="tanh")
        only([0] * (len(set(found[2:])) == 5 or not self.is_on), "the types of inputs")
        return found

    def tick(self) -> None:
        result = (ctypes.c_uint64 * 2)()
        self.control(DRAIN, ctypes.addressof(self.buffer), result)
        self.bridge.dropped += result[1]
        if result[0]:
            self.bridge.send(b"O", ctypes.string_at(self.buffer, result[0]), result[0] // 64)
