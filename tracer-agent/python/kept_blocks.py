"""Finds the lines whose blocks of device memory stay allocated from the end of one step to the end of the next.

The allocator notes the Python stack of each new block while its history is on. Blocks from before that have no stack.
"""

from __future__ import annotations

import _thread
import bisect
import os
import re
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from .bridge import Part, require_module
from .patches import observe

# In these releases the thread of the task queue also notes stacks. It takes the GIL for that, which the main thread
# may hold while it waits for the queue.
DEADLOCKING_RELEASES = re.compile(
    r"(2\.1\.0\.post1[346]|2\.5\.1\.post[123]|2\.6\.0(\.post[12])?|2\.[678]\.[01]rc\d+)(\+.*|\.dev.*)?"
)
# The allocator checks whether stacks are wanted, and then calls its recorder, with no lock. So the recorder is set
# well before stacks are wanted, and stays for this long afterwards.
SWITCH_PAUSE_S = 0.05
MAX_REPORTED_LINES = 32


class Line(NamedTuple):
    """Where a block was allocated. The tracer reads the fields in this order."""

    file: str
    number: int
    function: str


# The line of a block from before recording began, or from a thread with no Python, such as that of the backward pass.
NO_LINE = Line("", 0, "")


class StackRecording:
    """Has the allocator note stacks from `begin` until `part` stops. A history of the job's own is left as it is."""

    def __init__(self, part: Part) -> None:
        self.native = require_module("torch_npu")._C
        self.record = self.native._npu_record_memory_history
        self.is_ours = not self.native._npu_isHistoryEnabled()
        self.has_begun = False
        # `stop` takes it for ever, so that a thread of the job cannot begin afterwards.
        self.lock = _thread.allocate_lock()
        if self.is_ours:
            part.undo_actions.append(self.stop)
            observe(part, [(self.native, "_npu_record_memory_history")], self.on_job_call)
            self.switch("state", None)

    @staticmethod
    def obstacle() -> str | None:
        """Returns why stacks must not be recorded in this job, if there is a reason."""
        torch_npu = require_module("torch_npu")
        version = str(torch_npu.__version__)
        if not hasattr(torch_npu._C, "_npu_isHistoryEnabled"):
            return f"torch_npu {version} does not record where memory is allocated"
        if DEADLOCKING_RELEASES.fullmatch(version):
            return f"torch_npu {version} can deadlock when it records where memory is allocated"
        return None

    def switch(self, enabled: str | None, context: str | None) -> None:
        if self.is_ours:
            self.record(enabled, context, "python", 1)

    def on_job_call(self, _arguments: Any, _keywords: Any) -> None:
        self.is_ours = False

    def begin(self) -> None:
        if not self.has_begun and self.lock.acquire(blocking=False):
            self.has_begun = True
            try:
                self.switch("state", "state")
            finally:
                self.lock.release()

    def stop(self) -> None:
        self.lock.acquire()
        self.switch("state", None)
        time.sleep(SWITCH_PAUSE_S)
        self.switch(None, None)


class BlockComparison:
    """Compares each list of the allocated blocks with the one before."""

    def __init__(self) -> None:
        modules = [require_module("torch"), require_module("torch_npu")]
        self.framework_paths = (*(os.path.dirname(module.__file__) + os.sep for module in modules), "<npu-trace>")
        self.earlier: Counter[tuple[Line, int]] | None = None

    def line_of(self, block: dict[str, Any]) -> Line:
        """The innermost line that is not the framework's. A history of the job's own may also have frames of C++."""
        for frame in block.get("frames", ()):
            file = frame["filename"]
            if not file.startswith(self.framework_paths) and file.endswith((".py", ">")):
                return Line(file, frame["line"], frame["name"])
        return NO_LINE

    def changes(self, blocks: list[dict[str, Any]]) -> list[tuple[Line, int, int]] | None:
        """Returns how many more bytes and blocks each line holds now. The first call returns None."""
        now = Counter((self.line_of(block), block["requested_size"]) for block in blocks)
        earlier, self.earlier = self.earlier, now
        if earlier is None:
            return None
        added = sorted((size, line) for line, size in (now - earlier).elements())
        sizes: dict[Line, int] = defaultdict(int)
        counts: dict[Line, int] = defaultdict(int)
        for size, line in added:
            sizes[line] += size
            counts[line] += 1
        unknown_sizes = []
        for line, size in (earlier - now).elements():
            if line == NO_LINE:
                unknown_sizes.append(size)
            else:
                sizes[line] -= size
                counts[line] -= 1
        for size, line in replacements(unknown_sizes, [block for block in added if counts[block[1]] > 0]):
            sizes[line] -= size
            counts[line] -= 1
        changed = [(line, size, counts[line]) for line, size in sizes.items() if size or counts[line]]
        return sorted(changed, key=lambda change: -abs(change[1]))[:MAX_REPORTED_LINES]


def replacements(freed_sizes: list[int], added: list[tuple[int, Line]]) -> list[tuple[int, Line]]:
    """Gives each freed block of an unknown line to the line whose new block is nearest in size, equal sizes first.

    Without this, a queue of the last hundred results would seem to grow for a hundred steps. `added` must be sorted.
    If several lines have added more blocks of one size than were freed, any of them may leak, and none is cleared.
    """
    freed_counts = Counter(freed_sizes)
    lines_by_size = defaultdict(list)
    for size, line in added:
        lines_by_size[size].append(line)
    unclear = {size for size, lines in lines_by_size.items() if len(set(lines)) > 1 and len(lines) > freed_counts[size]}
    freed_sizes = [size for size in freed_sizes if size not in unclear]
    added_sizes = [size for size, _ in added]
    pairs = []
    for size in sorted(freed_sizes, key=lambda size: (size not in lines_by_size, -size))[: len(added)]:
        index = bisect.bisect_left(added_sizes, size)
        if index == len(added) or (index > 0 and size * size < added_sizes[index - 1] * added_sizes[index]):
            index -= 1
        del added_sizes[index]
        pairs.append((size, added.pop(index)[1]))
    return pairs
