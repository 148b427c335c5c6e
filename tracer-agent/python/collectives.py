"""The tensors of the collectives that the job's Python starts. We start none, and wait for none.

torch.distributed's functions all end in a method of a process group, whatever alias they were called by, and a block
of coalesced calls ends in one such call. So those methods are observed, and the functions are left as they are.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

from .activations import tensors_in
from .bridge import Part, imported
from .patches import aliases, is_overridden, loaded, observe
from .sheet import Place, Sheet, stack
from .waits import FUNCTIONAL, Waits

# The name of the function, then which argument of the method goes in and which comes out.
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
# These only pass a call on, so its place is further out.
GO_BETWEENS = [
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


def is_root(group: Any, arguments: Any) -> bool:
    roots = (it if isinstance(it, int) else getattr(it, "rootRank", None) for it in arguments[2:3])
    return bool(next(roots, 0) == group.rank())


class Collectives:
    def __init__(self, current: Callable[[], Sheet | None], waits: Waits) -> None:
        self.current, self.waits = current, waits
        self.distributed = imported("torch.distributed")
        module = sys.modules.get(FUNCTIONAL)
        self.functions = aliases(module, FUNCTIONS) if module else {}
        # While a backend gathers calls, to launch them together: their outputs.
        self.gathered: list[tuple[Place, Any]] | None = None
        self.is_in_function = False
        self.issued = 0
        self.has_python_groups = is_overridden(self.distributed.ProcessGroup)

    def watch(self, part: Part) -> None:
        group = self.distributed.ProcessGroup
        self.gathered, self.is_in_function = None, False
        if not self.has_python_groups:
            self.waits.watch_works(part)
            for method in METHODS.keys() & vars(group).keys():
                observe(part, [(group, method)], functools.partial(self.enter_method, method), self.leave_method)
            observe(part, [(group, "_start_coalescing")], self.start_gathering)
            observe(part, [(group, "_end_coalescing")], self.end_gathering, self.leave_method)
        hccl = loaded("torch_npu._C._distributed_c10d", "ProcessGroupHCCL")
        if hccl and "batch_isend_irecv" in vars(hccl):
            observe(part, [(hccl, "batch_isend_irecv")], self.enter_batch, self.leave_method)
        for name, owners in self.functions.items():
            observe(part, owners, functools.partial(self.enter_function, FUNCTIONS[name]), self.leave_function)
        part.on_compiled_region(self.compiled_region)

    def places(self, kind: str, function: str, value: Any) -> list[tuple[Place, Any]]:
        sheet, tensors = self.current(), tensors_in(value, most=None)
        if sheet is None or not tensors or kind not in sheet.settings["collectives"]:
            return []
        frames, lines = stack(), sheet.settings["collective_lines"]
        if lines and not any(line in frame for line in lines for frame in frames):
            return []
        own = next((it for it in frames if not any(part in it for part in GO_BETWEENS)), frames[-1])
        name = f"{function}@{os.path.basename(own.rpartition(' ')[0])}"
        names = [f"{name}_{nth}" for nth in range(len(tensors))] if len(tensors) > 1 else [name]
        return [(sheet.next_place(kind, 0, it), tensor) for it, tensor in zip(names, tensors)]

    def record(self, rows: list[tuple[Place, Any]]) -> None:
        sheet = self.current()
        for place, tensor in rows:
            if sheet:
                self.waits.add(sheet, place, tensor)

    def enter_method(self, method: str, arguments: Any, keywords: Any) -> list[tuple[Place, Any]]:
        function, given, taken = METHODS[method]
        arguments = (*arguments, *keywords.values())
        # On the other ranks, it is only room.
        if given and (function != "broadcast" or is_root(arguments[0], arguments)):
            self.record(self.places("cc_pre", function, arguments[given]))
        if taken and (function != "reduce" or is_root(arguments[0], arguments)):
            return self.places("cc_post", function, arguments[taken])
        return []

    def enter_batch(self, arguments: Any, _keywords: Any) -> list[tuple[Place, Any]]:
        transfers = list(zip(arguments[1], arguments[2]))
        self.record(self.places("cc_pre", "send", [tensor for kind, tensor in transfers if "send" in kind]))
        return self.places("cc_post", "recv", [tensor for kind, tensor in transfers if "recv" in kind])

    def leave_method(self, outputs: list[tuple[Place, Any]], work: Any) -> None:
        """A backend that ran it on the current stream returns no work."""
        if self.gathered is not None:
            self.gathered += outputs
        elif work is None:
            self.record(outputs)
        elif outputs:
            self.waits.add_after(work, outputs)

    def start_gathering(self, *_: object) -> None:
        self.gathered = []

    def end_gathering(self, *_: object) -> list[tuple[Place, Any]] | None:
        outputs, self.gathered = self.gathered, None
        return outputs

    def enter_function(self, function: str, arguments: Any, keywords: Any) -> str | None:
        if self.is_in_function:
            return None
        self.is_in_function = True
        self.record(self.places("cc_pre", function, (*arguments, *keywords.values())[0]))
        return function

    def leave_function(self, function: str, result: Any) -> None:
        self.is_in_function = False
        self.record(self.places("cc_post", function, result))

    def compiled_region(self, begins: bool) -> None:
        """The groups' own counts show whether there were any in it."""
        issued, sheet = 0, self.current()
        for group in list(self.distributed.distributed_c10d._world.pg_map):
            try:
                issued += group._get_sequence_number_for_group()
            except RuntimeError:
                continue
        if sheet and not begins and issued > self.issued:
            sheet.miss("inside torch.compile", "collectives")
        self.issued = issued
