"""Each case: its job, the form of its capture, and the right answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .ascend import write_ascend
from .awkward_files import (
    write_two_captures,
    write_with_events_last,
    write_with_trailing_comma,
    write_without_closing_bracket,
)
from .jobs import (
    CUSTOM_ALL_REDUCE,
    all_to_all,
    fused_product,
    graph_replay,
    healthy,
    heavy_last_stage,
    launched_early,
    one_slow_collective,
    one_slow_device,
    pipeline,
    roaming_collector,
    start_up,
    tensor_then_data,
    uneven_sequences,
)
from .kineto import write_kineto
from .program import Job
from .simulation import Record

Writer = Callable[[Job, Sequence[Record], Path], None]


@dataclass(frozen=True)
class Truth:
    """The right answer, in the words of `report --json`. The last three are of the first finding."""

    text: str
    verdict: str
    finding: str | None = None
    ranks: Sequence[int] = ()
    cause: str | None = None


@dataclass(frozen=True)
class Case:
    # It is told whether to have its fault.
    job: Callable[[bool], Job]
    write: Writer
    truth: Truth


def slow_rank(rank: int, cause: str, text: str) -> Truth:
    return Truth(text, "slow_rank", "slow_rank", [rank], cause)


FOUR = tuple(range(4))
EIGHT = tuple(range(8))
RANK_2 = slow_rank(2, "device", "rank 2's device is 1.3 times slower")
RANK_6 = slow_rank(6, "device", "rank 6's device is 1.3 times slower; 4, 5 and 7 only pass its delay on")
CASES = {
    "healthy-data-parallel": Case(healthy, write_kineto, Truth("the devices differ by 1.2% at most", "nobody")),
    "healthy-pipeline": Case(
        lambda _: pipeline([4, 4, 4, 4]), write_ascend, Truth("even stages, with the schedule's own bubble", "nobody")
    ),
    "fused-matmul-collective": Case(
        fused_product,
        write_ascend,
        slow_rank(5, "device", "rank 5's device is 1.5 times slower; the rest wait inside MatmulAllReduce"),
    ),
    "heavy-last-stage": Case(
        heavy_last_stage,
        write_ascend,
        Truth("the last stage has 7 layers and the others 3", "imbalance", "uneven_stages", [6, 7], "uneven_work"),
    ),
    "uneven-sequences": Case(
        uneven_sequences,
        write_ascend,
        Truth(
            "another rank has the longest sequences in each step", "imbalance", "moving_straggler", EIGHT, "uneven_work"
        ),
    ),
    "roaming-gc": Case(
        roaming_collector,
        write_ascend,
        Truth(
            "another rank collects for 20 ms in each step", "imbalance", "moving_straggler", EIGHT, "garbage_collection"
        ),
    ),
    "tp-then-dp": Case(tensor_then_data, write_kineto, RANK_6),
    "tp-then-dp-custom-kernel": Case(lambda fault: tensor_then_data(fault, CUSTOM_ALL_REDUCE), write_kineto, RANK_6),
    "start-up": Case(
        start_up, write_kineto, Truth("400 ms of start-up, once, in step 0; the job is not host-bound", "nobody")
    ),
    "launched-early": Case(
        launched_early,
        write_ascend,
        Truth(
            "a graph that was launched in time waits for its copies; the job is not host-bound",
            "nobody",
            "device_waits",
            FOUR,
        ),
    ),
    "all-to-all": Case(
        all_to_all,
        write_kineto,
        slow_rank(3, "device", "rank 3's device is 1.3 times slower; there is no pipeline"),
    ),
    "one-slow-collective": Case(
        one_slow_collective,
        write_ascend,
        Truth(
            "the 18th of each step's 24 like all-reduces takes 1 s on all ranks; nobody is late",
            "slow_communication",
            "slow_collective",
            FOUR,
        ),
    ),
    "graph-replay": Case(
        lambda fault: graph_replay(is_slow=fault, stalls=False),
        write_ascend,
        slow_rank(1, "device", "rank 1's device is 1.3 times slower; each step has the same names"),
    ),
    "graph-replay-stall": Case(
        lambda fault: graph_replay(is_slow=False, stalls=fault),
        write_ascend,
        slow_rank(1, "host", "rank 1's host is 150 ms late in step 12; each step has the same names"),
    ),
    "two-captures": Case(one_slow_device, write_two_captures, RANK_2),
    "trailing-comma": Case(one_slow_device, write_with_trailing_comma, RANK_2),
    "no-closing-bracket": Case(one_slow_device, write_without_closing_bracket, RANK_2),
    "late-trace-events": Case(one_slow_device, write_with_events_last, RANK_2),
}
