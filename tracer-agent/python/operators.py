"""The part that finds where this torch keeps an operator's inputs, and passes on what the agent's callbacks record.

It runs operators whose inputs are known, and searches their records. Every offset must be the only one that fits.
src/operators.rs is the other half.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from typing import Any, Callable, Iterable, NamedTuple

from .bridge import OPERATORS_FRAME, Part, Refusal, require_module

# The commands of `control` in src/operators.rs.
LEARN = 0
RECORD = 1
DRAIN = 2
BUFFER_SIZE = 3
# What LEARN returns if the callbacks are in use.
ALREADY_RECORDING = 1
# About the size of one record, for counting those that are dropped.
TYPICAL_RECORD_BYTES = 64

WORD_BYTES = 8
# torch's numbers for float32 and int64.
FLOAT_TYPE = 6
LONG_TYPE = 4
IVALUE = struct.Struct("QI4x")
# A tensor holds a few sizes in itself, and more than five elsewhere. So one shape of each sort is searched for.
SHORT_SHAPE = [3, 5, 7]
LONG_SHAPE = [2, 1, 3, 1, 4, 5]
SHORT_SHAPE_ELEMENTS = 105
LONG_SHAPE_ELEMENTS = 120
# How many words of a tensor, of an operator's record and of a list are searched.
TENSOR_WORDS = 24
RECORD_WORDS = 64
LIST_WORDS = 6
# `expand` takes a tensor, a list of sizes and a boolean.
EXPAND_INPUTS = 3
# Those of a tensor, an integer, a boolean, a list and a string.
TAG_COUNT = 5


class IValue(NamedTuple):
    """torch's value of any type: a word that is a number or a pointer, and a tag that says which type it is."""

    word: int
    tag: int


def read_bytes(address: int, length: int) -> bytes:
    """The kernel does the reading, through a pipe. So a wrong address gives no bytes, and not a crash."""
    reader, writer = os.pipe()
    try:
        written = os.write(writer, (ctypes.c_char * length).from_address(address))
        return os.read(reader, written)
    except (OSError, OverflowError):
        return b""
    finally:
        os.close(reader)
        os.close(writer)


def read_words(address: int, count: int) -> list[int]:
    data = read_bytes(address, WORD_BYTES * count)
    return list(struct.unpack_from(f"{len(data) // WORD_BYTES}Q", data))


def read_ivalues(address: int, count: int) -> list[IValue]:
    data = read_bytes(address, IVALUE.size * count)
    if len(data) != IVALUE.size * count:
        return []
    return [IValue(word, tag) for word, tag in IVALUE.iter_unpack(data)]


def unknown_layout(what: str) -> Refusal:
    version = require_module("torch").__version__
    return Refusal(f"torch {version} keeps {what} in a way that is not known", "Please report this.")


def only_match(indices: Iterable[int], what: str) -> int:
    """Returns the one index that fits. With none or several, the layout is unknown."""
    matches = set(indices)
    if len(matches) != 1:
        raise unknown_layout(what)
    return matches.pop()


def tensor_layout(torch: Any) -> list[int]:
    """Returns the offsets, within a tensor, of its number of dimensions and of its data type."""
    short_tensor = torch.empty(SHORT_SHAPE, dtype=torch.float32)
    long_tensor = torch.empty(LONG_SHAPE, dtype=torch.int64)
    short = read_words(short_tensor._cdata, TENSOR_WORDS)
    long = read_words(long_tensor._cdata, TENSOR_WORDS)
    inline_sizes = [len(SHORT_SHAPE), *SHORT_SHAPE]

    def starts_sizes(index: int) -> bool:
        return (
            short[index : index + len(inline_sizes)] == inline_sizes
            and long[index] == len(LONG_SHAPE)
            and read_words(long[index + 1], len(LONG_SHAPE)) == LONG_SHAPE
        )

    def is_element_count(index: int) -> bool:
        return (short[index], long[index]) == (SHORT_SHAPE_ELEMENTS, LONG_SHAPE_ELEMENTS)

    sizes_index = only_match(filter(starts_sizes, range(len(short) - len(inline_sizes))), "a tensor's sizes")
    count_index = only_match(filter(is_element_count, range(sizes_index, len(short) - 1)), "a tensor's length")
    # The data type is in the two bytes after the number of elements.
    type_index = count_index + 1
    if [short[type_index] & 0xFFFF, long[type_index] & 0xFFFF] != [FLOAT_TYPE, LONG_TYPE]:
        raise unknown_layout("a tensor's type")
    return [WORD_BYTES * sizes_index, WORD_BYTES * type_index]


