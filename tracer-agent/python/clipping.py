"""torch's clipping of gradients, which changes them in place before the optimizer sees them."""

from __future__ import annotations

from types import GeneratorType
from typing import Any, Callable

from .bridge import Part, imported
from .patches import aliases, loaded, methods, observe, wrap

BY_NORM = "clip_grad_norm_"


def watch_clipping(part: Part, before: Callable[[list[Any]], None], after: Callable[[float, Any], None]) -> None:
    """`before` gets the parameters. `after` gets the order of the norm that the job computed, and that norm."""
    torch, on_before = imported("torch"), part.hook(before)

    def around(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        given = arguments[0] if arguments else keywords.get("parameters")
        if isinstance(given, (GeneratorType, filter, map)):
            # It can be read only once, and torch would make a list of it too.
            given = list(given)
            if arguments:
                arguments = (given, *arguments[1:])
            else:
                keywords = {**keywords, "parameters": given}
        if isinstance(given, (list, tuple, torch.Tensor)):
            on_before([given] if isinstance(given, torch.Tensor) else given)
        return function(*arguments, **keywords)

    def order_of(arguments: Any, keywords: Any) -> float:
        return float(arguments[2] if len(arguments) > 2 else keywords.get("norm_type", 2))

    def enter_fsdp(arguments: Any, keywords: Any) -> float:
        before(list(arguments[0].parameters()))
        return order_of(arguments, keywords)

    found = aliases(imported("torch.nn.utils.clip_grad"), [BY_NORM, "clip_grad_value_", "_clip_grads_with_norm_"])
    for name, owners in found.items():
        wrap(part, owners, around)
        if name == BY_NORM:
            observe(part, owners, order_of, after)
    fsdp = loaded("torch.distributed.fsdp", "FullyShardedDataParallel")
    for owners in methods(fsdp, BY_NORM) if fsdp else []:
        observe(part, owners, enter_fsdp, after)
