"""Tensors of NumPy, CuPy, JAX and any other library that speaks DLPack."""

from __future__ import annotations

import operator
import reprlib
import sys
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from moe_ep import _core
from moe_ep.config import FleetParams
from moe_ep.core.calls import refuse_oversize
from moe_ep.core.torch_support import HAVE_TORCH, TorchTensor, current_stream, device_name, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import MoEEpTensors, Tensor

_DLPACK_DEFAULT_STREAM = 1


def empty_matrix(dtype: str, rows: int, columns: int, gpu: int | None) -> Tensor:
    """A torch tensor; without torch, an array that offers nothing but DLPack."""
    if not HAVE_TORCH:
        return _core.empty_matrix(dtype, rows, columns, gpu)
    return torch.empty(rows, columns, dtype=getattr(torch, dtype), device=device_name(gpu))


def empty_batch(hidden_size: int, top_k: int, gpu: int | None) -> MoEEpTensors:
    """A batch of no tokens."""
    return MoEEpTensors(
        empty_matrix("bfloat16", 0, hidden_size, gpu),
        empty_matrix("int32", 0, top_k, gpu),
        empty_matrix("float32", 0, top_k, gpu),
    )


def integer_tensor(values: list[Any], dtype: str, gpu: int | None = None) -> Tensor:
    """A torch tensor; without torch, the list itself."""
    if not HAVE_TORCH:
        return values
    return torch.tensor(values, dtype=getattr(torch, dtype), device=device_name(gpu))


def integers_of(given: Any, field: str, dimensions: tuple[int, ...]) -> list[Any]:
    """A tensor's or a sequence's 64-bit integers, as a list or as a list of equally long lists."""

    def row(values: Any) -> list[int]:
        return list(array("q", map(operator.index, values)))

    values = given.tolist() if hasattr(given, "tolist") else given
    if 1 in dimensions:
        with suppress(TypeError, OverflowError):
            return row(values)
    if 2 in dimensions:
        with suppress(TypeError, OverflowError):
            rows = list(map(row, values))
            if len(set(map(len, rows))) == 1:
                return rows
    shapes = " or ".join(("a vector", "a matrix")[count - 1] for count in dimensions)
    raise MoEEpConfigError(f"{field} is {reprlib.repr(values)}; pass {shapes} of integers.")


def empty_output(x: Tensor, hidden_size: int) -> Tensor:
    """bf16 rows for the tokens `x`, on their device and, if it can allocate, from their library."""
    shape, gpu = _core.shape_and_gpu(x, "hidden_states")
    rows = shape[0] if shape else 0
    if hasattr(x, "__array_namespace__"):
        library = x.__array_namespace__()
    else:
        library = sys.modules.get(type(x).__module__.partition(".")[0])
    # These libraries take bf16 from ml_dtypes. Without it `x` is bad, and the core says so.
    if library is None or library is torch or not _allocates_bf16(library):
        return empty_matrix("bfloat16", rows, hidden_size, gpu)
    if library.__name__ == "cupy":  # Its arrays are made on the current device.
        with x.device:
            return library.empty((rows, hidden_size), dtype="bfloat16")
    place = {"device": x.device} if hasattr(x, "device") else {}
    return library.empty((rows, hidden_size), dtype="bfloat16", **place)


def new_output(t: MoEEpTensors, params: FleetParams) -> Tensor:
    """`empty_output` for a batch of torch tensors, and quicker for the usual one."""
    x = t.hidden_states
    if x.dtype is torch.bfloat16 and x.layout is torch.strided and x.is_contiguous():
        return torch.empty_like(x)
    refuse_oversize(t, params)
    return empty_output(x, int(params.token_hidden_size))


def launch_and_wait(
    launch: Callable[[MoEEpTensors, Tensor], Tensor], t: MoEEpTensors, hidden_size: int, stream: int
) -> Tensor:
    """Calls `launch(t, output)`, and waits for it: the tokens' library cannot know of it."""
    y, t = empty_output(t.hidden_states, hidden_size), without_gaps(t)
    gpu = _core.shape_and_gpu(y, "output")[1]
    if gpu is None:
        return launch(t, y)
    stream = stream or current_stream(gpu)
    order_stream_after(stream, t, y)
    y = launch(t, y)
    _core.synchronize(gpu, stream)
    return y


def without_gaps(t: MoEEpTensors) -> MoEEpTensors:
    """The batch, with copies of its strided NumPy and CuPy arrays."""
    copies = {
        name: tensor.copy()
        for name, tensor in _tensors_of(t).items()
        if not getattr(getattr(tensor, "flags", None), "c_contiguous", True)
    }
    return replace(t, **copies)


def order_stream_after(stream: int, t: MoEEpTensors, output: Tensor) -> None:
    """Makes `stream` wait for what the tensors' libraries have queued for them."""
    for tensor in (*_tensors_of(t).values(), output):
        if hasattr(tensor, "__dlpack__") and not isinstance(tensor, TorchTensor):
            _exportable(tensor).__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM)


def _allocates_bf16(library: Any) -> bool:
    return hasattr(library, "empty") and "ml_dtypes" in sys.modules


def _exportable(tensor: Tensor) -> Tensor:
    """CuPy exports only some of the narrow floats."""
    return tensor.view("uint8") if type(tensor).__module__.startswith("cupy") else tensor


def _tensors_of(t: MoEEpTensors) -> dict[str, Any]:
    named = {field.name: getattr(t, field.name) for field in fields(t)}
    return {name: tensor for name, tensor in named.items() if tensor is not None}
