"""What the files of both profilers share."""

from typing import Any

from .program import Compute, Exchange, Group, Job, Kernel, Work

Json = dict[str, Any]

EPOCH = 1_760_000_000_000_000
RANKS_A_HOST = 8
HOST_CLOCK_OFFSET = 37_000


def origin(rank: int) -> int:
    return EPOCH + rank // RANKS_A_HOST * HOST_CLOCK_OFFSET


def host_name(rank: int) -> str:
    return f"node{rank // RANKS_A_HOST}"


def process_id(rank: int) -> int:
    return 4000 + rank


def event(name: str, category: str, row: tuple[int, int], start: float, end: float, args: Json) -> Json:
    times = {"ts": round(start, 3), "dur": round(end - start, 3)}
    return {"ph": "X", "cat": category, "name": name, "pid": row[0], "tid": row[1], **times, "args": args}


def label(kind: str, row: tuple[int, int], args: Json) -> Json:
    return {"ph": "M", "name": kind, "pid": row[0], "tid": row[1], "args": args}


def kernel_of(work: Work) -> Kernel | None:
    if isinstance(work, Compute):
        return work.kernel
    return work.inside if isinstance(work, Exchange) else None


def operator_of(work: Work) -> str:
    if kernel := kernel_of(work):
        return kernel.operator
    return f"c10d::{work.operation.lower()}_" if isinstance(work, Exchange) else "aten::copy_"


def groups_of(job: Job, rank: int) -> list[Group]:
    return [group for group in job.groups if rank in group.ranks]
