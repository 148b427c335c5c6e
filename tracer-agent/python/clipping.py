"""Observes torch's clipping of gradients, which changes them in place before the optimizer sees them."""

from __future__ import annotations

from types import GeneratorType
from typing import Any, Callable

from .bridge import Part, require_module
from .patches import alias_owners, find_global, method_owners, observe, wrap

CLIP_BY_NORM = "clip_grad_norm_"
CLIPPING_FUNCTIONS = [CLIP_BY_NORM, "clip_grad_value_", "_clip_grads_with_norm_"]


def norm_type_of(arguments: Any, keywords: Any) -> float:
    """Returns the `norm_type` of a call of `clip_grad_norm_`, be it torch's function or FSDP's method."""
    return float(arguments[2] if len(arguments) > 2 else keywords.get("norm_type", 2))


def observe_clipping(part: Part, before: Callable[[list[Any]], None], after: Callable[[float, Any], None]) -> None:
    """`before` gets the parameters. `after` gets the type of the norm that the job computed, and that norm."""
    torch = require_module("torch")
    before_hook = part.hook(before)

    def around(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        parameters = arguments[0] if arguments else keywords.get("parameters")
        if isinstance(parameters, (GeneratorType, filter, map)):
            # An iterator can be read only once, and torch would make a list of it too.
            parameters = list(parameters)
            if arguments:
                arguments = (parameters, *arguments[1:])
            else:
                keywords = {**keywords, "parameters": parameters}
        if isinstance(parameters, (list, tuple, torch.Tensor)):
            before_hook([parameters] if isinstance(parameters, torch.Tensor) else parameters)
        return function(*arguments, **keywords)

    def enter_fsdp(arguments: Any, keywords: Any) -> float:
        model = arguments[0]
        before(list(model.parameters()))
        return norm_type_of(arguments, keywords)

    for name, owners in alias_owners(require_module("torch.nn.utils.clip_grad"), CLIPPING_FUNCTIONS).items():
        wrap(part, owners, around)
        if name == CLIP_BY_NORM:
            observe(part, owners, norm_type_of, after)
    fsdp = find_global("torch.distributed.fsdp", "FullyShardedDataParallel")
    if fsdp:
        for owners in method_owners(fsdp, CLIP_BY_NORM):
            observe(part, owners, enter_fsdp, after)
