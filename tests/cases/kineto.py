"""Writes a capture as torch.profiler does on a GPU."""

import json
from collections.abc import Sequence
from pathlib import Path

from .events import RANKS_A_HOST, Json, event, groups_of, host_name, kernel_of, operator_of, origin, process_id
from .program import Copy, Exchange, Job
from .simulation import Record, Task

# NCCL's kernel and torch's name, for each operation.
NCCL = {
    "allReduce": ("AllReduce_Sum_bf16_RING_LL", "allreduce"),
    "allGather": ("AllGather_RING_LL", "_allgather_base"),
    "reduceScatter": ("ReduceScatter_Sum_bf16_RING_LL", "_reduce_scatter_base"),
    "alltoallv": ("SendRecv", "all_to_allv"),
    "batchSendRecv": ("SendRecv", "coalesced"),
}


def kineto_task(job: Job, rank: int, task: Task, correlation: int) -> Json:
    work, device = task.work, rank % RANKS_A_HOST
    name, category, stream = "Memcpy HtoD (Pinned -> Device)", "gpu_memcpy", 7
    details: Json = {}
    if kernel := kernel_of(work):
        name, category = kernel.gpu, "kernel"
    elif isinstance(work, Exchange):
        suffix, collective = NCCL[work.operation]
        name, category = f"ncclDevKernel_{suffix}(ncclDevKernelArgsStorage<4096ul>)", "kernel"
        stream = 20 + 4 * groups_of(job, rank).index(work.group)
        details = {
            "Collective name": collective,
            "In msg nelems": work.elements,
            "Group size": len(work.group.ranks),
            "dtype": "BFloat16",
            "Process Group Name": work.group.name,
            "Process Group Description": work.group.role,
            "Process Group Ranks": str(list(work.group.ranks)),
        }
    args = {"device": device, "stream": stream, "correlation": correlation, **details}
    return event(name, category, (device, stream), task.start, task.end, args)


def kineto_document(job: Job, record: Record) -> Json:
    rank = record.rank
    host = (process_id(rank), process_id(rank))
    events = [event(it.name, "user_annotation", host, it.start, it.end, {}) for it in record.steps + record.pauses]
    for it in record.synchronisations:
        events.append(event("cudaStreamSynchronize", "cuda_runtime", host, it.start, it.end, {}))
    correlations: dict[float, int] = {}
    for task in record.tasks:
        if task.launch not in correlations:
            correlations[task.launch] = len(correlations) + 1
            call = "cudaMemcpyAsync" if isinstance(task.work, Copy) else "cudaLaunchKernel"
            if task.is_replayed:
                call = "cudaGraphLaunch"
            else:
                events.append(event(operator_of(task.work), "cpu_op", host, task.launch, task.launch + 11, {}))
            args = {"correlation": correlations[task.launch]}
            events.append(event(call, "cuda_runtime", host, task.launch + 4, task.launch + 10, args))
        events.append(kineto_task(job, rank, task, correlations[task.launch]))
    groups = [
        {"pg_name": it.name, "pg_desc": it.role, "pg_size": len(it.ranks), "ranks": it.ranks}
        for it in groups_of(job, rank)
    ]
    return {
        "schemaVersion": 1,
        "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": job.size, "pg_config": groups},
        "host_name": host_name(rank),
        "baseTimeNanoseconds": origin(rank) * 1000,
        "traceEvents": events,
    }


def write_kineto(job: Job, records: Sequence[Record], folder: Path) -> None:
    for record in records:
        (folder / f"rank{record.rank}.pt.trace.json").write_text(json.dumps(kineto_document(job, record)))
