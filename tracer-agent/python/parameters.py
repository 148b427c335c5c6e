"""Weights, their gradients, and the optimizer's state."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterator, NamedTuple

from .bridge import Part
from .compiler import compile_guard
from .models import without_wrappers
from .shards import Shard, engine_shards, is_engine, megatron_masters, megatron_optimizers, plain_shard, torch_shards
from .statistics import hidden_from_job, histogram, torch
from .table import STATE_SETTINGS, Row, RowKey, StepTable


class NamedParameter(NamedTuple):
    """One parameter of one of the rank's models."""

    stage: int
    name: str
    # A weak reference to the parameter.
    reference: Any


def fsdp_records(model: Any) -> Iterator[Any]:
    """Yields FSDP2's record of each parameter. The optimizer has one tensor for it, and autograd has another."""
    for module in model.modules():
        state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            yield from group.fsdp_params


class Parameters:
    """Knows the names of the models' parameters, and adds their rows. Every id here is that of a parameter."""

    def __init__(
        self, part: Part, current_table: Callable[[], StepTable | None], is_duplicate: Callable[[Any], bool]
    ) -> None:
        self.part = part
        self.current_table = current_table
        self.is_duplicate = is_duplicate
        self.named: dict[int, NamedParameter] = {}
        # The names that we made up, for the parameters that belong to no model.
        self.made_up_names: dict[int, str] = {}
        # FSDP2 calls the hooks of these itself, after the reduction. So they cannot show an unreduced gradient.
        self.sharded_ids: set[int] = set()
        self.hook_handles: dict[int, Any] = {}
        # The last micro-batch of each row in the previous sampled step, by kind, stage and name.
        self.previous_micro_steps: dict[tuple[str, int, str], int] = {}

        # The rest is about the current step.
        self.unreduced_rows: dict[int, Row] = {}
        # Each row comes with the gradient's spec, if that is a DTensor.
        self.reduced_rows: dict[int, tuple[Row, Any]] = {}
        self.recorded_before_update: set[int] = set()
        self.parameters_by_master_id: dict[int, Any] = {}

    def add_model(self, model: Any, stage: int) -> None:
        named = {
            id(parameter): NamedParameter(stage, without_wrappers(name), weakref.ref(parameter))
            for name, parameter in model.named_parameters()
        }
        # The model shows only one of FSDP2's two tensors at a time. Both get its name.
        for record in fsdp_records(model):
            candidates = (record.sharded_param, getattr(record, "_unsharded_param", None))
            tensors = [tensor for tensor in candidates if tensor is not None]
            self.sharded_ids.add(id(record.sharded_param))
            for name in [named[id(tensor)].name for tensor in tensors if id(tensor) in named]:
                named.update((id(tensor), NamedParameter(stage, name, weakref.ref(tensor))) for tensor in tensors)
        self.named.update(named)

    def name_of(self, parameter: Any) -> tuple[int, str] | None:
        """Returns the stage and the name, if the parameter belongs to a model."""
        entry = self.named.get(id(parameter))
        return (entry.stage, entry.name) if entry and entry.reference() is parameter else None

    def living_parameters(self) -> list[Any]:
        parameters = (entry.reference() for entry in list(self.named.values()))
        return [parameter for parameter in parameters if parameter is not None]

    def hook_gradients(self, table: StepTable) -> None:
        """Hooks the unreduced gradient of each target that has no hook of ours yet."""
        if compile_guard.compiles_backward():
            self.unhook()
            return
        for parameter in self.living_parameters():
            parameter_id = id(parameter)
            entry = self.named[parameter_id]
            has_own_gradient = parameter.is_leaf and parameter.requires_grad and parameter_id not in self.sharded_ids
            if (
                parameter_id in self.hook_handles
                or not has_own_gradient
                or not table.is_target(entry.stage, entry.name)
            ):
                continue
            if parameter._post_accumulate_grad_hooks:
                # A framework may start to reduce in such a hook, so ours must be of the kind that runs earlier.
                hook = functools.partial(self.before_accumulation, weakref.ref(parameter))
                handle = parameter.register_hook(self.part.hook(hook))
            else:
                handle = parameter.register_post_accumulate_grad_hook(self.part.hook(self.record_unreduced))
            self.hook_handles[parameter_id] = handle

    def unhook(self) -> None:
        while self.hook_handles:
            _, handle = self.hook_handles.popitem()
            handle.remove()

    def before_accumulation(self, reference: weakref.ref[Any], gradient: Any) -> None:
        self.record_unreduced(reference(), gradient)

    def record_unreduced(self, parameter: Any, arriving: Any = None) -> None:
        """Records the rank's own gradient so far. `arriving` is a part of it that autograd has not yet added."""
        table = self.current_table()
        entry = self.named[id(parameter)]
        if table is None:
            return
        key = table.next_key("grad_unreduced", entry.stage, entry.name)
        main_gradient = getattr(parameter, "main_grad", None)
        wants_all_micro_batches = table.settings["micro_batches"]
        # Megatron reduces once in a step, so its last micro-batch shows everything. Other frameworks may reduce after
        # each micro-batch. The last then has the NaN of any rank, so the earlier ones must be checked too.
        is_last_enough = main_gradient is not None or not torch.distributed.is_initialized()
        last_micro_step = self.previous_micro_steps.get((key.kind, key.stage, key.name), 0)
        if is_last_enough and not wants_all_micro_batches and key.micro_step < last_micro_step:
            return

        is_all_in_main = getattr(parameter, "grad_added_to_main_grad", False)
        candidates = [main_gradient] if is_all_in_main else [main_gradient, parameter.grad, arriving]
        terms = [term for term in candidates if term is not None]
        with hidden_from_job():
            row = table.add(key, functools.reduce(torch.add, terms)) if terms else None
        if row and not wants_all_micro_batches:
            if id(parameter) in self.unreduced_rows:
                self.unreduced_rows[id(parameter)].is_check = True
            self.unreduced_rows[id(parameter)] = row

    def shards_of(self, updater: Any) -> Iterator[Shard]:
        """The updater may also be a model whose gradients the job throws away."""
        by_master_id = self.parameters_by_master_id
        if is_engine(updater):
            yield from engine_shards(updater)
        elif isinstance(updater, torch.nn.Module):
            yield from map(plain_shard, updater.parameters())
        elif megatron_optimizers(updater):
            for optimizer in megatron_optimizers(updater):
                by_master_id.update((id(master), parameter) for master, parameter in megatron_masters(optimizer))
                yield from torch_shards(optimizer.optimizer, by_master_id)
        elif hasattr(updater, "state"):
            for parameter in self.living_parameters():
                if hasattr(parameter, "main_param"):
                    by_master_id[id(parameter.main_param)] = parameter
            yield from torch_shards(updater, by_master_id)

    def target_shards(self, table: StepTable, shards: Iterator[Shard]) -> Iterator[tuple[int, str, Shard]]:
        """Yields each shard that the user wants, after its stage and name. Parameters of no model are numbered."""
        for shard in shards:
            stage, name = self.name_of(shard.parameter) or (0, self.made_up_name(shard.parameter))
            if shard.parameter.requires_grad and table.is_target(stage, name):
                yield stage, name, shard

    def made_up_name(self, parameter: Any) -> str:
        return self.made_up_names.setdefault(id(parameter), f"param{len(self.made_up_names)}")

    def record_reduced(self, table: StepTable, shards: Iterator[Shard], is_scaled: bool) -> None:
        """Only the first time in a step counts for each gradient, because that is before clipping."""
        for stage, name, shard in self.target_shards(table, shards):
            if id(shard.parameter) not in self.reduced_rows:
                row = table.add(RowKey("grad_reduced", stage, name), shard.gradient)
                if row:
                    row.is_scaled = is_scaled
                    row.is_check = table.settings["skip_duplicates"] and self.is_duplicate(shard.parameter)
                    self.reduced_rows[id(shard.parameter)] = row, getattr(shard.gradient, "_spec", None)

    def record_before_update(self, table: StepTable, updater: Any, is_skipped: bool = False) -> None:
        """Records the weights and the optimizer's state.

        A master may share its storage with the model's weight, and is then valid only during an update. So the model's
        weight is read if the update was skipped.
        """
        wants_weights = table.settings["weights"]
        wants_state = any(table.settings[setting] for setting in STATE_SETTINGS)
        if not wants_weights and not wants_state:
            return
        for stage, name, shard in self.target_shards(table, self.shards_of(updater)):
            if id(shard.parameter) in self.recorded_before_update:
                continue
            self.recorded_before_update.add(id(shard.parameter))
            if wants_weights:
                table.add(RowKey("param_origin", stage, name), shard.parameter if is_skipped else shard.master)
            if "exp_avg" in shard.state:
                record_adam_state(table, stage, name, shard)
            elif shard.state and wants_state:
                table.note_unseen("the state of an optimizer that has not Adam's moments", name)

    def record_weights(self, table: StepTable, models: list[Any]) -> None:
        """Records the weights of a step that has no update."""
        for parameter in (parameter for model in models for parameter in model.parameters()):
            place = self.name_of(parameter)
            if place and table.is_target(*place):
                table.add(RowKey("param_origin", *place), parameter)

    def record_after_update(self, table: StepTable, updater: Any) -> None:
        """The masters are read, because Megatron copies the new weights to the model only later."""
        if table.settings["weights"]:
            for stage, name, shard in self.target_shards(table, self.shards_of(updater)):
                table.add(RowKey("param_updated", stage, name), shard.master)

    def end_step(self, table: StepTable | None) -> None:
        if table:
            self.previous_micro_steps = table.last_micro_steps
        self.unreduced_rows = {}
        self.reduced_rows = {}
        self.parameters_by_master_id = {}
        self.recorded_before_update = set()


