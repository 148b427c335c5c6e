"""What a rank does. Times are in microseconds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """One kind of work, as the framework, a GPU and an NPU name it."""

    operator: str
    gpu: str
    npu: str
    core: str = "AI_CORE"


@dataclass(frozen=True)
class Group:
    name: str
    role: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Compute:
    kernel: Kernel
    time: float
    tokens: int = 4096


@dataclass(frozen=True)
class Exchange:
    """A collective. It ends for all its members `time` after the last of them has come."""

    operation: str
    group: Group
    time: float
    elements: int = 16 << 20
    # The two members of a pipeline's transfer.
    pair: tuple[int, ...] = ()
    # The computing kernel that it runs in, and that the capture shows in its place.
    inside: Kernel | None = None


@dataclass(frozen=True)
class Copy:
    """Holds the stream up, and is neither computing nor communication."""

    time: float


@dataclass(frozen=True)
class Pause:
    """The host launches nothing. The name "GC" is a garbage collection."""

    name: str
    time: float


@dataclass(frozen=True)
class Replay:
    """A graph: one launch for all its work, whose collectives keep the numbers that they were recorded with."""

    work: Sequence[Compute | Exchange | Copy]


Work = Compute | Exchange | Copy
Action = Work | Pause | Replay


@dataclass(frozen=True)
class Job:
    size: int
    groups: Sequence[Group]
    # By rank and step.
    program: Callable[[int, int], Sequence[Action]]
    steps: Sequence[int] = range(10, 16)
