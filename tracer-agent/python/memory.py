"""Samples torch_npu's allocator. It only reads: neither the job's peaks nor its history are touched."""

from __future__ import annotations

import heapq
import time
from typing import Any

from .bridge import Part, Refusal, imported
from .steps import Listener, Step, Steps

LARGEST = 10
# Listing the blocks takes time in proportion to their number, and may take this share of ours.
LISTING_SHARE = 0.02


class Main(Part, Listener):
    def start(self, settings: dict[str, Any]) -> None:
        self.npu = imported("torch_npu").npu
        if not self.npu.is_initialized():
            raise Refusal("the job has not used an NPU")
        # Asking for the current device would open one for this thread.
        self.device = max(range(self.npu.device_count()), key=lambda it: self.figures(it)[1])
        self.earlier = set(self.blocks())
        self.highest, self.next_listing = 0, 0.0
        self.say("memory_before", time=time.time_ns(), bytes=self.figures(self.device)[0])
        Steps(self, self)

    def figures(self, device: int) -> list[int]:
        """Allocated, reserved, free in split blocks, and the most that was ever allocated."""
        try:
            stats = self.npu.memory_stats_as_nested_dict(device)
        except RuntimeError:
            return [0] * 4
        now = [stats[f"{name}_bytes"]["all"]["current"] for name in ["allocated", "reserved", "inactive_split"]]
        return [*now, stats["allocated_bytes"]["all"]["peak"]]

    def blocks(self) -> list[tuple[int, int]]:
        """The size and the address of each that is allocated."""
        found = []
        for segment in self.npu.memory_snapshot():
            address = segment["address"]
            for block in segment["blocks"]:
                if segment["device"] == self.device and block["state"] == "active_allocated":
                    found.append((block["size"], address))
                address += block["size"]
        return found

    def backward_begins(self, loss: Any) -> None:
        """Most jobs have their peak here."""
        self.sample()

    def update_begins(self, updater: Any) -> None:
        self.sample()

    def step_ended(self, step: Step) -> None:
        self.sample()

    def tick(self) -> None:
        self.sample()

    def sample(self) -> None:
        now, figures = time.time_ns(), self.figures(self.device)
        self.say("memory", time=now, figures=figures)
        started = time.monotonic()
        if figures[0] > self.highest * 1.01 and started >= self.next_listing:
            blocks = self.blocks()
            self.highest = figures[0]
            self.next_listing = started + (time.monotonic() - started) / LISTING_SHARE
            self.earlier.intersection_update(blocks)
            largest = [[it[0], it in self.earlier] for it in heapq.nlargest(LARGEST, blocks)]
            self.say("blocks", time=now, largest=largest)
