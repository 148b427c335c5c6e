"""The part that takes statistics of a torch model's tensors, in the steps that the tracer's plan names."""

from __future__ import annotations

import weakref
from typing import Any

from .activations import Activations
from .async_outputs import AsyncOutputs
from .bridge import Part
from .clipping import observe_clipping
from .collectives import Collectives
from .compiler import compile_guard
from .count import JobCounter
from .inference import InferenceSteps, observe_graph_replays
from .layout import RankLayout, world_sequence_number, world_size
from .models import CallObserver, ModuleCall, ModuleNames
from .parameters import Parameters
from .patches import instances_of
from .sampling import StepSampler
from .saved_inputs import InputSaver
from .shards import is_engine, plain_shard
from .statistics import torch
from .step_metrics import StepMetrics
from .steps import Step, StepListener, StepObserver
from .table import StepTable
from .torch_table import TorchTable

# The models are looked for in this many steps. We see only a part of the first.
DISCOVERY_STEPS = 2

# The groups of patches that are in place only for the steps that need them.
MODULE_CALLS = "calls"
WAITS = "waits"
COLLECTIVES = "collectives"


def needs_module_calls(settings: dict[str, Any]) -> bool:
    switches = ["forward", "backward", "structure", "stacks", "attention"]
    return settings["linear"] is not None or any(settings[switch] for switch in switches)


