"""The part that samples torch_npu's allocator. It changes neither the job's peaks nor a history that the job records."""

from __future__ import annotations

import heapq
import time
from collections import deque
from typing import Any, NamedTuple

from .bridge import Part, Refusal, require_module
from .kept_blocks import BlockComparison, StackRecording
from .steps import Step, StepListener, StepObserver

MAX_LISTED_BLOCKS = 10
# The blocks are listed again when the allocated bytes have grown by this factor.
NEW_PEAK_FACTOR = 1.01
# Listing the blocks takes time in proportion to their number. It may take this share of all time.
LISTING_SHARE = 0.02
# The lists at the ends of steps may take this much CPU time besides their share, so that a short capture has them all.
FREE_COMPARING_S = 0.5


class MemoryUsage(NamedTuple):
    """The allocator's totals for one device, in bytes. The tracer reads them in this order."""

    allocated: int
    reserved: int
    free_in_split_blocks: int
    max_allocated: int


class Main(Part, StepListener):
    """Sends the totals at every tick and at the important moments of a step, and the largest blocks at each peak.

    After each step it also sends which lines hold more or less memory than before.
    """

    def start(self, settings: dict[str, Any]) -> None:
        self.npu = require_module("torch_npu").npu
        if not self.npu.is_initialized():
            raise Refusal("the job has not used an NPU")
        # Asking for the current device would open one for this thread.
        self.device = max(range(self.npu.device_count()), key=lambda device: self.usage(device).reserved)
        # The blocks that have been allocated ever since we came.
        self.earlier_blocks = set(self.allocated_blocks())
        self.listed_peak = 0
        self.next_listing_at = 0.0
        self.emit("memory_before", time=time.time_ns(), bytes=self.usage(self.device).allocated)
        self.comparison = BlockComparison()
        # The lists that wait to be compared, each with its time and the number of steps since the list before.
        self.step_ends: deque[tuple[int, int, Any]] = deque()
        self.unlisted_steps = 0
        self.started_at = time.monotonic()
        self.comparing_s = 0.0
        obstacle = StackRecording.obstacle()
        self.stacks = None if obstacle else StackRecording(self)
        if obstacle:
            self.emit("no_kept_blocks", text=obstacle)
        StepObserver(self, self)

    def usage(self, device: int) -> MemoryUsage:
        try:
            stats = self.npu.memory_stats_as_nested_dict(device)
        except RuntimeError:
            return MemoryUsage(0, 0, 0, 0)
        return MemoryUsage(
            allocated=stats["allocated_bytes"]["all"]["current"],
            reserved=stats["reserved_bytes"]["all"]["current"],
            free_in_split_blocks=stats["inactive_split_bytes"]["all"]["current"],
            max_allocated=stats["allocated_bytes"]["all"]["peak"],
        )

    def allocated_blocks(self) -> list[tuple[int, int]]:
        """Returns the size and the address of each."""
        blocks = []
        for segment in self.npu.memory_snapshot():
            address = segment["address"]
            for block in segment["blocks"]:
                if segment["device"] == self.device and block["state"] == "active_allocated":
                    blocks.append((block["size"], address))
                address += block["size"]
        return blocks

    def on_backward_start(self, loss: Any) -> None:
        """Most jobs have their peak here."""
        self.sample()

    def on_update_start(self, updater: Any) -> None:
        self.sample()

    def on_step_end(self, step: Step) -> None:
        """Only here does every step hold the same tensors. The job waits for the list, and not for the comparison."""
        self.sample()
        self.unlisted_steps += 1
        allowed_s = FREE_COMPARING_S + LISTING_SHARE * (time.monotonic() - self.started_at)
        if self.stacks and self.comparing_s < allowed_s:
            # A job that makes no steps is spared the cost of the stacks.
            self.stacks.begin()
            cpu_time = time.thread_time()
            self.step_ends.append((time.time_ns(), self.unlisted_steps, self.npu.memory_snapshot()))
            self.unlisted_steps = 0
            self.comparing_s += time.thread_time() - cpu_time

    def tick(self) -> None:
        self.sample()
        while self.step_ends:
            cpu_time = time.thread_time()
            ended_at, steps, segments = self.step_ends.popleft()
            blocks = [block for segment in segments if segment["device"] == self.device for block in segment["blocks"]]
            changes = self.comparison.changes([block for block in blocks if block["state"] == "active_allocated"])
            if changes is not None:
                self.emit("kept_blocks", time=ended_at, steps=steps, changes=changes)
            self.comparing_s += time.thread_time() - cpu_time

    def sample(self) -> None:
        now = time.time_ns()
        usage = self.usage(self.device)
        self.emit("memory", time=now, figures=usage)
        started_at = time.monotonic()
        if usage.allocated > self.listed_peak * NEW_PEAK_FACTOR and started_at >= self.next_listing_at:
            blocks = self.allocated_blocks()
            self.listed_peak = usage.allocated
            self.next_listing_at = started_at + (time.monotonic() - started_at) / LISTING_SHARE
            self.earlier_blocks.intersection_update(blocks)
            largest = [
                [size, (size, address) in self.earlier_blocks]
                for size, address in heapq.nlargest(MAX_LISTED_BLOCKS, blocks)
            ]
            self.emit("blocks", time=now, largest=largest)
