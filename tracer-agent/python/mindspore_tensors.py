"""The part that takes statistics of a MindSpore model's tensors, in PyNative mode.

MindSpore's optimizers are cells too, so one patch shows both the model's calls and the updates. A pass whose gradients
the job throws away, as it does after an overflow, counts as a micro-batch of the step that ends with the next update.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from .bridge import Refusal
from .mindspore_cells import CellActivations, CellNames
from .mindspore_optimizers import Update, learning_rate, loss_scale, optimizer_classes, update_count
from .mindspore_table import MindSporeTable, api, executor, hidden_from_job, is_tensor, mindspore
from .models import CallStack, ModuleCall
from .patches import find_global, instances_of, observe
from .sampling import StepSampler
from .table import Row, StepTable, encode_doubles
from .update_cycle import UpdateCycle

# The class that runs a function under `mindspore.jit`, in newer releases and in older ones.
JIT_EXECUTORS = ["_JitExecutor", "_MindsporeFunctionExecutor"]
# The module of the function that tells whether `jit` is tracing, in newer releases and in older ones.
JIT_CONTEXTS = ["mindspore.graph.jit_context", "mindspore.common.jit_context"]
# The cells of these modules reduce gradients or adjust the loss scale, and are no part of the model.
HELPER_MODULES = ("mindspore.nn.wrap.grad_reducer", "mindspore.parallel.nn.parallel_grad_reducer")
# The settings that only torch has, each with what the user calls it.
TORCH_ONLY = {
    "collectives": "--collectives",
    "collective_sites": "--print-collectives",
    "attention": "--attention",
    "save_inputs": "--save-inputs",
    "skip_duplicates": "--skip-duplicates",
}
NO_GRAPHS = "A graph's tensors cannot be read from outside. Run the job in PyNative mode, without jit around its step."


def check_supported(settings: dict[str, Any]) -> None:
    unsupported = [flag for setting, flag in TORCH_ONLY.items() if settings[setting]]
    unsupported += ["--linear"] if settings["linear"] is not None else []
    if unsupported:
        raise Refusal(f"{' and '.join(unsupported)} cannot be used on MindSpore", "Leave that out.")


def check_job() -> None:
    if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
        raise Refusal("the job runs MindSpore in graph mode", NO_GRAPHS)
    # That compiler reads whatever Python the job calls, which would include ours.
    if hasattr(api, "PIJitCaptureContext") and instances_of(api.PIJitCaptureContext):
        raise Refusal("the job uses mindspore.jit with capture_mode bytecode", NO_GRAPHS)
    if "msadapter" in sys.modules or "mindtorch" in sys.modules:
        raise Refusal(
            "the job's modules are msadapter's, and not MindSpore's cells", "msprobe's Monitor can read them."
        )


def world_size() -> int:
    communication = find_global("mindspore.communication._comm_helper", "GlobalComm")
    return int(mindspore.communication.get_group_size()) if communication and communication.INITED else 1


def gradients_among(result: Any, parameters: Any) -> Any:
    """Returns the parameters' gradients in the result of a backward pass, which may also hold those of the inputs."""
    shapes = [parameter.shape for parameter in parameters]
    candidates = [*reversed(result), result] if isinstance(result, tuple) else []
    for candidate in candidates:
        if isinstance(candidate, tuple) and [getattr(item, "shape", None) for item in candidate] == shapes:
            return candidate
    return ()