class Main(StepSampler, StepListener):
    """Fills a table in each sampled step, and reports the end of every step to the tracer."""

    def start(self, settings: dict[str, Any]) -> None:
        super().start(settings)
        self.counter = JobCounter()
        self.names = ModuleNames(self.on_new_model)
        self.async_outputs = AsyncOutputs(self.current_table)
        self.input_saver = InputSaver(self)
        self.layout = RankLayout(self.names)
        self.parameters = Parameters(self, self.current_table, self.layout.is_duplicate)
        self.activations = Activations(self, self.async_outputs, self.input_saver)
        self.collectives = Collectives(self, self.current_table, self.async_outputs)
        self.metrics = StepMetrics(self.layout)
        self.call_observer: CallObserver | None = None
        # In this step: the modules in whose call a compiled function ran, and whether one ran outside all modules.
        self.callers_of_compiled: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_compiled_outside_modules = False
        # The modules that may be models which are only called inside compiled functions.
        self.model_candidates: list[weakref.ref[Any]] = []
        self.has_searched_for_models = False
        self.was_last_step_skipped = False
        self.patch_groups: dict[str, Part] = {}
        self.undo_actions += [self.metrics.clear, self.input_saver.forget, lambda: self.parameters.end_step(None)]
        self.undo_actions += [self.parameters.unhook, self.activations.unhook, lambda: self.set_patch_groups(set())]
        observe_clipping(self, self.before_clipping, self.metrics.note_clipping_norm)
        self.add_region_listener(self.on_compiled_region)
        self.add_tick_callback(self.find_model_candidates)
        observe_graph_replays(self, self.on_graph_replay)
        self.inference = InferenceSteps(self, self.names, settings, self.end_plain_step)
        self.prepare_step()
        self.inference.start(self.drop_table)
        if not self.inference.is_active:
            StepObserver(self, self)

    def end_plain_step(self) -> None:
        """Ends a step that has no update."""
        if self.table and self.table.settings["weights"]:
            self.parameters.record_weights(self.table, self.names.models())
        self.on_step_end(Step())

    def drop_table(self) -> None:
        """The values in a dummy batch mean nothing."""
        self.table = None

    def on_graph_replay(self, *_: object) -> None:
        if self.table and needs_module_calls(self.table.settings):
            self.table.note_unseen("replayed from a graph", "the modules in it")

    def set_patch_groups(self, wanted: set[str]) -> None:
        """Removes the groups of patches that are not wanted, and installs those that are missing."""
        for group in set(self.patch_groups) - wanted:
            self.patch_groups.pop(group).stop()
        for group in wanted - set(self.patch_groups):
            part = Part(self.bridge, self.name)
            self.patch_groups[group] = part
            if group == MODULE_CALLS:
                self.call_observer = CallObserver(part, self.names, self.enter_module, self.leave_module)
                self.layout.observe_pipeline(part)
            elif group == WAITS:
                self.async_outputs.observe_functional_waits(part)
            else:
                self.collectives.observe_calls(part)

    def prepare_step(self) -> None:
        """Makes the table, the patches and the hooks that the step which now begins needs."""
        is_sampled = self.is_step_sampled()
        requested = self.settings
        if self.inference.is_active:
            requested = {**requested, "forward": requested["forward"] or requested["grads"], "grads": False}
        settings = requested
        if self.was_last_step_skipped and not settings["forward"]:
            # If the job skips this step too, the module that causes it is found without being asked for.
            settings = {**settings, "forward": True, "backward": True, "every_module": True}
        self.table = TorchTable(settings, requested) if is_sampled else None

        groups = {MODULE_CALLS} if self.step_number < DISCOVERY_STEPS or self.inference.needs_module_calls() else set()
        if is_sampled and needs_module_calls(settings):
            groups |= {MODULE_CALLS, WAITS}
        if is_sampled and (self.settings["collectives"] or self.settings["collective_sites"]):
            groups |= {COLLECTIVES, WAITS}
        self.set_patch_groups(groups)
        self.update_gradient_hooks()
        # The bridge's thread may have stopped this part meanwhile, and would then have missed what was just added.
        if not self.is_active:
            self.set_patch_groups(set())
            self.parameters.unhook()

    def update_gradient_hooks(self) -> None:
        if self.table and self.table.settings["grads"]:
            self.parameters.hook_gradients(self.table)
        else:
            self.parameters.unhook()

    def on_new_model(self) -> None:
        for stage, model in enumerate(self.names.models()):
            self.parameters.add_model(model, stage)
        self.layout.note_models()
        self.update_gradient_hooks()

    def find_model_candidates(self) -> None:
        """We see no call of a model inside a compiled function. So any module that no other holds may be a model."""
        if not self.has_searched_for_models and compile_guard.has_compiled():
            self.has_searched_for_models = True
            modules = [module for module in instances_of(torch.nn.Module) if "_modules" in vars(module)]
            child_ids = {id(child) for module in modules for child in list(module._modules.values())}
            self.model_candidates = [weakref.ref(module) for module in modules if id(module) not in child_ids]

    def add_candidates_of(self, updater: Any) -> None:
        """Takes as models the candidates that hold parameters of the updater which have no name, the largest first."""
        unnamed_ids = {
            id(shard.parameter)
            for shard in self.parameters.shards_of(updater)
            if not self.parameters.name_of(shard.parameter)
        }
        references = self.model_candidates
        self.model_candidates = []
        candidates = [module for module in (reference() for reference in references) if module is not None]
        for candidate in sorted(candidates, key=lambda module: -len(list(module.modules()))):
            parameter_ids = set(map(id, candidate.parameters()))
            if parameter_ids & unnamed_ids:
                unnamed_ids -= parameter_ids
                self.names.add_model(candidate)
            elif self.step_number < DISCOVERY_STEPS:
                # It may belong to another updater.
                self.model_candidates.append(weakref.ref(candidate))

    def on_compiled_region(self, begins: bool) -> None:
        if begins and self.table and self.call_observer and MODULE_CALLS in self.patch_groups:
            call = self.call_observer.current_call()
            if call:
                self.callers_of_compiled.add(call.module)
            else:
                self.has_compiled_outside_modules = True

    def enter_module(self, call: ModuleCall, arguments: Any, keywords: Any) -> None:
        if self.table and needs_module_calls(self.table.settings):
            if call.caller is None:
                self.report_if_overdue()
            self.activations.enter_module(self.table, call, arguments, keywords)

    def leave_module(self, call: ModuleCall, result: Any) -> None:
        self.layout.note_output(result)
        if call.state:
            self.activations.leave_module(call, result)
        if call.caller is None:
            # vLLM runs its compiled code without torch's own wrapper, so only the missing calls show that.
            if call.state and self.inference.is_active and self.activations.has_called_no_part(call.module):
                self.callers_of_compiled.add(call.module)
            self.inference.leave_model(call.module)

    def before_clipping(self, parameters: list[Any]) -> None:
        if self.table and self.table.settings["grads"]:
            shards = (plain_shard(parameter) for parameter in parameters if self.parameters.name_of(parameter))
            self.parameters.record_reduced(self.table, shards, is_scaled=False)

    def on_backward_start(self, loss: Any) -> None:
        if self.table:
            self.report_if_overdue()
            self.metrics.note_loss(self.table, loss)

    def on_gradients_ready(self, updater: Any) -> None:
        if self.model_candidates:
            self.add_candidates_of(updater)
        if self.table:
            self.metrics.note_learning_rate(updater)
        if self.table and self.table.settings["grads"]:
            # A fused optimizer is given the loss scale, and divides by it later.
            is_scaled = is_engine(updater) or vars(updater).get("grad_scale") is not None
            self.parameters.record_reduced(self.table, self.parameters.shards_of(updater), is_scaled)

    def on_update_start(self, updater: Any) -> None:
        if self.table:
            self.parameters.record_before_update(self.table, updater)

    def on_update_end(self, updater: Any) -> None:
        if self.table:
            self.parameters.record_after_update(self.table, updater)

    def on_step_end(self, step: Step) -> None:
        # `is_skipped` may be a tensor, and testing that would wait for the device.
        is_skipped = step.is_skipped is True
        if self.table and is_skipped:
            for updater in step.updaters:
                self.parameters.record_before_update(self.table, updater, is_skipped=True)
        self.was_last_step_skipped = is_skipped
        self.report(step)
        self.step_number += 1
        self.begin_step()

    def on_step_extended(self) -> None:
        self.counter.reset()
        self.begin_step()

    def begin_step(self) -> None:
        self.activations.unhook()
        self.parameters.end_step(self.table)
        self.metrics.clear()
        self.callers_of_compiled.clear()
        self.has_compiled_outside_modules = False
        self.prepare_step()

    def report_unfinished_step(self) -> None:
        self.report(None)

    def report(self, step: Step | None) -> None:
        """Reports a step that has ended. With None, it reports the rows so far of a step that has not."""
        table = self.table
        encoded_table = self.encode_table(table, step) if table else None
        self.emit_step(
            has_ended=step is not None,
            count=None if self.inference.is_active else step and self.counter.read(step),
            sequence=world_sequence_number(),
            stage=self.layout.pipeline_stage(step and step.engine),
            pipeline_ranks=self.layout.pipeline_ranks(step and step.engine),
            world=world_size(),
            sheet=encoded_table,
        )

    def encode_table(self, table: StepTable, step: Step | None) -> dict[str, object]:
        if step:
            self.async_outputs.end_step(table)
            self.note_unseen(table)
        encoded = self.metrics.encode(table, step, list(self.parameters.reduced_rows.values()))
        encoded["has_no_gradients"] = bool(self.inference.is_active)
        encoded["saved"] = self.input_saver.send(bool(encoded["is_overflow"]))
        encoded["layers"] = [
            [stage, table.shown_name(name_in_stage), table.shown_name(name_in_model)]
            for stage, name_in_stage, name_in_model in self.layout.renamed_layers
        ]
        return encoded

    def note_unseen(self, table: StepTable) -> None:
        """Notes what the user asked for, and our hooks could not reach."""
        if needs_module_calls(table.requested):
            self.note_compiled_modules(table)
        if table.settings["collectives"] and self.collectives.has_python_groups:
            table.note_unseen("the job has a process group that is written in Python", "collectives")
        if table.settings["collectives"] and self.layout.has_ddp and not table.settings["grads"]:
            table.note_unseen("started in C++; --grads shows what goes in and comes out", "DDP's all-reduces")

    def note_compiled_modules(self, table: StepTable) -> None:
        callers = [*self.callers_of_compiled, *(self.names.models() if self.has_compiled_outside_modules else [])]
        for caller in callers:
            for module in self.activations.uncalled_modules(caller):
                _, name = self.names.find(module)
                if table.settings["every_module"] or self.holds_target(table, module):
                    table.note_unseen("inside torch.compile", name or type(module).__name__)

    def holds_target(self, table: StepTable, module: Any) -> bool:
        inner_names = [self.names.find(inner) for inner in module.modules()]
        return any(table.is_target(self.names.stage_of(model), name) for model, name in inner_names)
