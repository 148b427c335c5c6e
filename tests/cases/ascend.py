"""Writes a capture as Ascend PyTorch Profiler does, as text."""

import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from .events import (
    RANKS_A_HOST,
    Json,
    event,
    groups_of,
    host_name,
    kernel_of,
    label,
    operator_of,
    origin,
    process_id,
)
from .program import Compute, Copy, Exchange, Group, Job, Work
from .simulation import Record, Task

CANN, HARDWARE, COMMUNICATION, COLLECTOR = 3_000_000_320, 3_000_000_512, 3_000_000_576, 3_000_000_001
MAIN_STREAM, AI_CPU_STREAM = 2, 9
COLUMNS = [
    *("Step Id", "Device_id", "Stream ID", "Name", "Type", "Accelerator Core"),
    *("Start Time(us)", "Duration(us)", "Input Shapes"),
]


def group_digits(group: Group) -> str:
    """The last three digits of the hash of a communicator's name."""
    high = low = 0
    for byte in f"group_name_{group.name}".encode():
        high, low = (high * 29 + byte) % 2**32, (low * 131 + byte) % 2**32
    return f"{(high << 32 | low) % 1000:03}"


def collective_name(stem: str, exchange: Exchange, index: int) -> str:
    return f"{stem}_{group_digits(exchange.group)}_{index}_1"


def absolute(rank: int, time: float) -> str:
    """As text, since a float has too few digits for it."""
    whole, part = divmod(round(time * 1000), 1000)
    return f"{origin(rank) + whole}.{part:03}"


def ai_cpu_partner(work: Work) -> str | None:
    """A matrix product that is fused with a collective has a task on the AI CPU beside it, which moves the data."""
    kernel = work.inside if isinstance(work, Exchange) else None
    return f"{kernel.npu}Mc2AicpuKernel" if kernel and kernel.core == "MIX_AIC" else None


def ascend_task(job: Job, rank: int, task: Task, connection: int) -> Iterator[Json]:
    work, partner = task.work, ai_cpu_partner(task.work)

    def on(row: tuple[int, int], name: str, args: Json) -> Json:
        return event(name, "", row, task.start, task.end, {**args, "connection_id": connection})

    if kernel := kernel_of(work):
        yield on((HARDWARE, MAIN_STREAM), kernel.npu, {"Task Type": kernel.core})
    if isinstance(work, Copy):
        yield on((HARDWARE, MAIN_STREAM), "MEMCPY_ASYNC", {"Task Type": "SDMA_SQE"})
    if partner:
        yield on((HARDWARE, AI_CPU_STREAM), partner, {"Task Type": "AI_CPU"})
    if isinstance(work, Exchange) and (partner or not kernel):
        name = collective_name(partner or f"hcom_{work.operation}_", work, task.index)
        row = (COMMUNICATION, groups_of(job, rank).index(work.group))
        yield on(row, name, {"data_type": "BFP16", "alg_type": "MESH-RING", "count": work.elements})


def ascend_timeline(job: Job, record: Record) -> list[Json]:
    rank, pid = record.rank, process_id(record.rank)
    python, cann = (pid, pid), (CANN, pid)
    events = [event(it.name, "cpu_op", python, it.start, it.end, {}) for it in record.steps]
    for it in record.pauses:
        category, row = ("GC", (COLLECTOR, pid)) if it.name == "GC" else ("cpu_op", python)
        events.append(event(it.name, category, row, it.start, it.end, {}))
    for call, spans in [("aclrtSynchronizeStream", record.synchronisations), ("aclmdlRIExecuteAsync", record.replays)]:
        events += [event(f"AscendCL@{call}", "", cann, it.start, it.end, {}) for it in spans]
    for connection, task in enumerate(record.tasks, 1):
        if not task.is_replayed:
            call = "AscendCL@aclrtMemcpyAsync" if isinstance(task.work, Copy) else "Node@launch"
            events.append(event(operator_of(task.work), "cpu_op", python, task.launch, task.launch + 11, {}))
            events.append(event(call, "", cann, task.launch + 4, task.launch + 10, {"connection_id": connection}))
        events += ascend_task(job, rank, task, connection)

    processes = {pid: "Python", CANN: "CANN", COLLECTOR: "Python GC"}
    on_device = {HARDWARE: "Ascend Hardware", COMMUNICATION: "Communication"}
    labels = [label("process_name", (it, 0), {"name": name}) for it, name in (processes | on_device).items()]
    labels += [label("process_labels", (it, 0), {"labels": f"NPU {rank % RANKS_A_HOST}"}) for it in on_device]
    for place, group in enumerate(groups_of(job, rank)):
        name = f"Group group_name_{group.name} Communication"
        labels.append(label("thread_name", (COMMUNICATION, place), {"name": name}))
    return labels + [{**it, "ts": absolute(rank, it["ts"])} for it in events]


def ascend_rows(record: Record) -> Iterator[list[object]]:
    for task in record.tasks:
        work = task.work
        place = [task.step, record.rank % RANKS_A_HOST]
        times = [absolute(record.rank, task.start) + "\t", f"{task.end - task.start:.3f}"]
        if kernel := kernel_of(work):
            shape = f'"{work.tokens if isinstance(work, Compute) else 4096},4096"'
            yield [*place, MAIN_STREAM, kernel.npu, kernel.npu.split("_")[-1], kernel.core, *times, shape]
        elif isinstance(work, Exchange):
            stem = f"hcom_{work.operation}_"
            yield [*place, "N/A", collective_name(stem, work, task.index), stem, "COMMUNICATION", *times, "N/A"]
        if partner := ai_cpu_partner(work):
            yield [*place, AI_CPU_STREAM, partner, partner, "AI_CPU", *times, "N/A"]


def write_ascend(job: Job, records: Sequence[Record], folder: Path, with_timeline: bool = True) -> None:
    for record in records:
        rank = record.rank
        root = folder / f"{host_name(rank)}_{process_id(rank)}_20251009085320000_ascend_pt"
        output = root / "ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True, exist_ok=True)
        groups = {
            f"group_name_{it.name}": {
                "group_name": it.role,
                "group_rank": it.ranks.index(rank),
                "global_ranks": it.ranks,
            }
            for it in groups_of(job, rank)
        }
        (root / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": groups}))
        (root / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": rank}))
        with (output / "kernel_details.csv").open("w", newline="") as table:
            csv.writer(table).writerows([COLUMNS, *ascend_rows(record)])
        if with_timeline:
            (output / "trace_view.json").write_text(json.dumps(ascend_timeline(job, record)))