def record_adam_state(table: StepTable, stage: int, name: str, shard: Shard) -> None:
    settings = table.settings
    group = shard.group
    first_moment = shard.state["exp_avg"]
    second_moment = shard.state.get("exp_avg_sq")
    if settings["moments"]:
        table.add(RowKey("exp_avg", stage, name), first_moment)
        table.add(RowKey("exp_avg_sq", stage, name), second_moment)
    if settings["direction"]:
        with hidden_from_job():
            gradient = shard.gradient.to_dense() if getattr(shard.gradient, "is_sparse", False) else shard.gradient
        table.add_computed(RowKey("mg_direction", stage, name), [gradient, first_moment], sign_agreement)
    step = shard.state.get("step", group.get("step"))
    if settings["updates"] and step is not None and "betas" in group:
        for kind, eps in [("update", group.get("eps", 0)), ("ratio", 0)]:
            formula = functools.partial(adam_update_histogram, betas=group["betas"], step=step, eps=eps)
            table.add_computed(RowKey(kind, stage, name), [first_moment, second_moment], formula)


def sign_agreement(gradient: Any, moment: Any) -> list[Any]:
    """Returns the share of elements in which the two have the same sign."""
    mean_product = (gradient.sign().flatten() * moment.sign().flatten()).mean(dtype=torch.float32)
    return [(mean_product + 1) / 2]


def adam_update_histogram(first_moment: Any, second_moment: Any, betas: Any, step: Any, eps: float) -> list[Any]:
    # This is one expression, so that each temporary tensor is freed as early as possible.
    return histogram(first_moment / (1 - betas[0] ** step) / ((second_moment / (1 - betas[1] ** step)).sqrt() + eps))
