"""What MindSpore's optimizers hold: those of `mindspore.nn`, of `mindspore.mint` and of `mindspore.experimental`."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .mindspore_table import histogram, is_tensor, mindspore
from .patches import find_global
from .table import STATE_SETTINGS, Row, RowKey, StepTable

# The names under which an optimizer may have Adam's first and second moments.
MOMENT_NAMES = [("moment1", "moment2"), ("moments1", "moments2"), ("exp_avg", "exp_avg_sq")]
COUNT_NAMES = ["global_step", "state_step"]


def optimizer_classes() -> tuple[type, ...]:
    newer_class = find_global("mindspore.experimental.optim.optimizer", "Optimizer")
    return (mindspore.nn.Optimizer, newer_class) if newer_class else (mindspore.nn.Optimizer,)


def update_count(optimizer: Any) -> int | None:
    """Returns how many updates the optimizer has made, if it counts them. This waits for the device."""
    counts: list[Any] = [getattr(optimizer, name, None) for name in COUNT_NAMES]
    return next((int(count.asnumpy().item()) for count in counts if is_tensor(count) and count.size == 1), None)


def learning_rate(optimizer: Any) -> Any:
    """Returns that of the first group of parameters. A schedule of `mindspore.nn` is computed inside the update."""
    if isinstance(optimizer, mindspore.nn.Optimizer):
        rate = None if optimizer.dynamic_lr else optimizer.learning_rate
        rate = rate[0] if isinstance(rate, tuple) else rate
    else:
        rate = optimizer.param_groups[0].get("lr")
    return rate if isinstance(rate, float) or (is_tensor(rate) and rate.size == 1) else None  # type: ignore[union-attr]


def loss_scale(optimizer: Any) -> float | None:
    """Returns the scale by which the optimizer divides its gradients, if it does."""
    return 1 / float(optimizer.reciprocal_scale) if getattr(optimizer, "need_scale", False) else None


def moments_of(optimizer: Any) -> list[tuple[Any, Any]]:
    """Returns both moments for each parameter, or nothing if the optimizer has none."""
    for first_name, second_name in MOMENT_NAMES:
        first_moments = getattr(optimizer, first_name, ())
        second_moments = getattr(optimizer, second_name, ())
        if len(first_moments) == len(second_moments) == len(optimizer.parameters):
            return list(zip(first_moments, second_moments))
    return []


def adam_constants(optimizer: Any) -> tuple[float, float, float] | None:
    """Returns both betas, and epsilon."""
    group = getattr(optimizer, "param_groups", [{}])[0]
    constants = [*group.get("betas", []), group.get("eps")]
    if not group:
        constants = [getattr(optimizer, name, None) for name in ("beta1", "beta2", "eps")]
    if len(constants) != 3 or any(constant is None for constant in constants):
        return None
    first_beta, second_beta, eps = (float(value.item() if hasattr(value, "item") else value) for value in constants)
    return first_beta, second_beta, eps


def sign_agreement(gradient: Any, moment: Any) -> list[Any]:
    """Returns the share of elements in which the two have the same sign."""
    signs = gradient.sign().astype(mindspore.float32) * moment.sign().astype(mindspore.float32)
    return [(signs.mean() + 1) / 2]


def update_histogram(first_moment: Any, second_moment: Any, corrections: list[float], eps: float) -> list[Any]:
    size = (second_moment.astype(mindspore.float32) / corrections[1]).sqrt() + eps
    return histogram(first_moment.astype(mindspore.float32) / corrections[0] / size)


class Update:
    """One call of an optimizer, in a sampled step."""

    def __init__(self, table: StepTable, optimizer: Any, name_of: Callable[[Any], tuple[int, str]]) -> None:
        self.table = table
        self.optimizer = optimizer
        named = [(index, *name_of(parameter)) for index, parameter in enumerate(optimizer.parameters)]
        # The index, the stage and the name of each parameter that the user wants.
        self.targets = [(index, stage, name) for index, stage, name in named if table.is_target(stage, name)]

    def record_gradients(self, gradients: Any) -> list[Row]:
        rows = [self.table.add(RowKey("grad_reduced", stage, name), gradients[at]) for at, stage, name in self.targets]
        for row in filter(None, rows):
            row.is_scaled = True
        return list(filter(None, rows))

    def record_weights(self, kind: str) -> None:
        if self.table.settings["weights"]:
            for index, stage, name in self.targets:
                self.table.add(RowKey(kind, stage, name), self.optimizer.parameters[index])

    def record_state(self, gradients: Any) -> None:
        table = self.table
        settings = table.settings
        if not any(settings[setting] for setting in STATE_SETTINGS):
            return
        moments = moments_of(self.optimizer)
        formulas = self.histogram_formulas() if settings["updates"] else {}
        for index, stage, name in self.targets:
            if not moments:
                table.note_unseen("the state of an optimizer that has not Adam's moments", name)
                continue
            first_moment, second_moment = moments[index]
            if settings["moments"]:
                table.add(RowKey("exp_avg", stage, name), first_moment)
                table.add(RowKey("exp_avg_sq", stage, name), second_moment)
            if settings["direction"]:
                table.add_computed(
                    RowKey("mg_direction", stage, name), [gradients[index], first_moment], sign_agreement
                )
            for kind, formula in formulas.items():
                table.add_computed(RowKey(kind, stage, name), [first_moment, second_moment], formula)

    def histogram_formulas(self) -> dict[str, Callable[..., Any]]:
        """Returns the formula for each kind of row. There are none before the first update."""
        constants = adam_constants(self.optimizer)
        updates = update_count(self.optimizer)
        if not constants or not updates:
            return {}
        *betas, eps = constants
        formula = functools.partial(update_histogram, corrections=[1 - beta**updates for beta in betas])
        return {"update": functools.partial(formula, eps=eps), "ratio": functools.partial(formula, eps=0.0)}