class Main(StepSampler):
    """Fills a table in each sampled step, and reports the end of every step to the tracer."""

    def start(self, settings: dict[str, Any]) -> None:
        super().start(settings)
        check_job()
        check_supported(self.settings)
        if settings["marker"]:
            raise Refusal("--step-marker cannot be used on MindSpore", "A step ends when the job calls its optimizer.")
        self.may_be_compiled = False
        self.optimizer_classes = optimizer_classes()
        self.is_tracing = next(filter(None, (find_global(module, "jit_context") for module in JIT_CONTEXTS)), bool)
        self.names = CellNames()
        self.activations = CellActivations(self)
        self.calls = CallStack(self, self.names, self.enter_cell, self.leave_cell)
        self.cycle = UpdateCycle()
        self.has_forward = True
        self.has_float16 = False
        self.is_in_update = False
        self.is_in_backward = False
        # Until an update has been seen: the job's optimizers, one of which may run inside a compiled function.
        self.unseen_optimizers = [optimizer for base in self.optimizer_classes for optimizer in instances_of(base)]
        self.begin_step()
        self.undo_actions.append(self.activations.unhook)
        jit_executor = next(getattr(api, name) for name in JIT_EXECUTORS if hasattr(api, name))
        observe(self, [(jit_executor, "__call__")], self.enter_compiled, self.leave_compiled)
        observe(self, [(type(executor), "grad")], self.enter_backward, self.leave_backward)
        observe(self, [(mindspore.nn.Cell, "__call__")], self.enter_call, self.leave_call)

    def begin_step(self) -> None:
        self.activations.unhook()
        check_supported(self.settings)
        self.table = MindSporeTable(self.settings, self.settings) if self.is_step_sampled() else None
        self.losses: list[Any] = []
        self.reduced_rows: list[Row] = []
        self.optimizers: list[Any] = []

    def enter_call(self, arguments: Any, keywords: Any) -> Any:
        """Returns the optimizer with its update, or the call of a cell, or None for a call that is of no interest."""
        cell = arguments[0]
        if self.is_in_update or self.is_in_backward or self.is_tracing() or type(cell).__module__ in HELPER_MODULES:
            return None
        if isinstance(cell, self.optimizer_classes):
            return cell, self.enter_update(cell, (*arguments[1:], *keywords.values()))
        return self.calls.enter(arguments, keywords)

    def leave_call(self, state: Any, result: Any) -> None:
        if isinstance(state, ModuleCall):
            self.calls.leave(state, result)
        else:
            self.leave_update(*state)

    def enter_cell(self, call: ModuleCall, arguments: Any, keywords: Any) -> None:
        # With one rank, TrainOneStepCell passes the gradients through a plain cell of this name.
        if self.table and call.name != "grad_reducer":
            if call.caller is None:
                self.report_if_overdue()
            self.activations.enter_cell(self.table, call, arguments, keywords)

    def leave_cell(self, call: ModuleCall, result: Any) -> None:
        if call.state:
            self.activations.leave_cell(call, result)
        if not is_tensor(result):
            return
        self.has_float16 = self.has_float16 or result.dtype == mindspore.float16
        is_loss = isinstance(call.module, mindspore.nn.LossBase) and result.size == 1 and executor.requires_grad()
        is_inner_loss = call.caller and isinstance(call.caller.module, mindspore.nn.LossBase)
        if self.table and is_loss and not is_inner_loss:
            self.table.add_check(self.table.next_key("loss", 0, "loss"), result)
            with hidden_from_job():
                self.losses.append(result.astype(mindspore.float32).sum())

    def enter_backward(self, arguments: Any, _keywords: Any) -> Any:
        """The cells that `recompute` calls again during the pass have their rows already."""
        if self.is_in_backward:
            return None
        self.is_in_backward = True
        self.has_forward = True
        weights = arguments[3] if len(arguments) > 3 else None
        return weights if isinstance(weights, (tuple, list)) else ()

    def leave_backward(self, weights: Any, result: Any) -> None:
        self.is_in_backward = False
        table = self.table
        if table and table.settings["grads"]:
            # The pass has reached the last parameters first.
            for parameter, gradient in reversed(list(zip(weights, gradients_among(result, weights)))):
                stage, name = self.names.name_of(parameter)
                if table.is_target(stage, name):
                    table.add(table.next_key("grad_unreduced", stage, name), gradient)

    def enter_compiled(self, arguments: Any, _keywords: Any) -> Any:
        """Until an update has been seen, this returns the optimizers' counts, to find one inside the compiled call."""
        if self.is_in_update or self.is_in_backward:
            return None
        self.has_forward = True
        call = self.calls.current_call()
        is_in_model = executor.requires_grad()
        if is_in_model:
            self.activations.on_compiled_call()
        settings = self.table.settings if self.table else {}
        if self.table and is_in_model and (settings["forward"] or settings["backward"] or settings["structure"]):
            self.table.note_unseen("inside mindspore.jit", call.name if call else arguments[0].fn.__name__)
        return None if is_in_model else [(optimizer, update_count(optimizer)) for optimizer in self.unseen_optimizers]

    def leave_compiled(self, counts: list[tuple[Any, int | None]], _result: Any) -> None:
        if any(update_count(optimizer) != count for optimizer, count in counts):
            raise Refusal("the job's whole step is compiled by mindspore.jit", NO_GRAPHS)

    def enter_update(self, optimizer: Any, arguments: Any) -> Update | None:
        if self.cycle.begin_update(optimizer, self.has_forward):
            self.end_step()
        self.is_in_update = True
        self.unseen_optimizers = []
        self.has_forward = False
        if self.cycle.is_repeated:
            return None
        self.optimizers.append(optimizer)
        if self.table is None:
            return None
        has_gradients = arguments and isinstance(arguments[0], (tuple, list))
        gradients = (
            arguments[0] if has_gradients else [getattr(weight, "grad", None) for weight in optimizer.parameters]
        )
        update = Update(self.table, optimizer, self.names.name_of)
        if self.table.settings["grads"]:
            self.reduced_rows += update.record_gradients(gradients)
        update.record_weights("param_origin")
        update.record_state(gradients)
        return update

    def leave_update(self, optimizer: Any, update: Update | None) -> None:
        self.is_in_update = False
        if update:
            update.record_weights("param_updated")
        if self.cycle.is_extension:
            self.cycle.has_step_ended = True
            self.begin_step()
        elif self.cycle.ends_step(optimizer):
            self.end_step()

    def end_step(self) -> None:
        self.cycle.has_step_ended = True
        updates = update_count(self.optimizers[-1]) if self.optimizers else None
        self.report(has_ended=True, count=(updates, "the optimizer's") if updates else None)
        self.step_number += 1
        self.begin_step()

    def report_unfinished_step(self) -> None:
        self.report(has_ended=False, count=None)

    def report(self, has_ended: bool, count: tuple[int, str] | None) -> None:
        encoded = self.encode_table(self.table, has_ended) if self.table else None
        self.emit_step(has_ended, count=count, world=world_size(), sheet=encoded)

    def encode_table(self, table: StepTable, has_ended: bool) -> dict[str, object]:
        if not has_ended or not self.optimizers:
            rows, _ = table.fetch([])
            return table.encode(rows, None)
        rows, (rate, *losses) = table.fetch([learning_rate(self.optimizers[0]), *self.losses])
        scale = loss_scale(self.optimizers[0])
        # This also takes the loss scale out of the rows.
        encoded = table.encode(rows, scale)
        norms = [row.values[0] for row in self.reduced_rows]
        is_whole_gradient = norms and not table.settings["targets"] and world_size() == 1
        metrics = {
            "loss": sum(losses) if losses else None,
            "learning_rate": rate,
            "loss_scale": scale,
            "gradient_norm": math.hypot(*norms) if is_whole_gradient else None,
        }
        encoded["figures"] = {name: encode_doubles([value]) for name, value in metrics.items() if value is not None}
        # Gradients that were not finite, and never reached the optimizer, overflowed under the loss scale.
        has_finite_update = all(map(math.isfinite, [*norms, *losses]))
        has_overflow = any(not math.isfinite(row.values[0]) for row in rows)
        encoded["is_overflow"] = self.has_float16 and has_finite_update and has_overflow
        return encoded
