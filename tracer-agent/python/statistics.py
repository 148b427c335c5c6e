"""Statistics of tensors. They stay on their device until a step's are fetched together."""

from __future__ import annotations

import contextlib
import math
import struct
from typing import Any, Iterator

from .bridge import imported

torch = imported("torch")
BINS = 30
POWER_ITERATIONS = 16


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides our operators from autograd, autocast, and the job's modes, which may count or replay them."""
    with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def local(tensor: Any) -> Any:
    """This rank's own part, if it can be read. Anything else might start a collective, or lie in freed storage."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    if not is_plain or tensor.is_complex() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    return tensor if tensor.numel() and tensor.untyped_storage().size() else None


def precise(tensor: Any) -> Any:
    """An NPU has no doubles."""
    return torch.float64 if tensor.is_cpu or tensor.dtype == torch.float64 else torch.float32


def summarise(tensor: Any, ops: list[str], eps: float) -> list[Any]:
    kind = precise(tensor)
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        tensor = tensor.to(kind)
    formulas = {
        "norm": lambda: torch.linalg.vector_norm(tensor, dtype=kind),
        "min": lambda: tensor.min(),
        "max": lambda: tensor.max(),
        "mean": lambda: tensor.mean(dtype=kind),
        "nans": lambda: tensor.isnan().sum(),
        "zeros": lambda: (tensor.abs() < eps).sum().to(kind) / tensor.numel(),
    }
    return [formulas[name]() for name in ops]


def attention(query: Any, key: Any, order: str) -> list[Any]:
    """The entropy and the largest weight of the mean row, for the first head of the first sample, under a causal mask."""
    query, key = ((it[:, 0, 0] if order == "s,b,h,d" else it[0, :, 0]).float() for it in (query, key))
    scores = query @ key.t() / math.sqrt(query.shape[-1])
    weights = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf).softmax(1)
    return [-(weights * weights.clamp_min(1e-38).log()).sum(1).mean(), weights.amax(1).mean()]


def spectrum(weight: Any) -> list[Any]:
    """The stable rank and the largest singular value. The start is fixed, so no random number is drawn."""
    weight = weight.float()
    vector = torch.arange(1, weight.shape[1] + 1, device=weight.device, dtype=weight.dtype).square().sin()
    for _ in range(POWER_ITERATIONS):
        vector = weight.t() @ (weight @ vector)
        vector = vector / vector.norm().clamp_min(1e-30)
    largest = (weight @ vector).norm()
    return [weight.norm() / largest.clamp_min(1e-30), largest]


def histogram(tensor: Any) -> list[Any]:
    return list(tensor.float().nan_to_num(2.0).histc(BINS, -1, 1).unbind())


def fetch(values: list[Any]) -> str:
    """As doubles, in hexadecimal. There is one transfer from each device."""
    places: dict[Any, dict[Any, list[int]]] = {}
    for place, value in enumerate(values):
        places.setdefault(value.device, {}).setdefault(value.dtype, []).append(place)
    numbers = [0.0] * len(values)
    for by_type in places.values():
        groups = [torch.stack([values[place] for place in group]) for group in by_type.values()]
        fetched = torch.cat([group.to(precise(groups[0])) for group in groups]).cpu().tolist()
        for place, number in zip((place for group in by_type.values() for place in group), fetched):
            numbers[place] = number
    return struct.pack(f"<{len(numbers)}d", *numbers).hex()
