"""Statistics of tensors. They stay on their device until a step's are fetched together."""

from __future__ import annotations

import contextlib
import math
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


def unwrapped(tensor: Any) -> Any:
    """This rank's own part of a DTensor, and the output of a collective that has been waited for."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.elem if type(tensor).__name__ == "AsyncCollectiveTensor" and tensor.completed else tensor


def is_awaited(tensor: Any) -> bool:
    """It is the output of a collective that is still under way."""
    return type(unwrapped(tensor)).__name__ == "AsyncCollectiveTensor"


def elements(tensor: Any) -> Any:
    """As a dense, real tensor. None if reading them might start a collective, or they lie in freed storage."""
    tensor = unwrapped(tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_meta:
        return None
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.numel() and not tensor.untyped_storage().size():
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_capturing(tensor: Any) -> bool:
    """Our operators must not become a part of a graph."""
    device = getattr(torch, tensor.device.type, None)
    return not tensor.is_cpu and bool(getattr(device, "is_current_stream_capturing", bool)())


def are_finite(tensors: list[Any]) -> bool:
    """It waits for the device."""
    with unseen():
        own = [it for it in map(elements, tensors) if it is not None and it.numel() and not is_capturing(it)]
        return all(map(math.isfinite, fetch([summarise(it, ["norm"], 0)[0] for it in own])))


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


def fetch(values: list[Any]) -> list[float]:
    """There is one transfer from each device."""
    places: dict[Any, dict[Any, list[int]]] = {}
    for place, value in enumerate(values):
        places.setdefault(value.device, {}).setdefault(value.dtype, []).append(place)
    numbers = [0.0] * len(values)
    for by_type in places.values():
        groups = [torch.stack([values[place] for place in group]) for group in by_type.values()]
        fetched = torch.cat([group.to(precise(groups[0])) for group in groups]).cpu().tolist()
        for place, number in zip((place for group in by_type.values() for place in group), fetched):
            numbers[place] = number
    return numbers
