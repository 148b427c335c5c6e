"""Statistics of tensors. The results stay on their device until those of a whole step are fetched together."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator

from .bridge import require_module
from .table import HISTOGRAM_BINS, OUTSIDE_HISTOGRAM

torch = require_module("torch")
POWER_ITERATIONS = 16


@contextlib.contextmanager
def hidden_from_job() -> Iterator[None]:
    """Hides our operators from autograd, from autocast, and from the job's modes, which may count or replay them."""
    with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def unwrapped(tensor: Any) -> Any:
    """Returns this rank's own part of a DTensor, or the output of a collective that has been waited for."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.elem if type(tensor).__name__ == "AsyncCollectiveTensor" and tensor.completed else tensor


def is_pending(tensor: Any) -> bool:
    """Whether the tensor is the output of a collective that is still running."""
    return type(unwrapped(tensor)).__name__ == "AsyncCollectiveTensor"


def readable(tensor: Any) -> Any:
    """Returns the elements as a dense tensor of real numbers.

    Returns None if reading them might start a collective, or if their storage has been freed.
    """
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
    """Whether the tensor's device is capturing a graph. Our operators must not become a part of one."""
    device_module = getattr(torch, tensor.device.type, None)
    return not tensor.is_cpu and bool(getattr(device_module, "is_current_stream_capturing", bool)())


def are_finite(tensors: list[Any]) -> bool:
    """Whether those of the tensors that can be read have no NaN and no infinity. This waits for the device."""
    with hidden_from_job():
        checked = [
            tensor
            for tensor in map(readable, tensors)
            if tensor is not None and tensor.numel() and not is_capturing(tensor)
        ]
        norms = fetch([summarise(tensor, ["norm"], 0)[0] for tensor in checked])
        return all(map(math.isfinite, norms))


def precise_type(tensor: Any) -> Any:
    """Returns the type in which to compute statistics. An NPU has no doubles."""
    return torch.float64 if tensor.is_cpu or tensor.dtype == torch.float64 else torch.float32


def summarise(tensor: Any, ops: list[str], eps: float) -> list[Any]:
    """Returns a scalar tensor for each statistic in `ops`. An element below `eps` counts as zero."""
    dtype = precise_type(tensor)
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        tensor = tensor.to(dtype)
    formulas = {
        "norm": lambda: torch.linalg.vector_norm(tensor, dtype=dtype),
        "min": lambda: tensor.min(),
        "max": lambda: tensor.max(),
        "mean": lambda: tensor.mean(dtype=dtype),
        "nans": lambda: tensor.isnan().sum(),
        "zeros": lambda: (tensor.abs() < eps).sum().to(dtype) / tensor.numel(),
    }
    return [formulas[op]() for op in ops]


def attention_statistics(query: Any, key: Any, order: str) -> list[Any]:
    """Returns the entropy and the largest weight of a row, as means over the rows.

    Only the first head of the first sample is used, under a causal mask.
    """

    def first_head(tensor: Any) -> Any:
        return (tensor[:, 0, 0] if order == "s,b,h,d" else tensor[0, :, 0]).float()

    query = first_head(query)
    key = first_head(key)
    scores = query @ key.t() / math.sqrt(query.shape[-1])
    weights = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf).softmax(1)
    entropy = -(weights * weights.clamp_min(1e-38).log()).sum(1).mean()
    return [entropy, weights.amax(1).mean()]


def matrix_statistics(weight: Any) -> list[Any]:
    """Returns the stable rank and the largest singular value, by power iteration."""
    weight = weight.float()
    # The start is fixed, so that none of the job's random numbers is drawn.
    vector = torch.arange(1, weight.shape[1] + 1, device=weight.device, dtype=weight.dtype).square().sin()
    for _ in range(POWER_ITERATIONS):
        vector = weight.t() @ (weight @ vector)
        vector = vector / vector.norm().clamp_min(1e-30)
    largest = (weight @ vector).norm()
    return [weight.norm() / largest.clamp_min(1e-30), largest]


def histogram(tensor: Any) -> list[Any]:
    return list(tensor.float().nan_to_num(OUTSIDE_HISTOGRAM).histc(HISTOGRAM_BINS, -1, 1).unbind())


def fetch(scalars: list[Any]) -> list[float]:
    """Turns scalar tensors into numbers, with one transfer from each device."""
    # The indices of the scalars, by device and then by type.
    indices: dict[Any, dict[Any, list[int]]] = {}
    for index, scalar in enumerate(scalars):
        indices.setdefault(scalar.device, {}).setdefault(scalar.dtype, []).append(index)
    numbers = [0.0] * len(scalars)
    for indices_by_type in indices.values():
        groups = list(indices_by_type.values())
        stacks = [torch.stack([scalars[index] for index in group]) for group in groups]
        fetched = torch.cat([stack.to(precise_type(stacks[0])) for stack in stacks]).cpu().tolist()
        for index, number in zip((index for group in groups for index in group), fetched):
            numbers[index] = number
    return numbers
