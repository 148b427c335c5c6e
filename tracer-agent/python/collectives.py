"""The tensors of the collectives that the job's Python starts. We start no collective, and wait for none.

torch.distributed's functions all end in a method of a process group, whatever alias they were called by, and a block
of coalesced calls ends in one such call. So those methods are observed, and the functions are left as they are.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

from .activations import shapes_of, tensors_in
from .async_outputs import FUNCTIONAL_COLLECTIVES, AsyncOutputs
from .bridge import Part, require_module
from .layout import ranks_of
from .patches import alias_owners, find_global, has_subclass_instances, observe
from .table import RowKey, StepTable, job_stack

# For each method of a process group: the name of its function in torch.distributed, the index of the argument that goes
# in, and the index of the argument that comes out.
METHODS = {
    "allreduce": ("all_reduce", 1, 1),
    "allreduce_coalesced": ("all_reduce", 1, 1),
    "broadcast": ("broadcast", 1, 1),
    "reduce": ("reduce", 1, 1),
    "allgather": ("all_gather", 2, 1),
    "allgather_coalesced": ("all_gather", 2, 1),
    "_allgather_base": ("all_gather_into_tensor", 2, 1),
    "all_gather_single": ("all_gather_into_tensor", 2, 1),
    "all_gather_single_coalesced": ("all_gather_into_tensor", 2, 1),
    "allgather_into_tensor_coalesced": ("all_gather_into_tensor", 2, 1),
    "gather": ("gather", 2, 1),
    "scatter": ("scatter", 2, 1),
    "reduce_scatter": ("reduce_scatter", 2, 1),
    "_reduce_scatter_base": ("reduce_scatter_tensor", 2, 1),
    "reduce_scatter_single": ("reduce_scatter_tensor", 2, 1),
    "reduce_scatter_single_coalesced": ("reduce_scatter_tensor", 2, 1),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter_tensor", 2, 1),
    "alltoall": ("all_to_all", 2, 1),
    "alltoall_base": ("all_to_all_single", 2, 1),
    "all_to_all_single": ("all_to_all_single", 2, 1),
    "send": ("send", 1, None),
    "recv": ("recv", None, 1),
    "recv_anysource": ("recv", None, 1),
}
# The functional collectives call no such method. Their first argument goes in, and their result comes out.
FUNCTIONS = {
    "all_reduce": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    "broadcast": "broadcast",
    "all_gather_single": "all_gather_into_tensor",
    "all_gather_tensor": "all_gather_into_tensor",
    "all_gather_tensor_autograd": "all_gather_into_tensor",
    "all_gather_single_coalesced": "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "reduce_scatter_tensor": "reduce_scatter_tensor",
    "reduce_scatter_tensor_autograd": "reduce_scatter_tensor",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_tensor",
    "all_to_all_single": "all_to_all_single",
    "all_to_all_single_autograd": "all_to_all_single",
}
MAX_DESCRIBED_SITES = 1024
# These files only pass a call on. A collective is named after the innermost frame that is in none of them.
FORWARDING_FILES = [
    "/distributed_c10d.py[",
    "/c10d_logger.py[",
    "/_functional_collectives.py[",
    "/torch/distributed/tensor/",
    "/torch/autograd/",
    "/torch/_tensor.py[",
    "/torch/nn/modules/module.py[",
    "/torch/_dynamo/",
    "/torch/_compile.py[",
    "/torch/utils/_contextlib.py[",
    "/deepspeed/comm/",
    "/deepspeed/utils/nvtx.py[",
    "/contextlib.py[",
    "/typing_extensions.py[",
    "/warnings.py[",
]


def calling_frames(frames: list[str]) -> list[str]:
    """Returns the frames that do more than pass a call on. There is at least one."""
    return [frame for frame in frames if not any(file in frame for file in FORWARDING_FILES)] or frames[-1:]


def is_root(group: Any, arguments: Any) -> bool:
    """Whether this rank is the root of a broadcast or a reduce. The third argument is the root, or options with it."""
    if len(arguments) <= 2:
        root: Any = 0
    elif isinstance(arguments[2], int):
        root = arguments[2]
    else:
        root = getattr(arguments[2], "rootRank", None)
    return bool(root == group.rank())


class Collectives:
    """Adds a row for each tensor that goes into or comes out of a collective, a send or a receive."""

    def __init__(self, part: Part, current_table: Callable[[], StepTable | None], async_outputs: AsyncOutputs) -> None:
        self.part = part
        # The function and the stack of each call that has been described to the tracer.
        self.described_sites: set[tuple[str, ...]] = set()
        self.current_table = current_table
        self.async_outputs = async_outputs
        self.distributed = require_module("torch.distributed")
        module = sys.modules.get(FUNCTIONAL_COLLECTIVES)
        self.function_owners = alias_owners(module, FUNCTIONS) if module else {}
        # The outputs of the calls that a backend is coalescing, to launch them together. Otherwise it is None.
        self.coalesced_outputs: list[tuple[RowKey, Any]] | None = None
        self.is_in_function = False
        # How many collectives all groups had issued when a compiled region last began or ended.
        self.issued_count = 0
        self.has_python_groups = has_subclass_instances(self.distributed.ProcessGroup)

    def observe_calls(self, part: Part) -> None:
        """The patches stay until this part stops."""
        group = self.distributed.ProcessGroup
        self.coalesced_outputs = None
        self.is_in_function = False
        if not self.has_python_groups:
            self.async_outputs.observe_work_waits(part)
            for method in METHODS.keys() & vars(group).keys():
                observe(part, [(group, method)], functools.partial(self.enter_method, method), self.leave_method)
            observe(part, [(group, "_start_coalescing")], self.start_coalescing)
            observe(part, [(group, "_end_coalescing")], self.end_coalescing, self.leave_method)
        hccl = find_global("torch_npu._C._distributed_c10d", "ProcessGroupHCCL")
        if hccl and "batch_isend_irecv" in vars(hccl):
            observe(part, [(hccl, "batch_isend_irecv")], self.enter_batch, self.leave_method)
        for name, owners in self.function_owners.items():
            observe(part, owners, functools.partial(self.enter_function, FUNCTIONS[name]), self.leave_function)
        part.add_region_listener(self.on_compiled_region)

    def keyed_tensors(self, kind: str, function: str, value: Any) -> list[tuple[RowKey, Any]]:
        """Returns each tensor in `value` with the key of its row, or nothing if the user does not want these."""
        table = self.current_table()
        tensors = tensors_in(value, max_items=None)
        if table is None or not tensors or kind not in table.settings["collectives"]:
            return []
        frames = job_stack()
        wanted_lines = table.settings["collective_lines"]
        if wanted_lines and not any(line in frame for line in wanted_lines for frame in frames):
            return []
        path_and_line, _, _ = calling_frames(frames)[0].rpartition(" ")
        name = f"{function}@{os.path.basename(path_and_line)}"
        names = [f"{name}_{index}" for index in range(len(tensors))] if len(tensors) > 1 else [name]
        return [(table.next_key(kind, 0, row_name), tensor) for row_name, tensor in zip(names, tensors)]

    def describe_site(self, function: str, value: Any, group: Any) -> None:
        """Tells the tracer of each place that starts a collective, once. The group is None if it is not known."""
        table = self.current_table()
        if table is None or not table.settings["collective_sites"] or len(self.described_sites) >= MAX_DESCRIBED_SITES:
            return
        stack = calling_frames(job_stack())
        if (function, *stack) not in self.described_sites:
            self.described_sites.add((function, *stack))
            is_listed = group is not None and group in self.distributed.distributed_c10d._world.pg_group_ranks
            ranks = ranks_of(group) if is_listed else []
            tensors = shapes_of(tensors_in(value))
            self.part.emit("collective_site", function=function, tensors=tensors, ranks=ranks, stack=stack)

    def record(self, keyed_tensors: list[tuple[RowKey, Any]]) -> None:
        table = self.current_table()
        if table:
            for key, tensor in keyed_tensors:
                self.async_outputs.add(table, key, tensor)

    def enter_method(self, method: str, arguments: Any, keywords: Any) -> list[tuple[RowKey, Any]]:
        """Records the inputs, and returns the outputs."""
        function, input_index, output_index = METHODS[method]
        arguments = (*arguments, *keywords.values())
        self.describe_site(function, arguments[input_index or output_index or 0], arguments[0])
        # Only the root has the input of a broadcast and the output of a reduce. Elsewhere that tensor is just a buffer.
        if input_index and (function != "broadcast" or is_root(arguments[0], arguments)):
            self.record(self.keyed_tensors("cc_pre", function, arguments[input_index]))
        if output_index and (function != "reduce" or is_root(arguments[0], arguments)):
            return self.keyed_tensors("cc_post", function, arguments[output_index])
        return []

    def enter_batch(self, arguments: Any, _keywords: Any) -> list[tuple[RowKey, Any]]:
        """Records what HCCL's `batch_isend_irecv` sends, and returns what it receives."""
        self.describe_site("batch_isend_irecv", arguments[2], None)
        transfers = list(zip(arguments[1], arguments[2]))
        self.record(self.keyed_tensors("cc_pre", "send", [tensor for kind, tensor in transfers if "send" in kind]))
        return self.keyed_tensors("cc_post", "recv", [tensor for kind, tensor in transfers if "recv" in kind])

    def leave_method(self, outputs: list[tuple[RowKey, Any]], work: Any) -> None:
        if self.coalesced_outputs is not None:
            self.coalesced_outputs += outputs
        elif work is None:
            # The backend ran it on the current stream, so our operators come after it.
            self.record(outputs)
        elif outputs:
            self.async_outputs.add_after_work(work, outputs)

    def start_coalescing(self, *_: object) -> None:
        self.coalesced_outputs = []

    def end_coalescing(self, *_: object) -> list[tuple[RowKey, Any]] | None:
        outputs = self.coalesced_outputs
        self.coalesced_outputs = None
        return outputs

    def enter_function(self, function: str, arguments: Any, keywords: Any) -> str | None:
        """Functional collectives call each other. Only the outermost call counts."""
        if self.is_in_function:
            return None
        self.is_in_function = True
        first_argument = (*arguments, *keywords.values())[0]
        self.describe_site(function, first_argument, None)
        self.record(self.keyed_tensors("cc_pre", function, first_argument))
        return function

    def leave_function(self, function: str, result: Any) -> None:
        self.is_in_function = False
        self.record(self.keyed_tensors("cc_post", function, result))

    def on_compiled_region(self, begins: bool) -> None:
        """We cannot read the collectives in a region, but the groups' own counts show whether there were any."""
        table = self.current_table()
        issued_count = 0
        for group in list(self.distributed.distributed_c10d._world.pg_map):
            try:
                issued_count += group._get_sequence_number_for_group()
            except RuntimeError:
                continue
        if table and not begins and issued_count > self.issued_count:
            table.note_unseen("inside torch.compile", "collectives")
        self.issued_count = issued_count
