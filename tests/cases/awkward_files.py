"""Writes captures in the awkward forms that profilers leave."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .ascend import write_ascend
from .events import host_name, process_id
from .kineto import kineto_document, write_kineto
from .program import Job
from .simulation import Record, simulate


def write_two_captures(job: Job, records: Sequence[Record], folder: Path) -> None:
    """As a schedule with `repeat=2` does: a second file for each rank, of later steps."""
    later = replace(job, steps=range(110, 116))
    for seconds, capture, all_ranks in [(0, job, records), (12, later, simulate(later))]:
        for record in all_ranks:
            document = kineto_document(capture, record)
            document["baseTimeNanoseconds"] += seconds * 10**9
            worker = f"{host_name(record.rank)}_{process_id(record.rank)}"
            (folder / f"{worker}.{document['baseTimeNanoseconds']}.pt.trace.json").write_text(json.dumps(document))


def write_with_trailing_comma(job: Job, records: Sequence[Record], folder: Path) -> None:
    write_kineto(job, records, folder)
    for path in folder.glob("*.pt.trace.json"):
        path.write_text(path.read_text().removesuffix("]}") + ",\n]}")


def write_without_closing_bracket(job: Job, records: Sequence[Record], folder: Path) -> None:
    """The format allows this of a bare list. With no table beside it, the timeline is all there is."""
    write_ascend(job, records, folder)
    for path in folder.glob("*/*/trace_view.json"):
        path.write_text(path.read_text().removesuffix("]") + ",\n")
        path.with_name("kernel_details.csv").unlink()


def write_with_events_last(job: Job, records: Sequence[Record], folder: Path) -> None:
    """Sorted keys put the job's own notes first, and the file's name does not say that it is a trace."""
    notes = {f"model.layers.{index}.weight": "bfloat16[4096, 4096]" for index in range(2000)}
    for record in records:
        document = {"config": notes, **kineto_document(job, record)}
        (folder / f"rank{record.rank}.json").write_text(json.dumps(document, sort_keys=True))
