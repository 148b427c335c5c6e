"""Simulates hosts that launch, devices that work in order, and collectives that wait for their members."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from .program import Exchange, Group, Job, Pause, Replay, Work

LAUNCH_TIME = 12.0
JITTER = 0.01


@dataclass(frozen=True)
class Span:
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Task:
    """Work as it ran on the device. `index` is a collective's number in its group."""

    work: Work
    step: int
    start: float
    end: float
    launch: float
    index: int
    is_replayed: bool


@dataclass
class Record:
    rank: int
    steps: list[Span] = field(default_factory=list)
    pauses: list[Span] = field(default_factory=list)
    replays: list[Span] = field(default_factory=list)
    synchronisations: list[Span] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)


# Yields on coming to a collective, with the time, and is sent the time at which that ends.
Process = Generator[tuple[Exchange, float], float, None]


def run_rank(job: Job, record: Record) -> Process:
    """The host launches ahead of the device, which works in order. It waits for it at the end of each step."""
    noise = random.Random(record.rank)
    host = device = 0.0
    counts: Counter[Group] = Counter()
    for step in job.steps:
        begin = host
        for action in job.program(record.rank, step):
            if isinstance(action, Pause):
                record.pauses.append(Span(action.name, host, host + action.time))
                host += action.time
                continue
            launch, host = host, host + LAUNCH_TIME * noise.uniform(1.0, 1.3)
            is_replayed = isinstance(action, Replay)
            if is_replayed:
                record.replays.append(Span("replay", launch, host))
            numbers = Counter[Group]() if is_replayed else counts
            for work in action.work if isinstance(action, Replay) else [action]:
                start, index = max(device + 1.5, host + 4), 0
                if isinstance(work, Exchange):
                    index = numbers[work.group]
                    numbers[work.group] += 1
                    device = (yield work, start) + noise.uniform(0, 3)
                else:
                    device = start + work.time * noise.gauss(1, JITTER)
                record.tasks.append(Task(work, step, start, device, launch, index, is_replayed))
        record.synchronisations.append(Span("synchronise", host, max(host, device) + 8))
        host = max(host, device) + 40
        record.steps.append(Span(f"ProfilerStep#{step}", begin, host))
        host += 5


def simulate(job: Job) -> list[Record]:
    records = [Record(rank) for rank in range(job.size)]
    processes = [run_rank(job, record) for record in records]
    ready: deque[tuple[int, float | None]] = deque((rank, None) for rank in range(job.size))
    waiting: dict[tuple[Group, tuple[int, ...]], dict[int, float]] = defaultdict(dict)
    while ready:
        rank, end = ready.popleft()
        try:
            exchange, arrival = next(processes[rank]) if end is None else processes[rank].send(end)
        except StopIteration:
            continue
        members = exchange.pair or exchange.group.ranks
        arrivals = waiting[exchange.group, members]
        arrivals[rank] = arrival
        if len(arrivals) == len(members):
            ready.extend((member, max(arrivals.values()) + exchange.time) for member in members)
            del waiting[exchange.group, members]
    if waiting:
        raise RuntimeError(f"the ranks wait for each other for ever: {dict(waiting)}")
    return records


def mean_step(records: Sequence[Record]) -> float:
    lengths = [step.end - step.start for record in records for step in record.steps]
    return sum(lengths) / len(lengths)