class InputLayout:
    """Where an operator's record has its inputs, and how their types are tagged. It is learnt from two records."""

    def __init__(self, tensor: Any) -> None:
        # The first input of `expand`.
        self.tensor = tensor
        # The offset of the inputs in a record, and that of the contents in a list or a string.
        self.inputs_offset = 0
        self.contents_offset = 0
        # The tags, in the order that TAG_COUNT names.
        self.tags: list[int] = []

    def learn_from_expand(self, record: int) -> None:
        words = read_words(record, RECORD_WORDS)

        def points_to_inputs(index: int) -> bool:
            return words[index + 1] == EXPAND_INPUTS and read_words(words[index], 1) == [self.tensor._cdata]

        inputs_index = only_match(filter(points_to_inputs, range(len(words) - 1)), "an operator's inputs")
        tensor, sizes, boolean = read_ivalues(words[inputs_index], EXPAND_INPUTS)
        list_words = read_words(sizes.word, LIST_WORDS)

        def starts_vector_of_sizes(index: int) -> bool:
            start = list_words[index]
            end = list_words[index + 1]
            if end - start != len(SHORT_SHAPE) * IVALUE.size:
                return False
            return [size.word for size in read_ivalues(start, len(SHORT_SHAPE))] == SHORT_SHAPE

        contents_index = only_match(filter(starts_vector_of_sizes, range(LIST_WORDS - 1)), "lists")
        integer = read_ivalues(list_words[contents_index], 1)[0]
        self.inputs_offset = WORD_BYTES * inputs_index
        self.contents_offset = WORD_BYTES * contents_index
        self.tags = [tensor.tag, integer.tag, boolean.tag, sizes.tag]

    def learn_from_gelu(self, record: int) -> None:
        """Its second input is the string "tanh"."""
        inputs = read_words(record + self.inputs_offset, 1)[0]
        string = read_ivalues(inputs, 2)[1]
        characters = read_words(string.word + self.contents_offset, 1)[0]
        expected = b"tanh\0"
        if read_bytes(characters, len(expected)) != expected:
            raise unknown_layout("strings")
        self.tags.append(string.tag)


class Main(Part):
    """Gives the layout to the agent, and then sends the agent's records to the tracer at every tick."""

    def start(self, settings: dict[str, Any]) -> None:
        torch = require_module("torch")
        control_type = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p)
        self.control = control_type(self.bridge.operators_control)
        # The function that gets the address of the next operator's record.
        self.inspect_next: Callable[[int], None] | None = None
        # The agent calls this for each operator of this thread. It must live as long as the agent has its address.
        self.record_callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(self.guarded(self.on_record))
        # A block of this size from malloc would change the job's thresholds when it is freed, and the next would stay.
        pages = mmap.mmap(-1, self.control(BUFFER_SIZE, 0, None), mmap.MAP_PRIVATE)
        self.buffer = (ctypes.c_char * len(pages)).from_buffer(pages)
        self.undo_actions.append(lambda: delattr(self, "buffer"))
        error = self.control(LEARN, ctypes.cast(self.record_callback, ctypes.c_void_p).value, None)
        if error == ALREADY_RECORDING:
            raise Refusal("another capture is recording operators")
        if error:
            raise Refusal("this torch has no callbacks")
        self.undo_actions.append(lambda: self.control(LEARN, 0, None))

        with torch.device("cpu"):
            tensor_offsets = tensor_layout(torch)
            tensor = torch.empty(SHORT_SHAPE)
            empty_tensor = torch.empty(0)
        inputs = self.learn_input_layout(torch, tensor, empty_tensor)
        if self.is_active:
            numbers = [inputs.inputs_offset, *tensor_offsets, inputs.contents_offset, *inputs.tags]
            layout = (ctypes.c_size_t * len(numbers))(*numbers)
            self.control(RECORD, ctypes.addressof(layout), None)

    def on_record(self, record: int) -> None:
        """An operator calls further operators. Only the first record is inspected."""
        inspect = self.inspect_next
        self.inspect_next = None
        if inspect:
            inspect(record)

    def learn_input_layout(self, torch: Any, tensor: Any, empty_tensor: Any) -> InputLayout:
        """An error inside a callback is reported there, and leaves this part inactive."""
        layout = InputLayout(tensor)
        self.inspect_next = layout.learn_from_expand
        torch.ops.aten.expand.default(tensor, SHORT_SHAPE, implicit=True)
        self.inspect_next = layout.learn_from_gelu if layout.tags else None
        torch.ops.aten.gelu.default(empty_tensor, approximate="tanh")
        if len(set(layout.tags)) != TAG_COUNT and self.is_active:
            raise unknown_layout("the types of inputs")
        return layout

    def tick(self) -> None:
        result = (ctypes.c_uint64 * 2)()
        self.control(DRAIN, ctypes.addressof(self.buffer), result)
        length, dropped = result
        self.bridge.dropped += dropped
        if length:
            records = ctypes.string_at(self.buffer, length)
            self.bridge.queue_frame(OPERATORS_FRAME, records, length // TYPICAL_RECORD_BYTES)
