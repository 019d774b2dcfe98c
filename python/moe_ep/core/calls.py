"""What layers and fleets do around a call to the core: devices, streams, deadlines and copies."""

from __future__ import annotations

from contextlib import nullcontext
from numbers import Real
from typing import Any

from moe_ep import _core
from moe_ep.config import BootstrapConfig, FleetParams
from moe_ep.core.torch_support import HAVE_TORCH, TorchTensor, current_stream, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.options import TIMEOUT_S
from moe_ep.tensors import MoEEpTensors, Tensor
from moe_ep.weights import MoEWeightPack

TOKEN_ALIGNMENT = 16
MAX_TOP_K = 32

# Processes reach construction seconds apart, so a deadline meant for kernels is too short there.
_MIN_RENDEZVOUS_TIMEOUT_S = 10.0
_MAX_RENDEZVOUS_TIMEOUT_S = 86400.0
# Ranks load their weights at their own pace, so only a shortened `timeout_s` shortens this.
_USUAL_RENDEZVOUS_TIMEOUT_S = 300.0


def rendezvous_timeout(timeout_s: object) -> float:
    """The deadline of construction. Takes any value: a rank with a bad one must tell its peers."""
    if isinstance(timeout_s, Real) and float(timeout_s) >= TIMEOUT_S:
        return min(max(float(timeout_s), _USUAL_RENDEZVOUS_TIMEOUT_S), _MAX_RENDEZVOUS_TIMEOUT_S)
    if isinstance(timeout_s, Real) and float(timeout_s) > _MIN_RENDEZVOUS_TIMEOUT_S:
        return float(timeout_s)
    return _MIN_RENDEZVOUS_TIMEOUT_S


def require_gpu(device: int) -> None:
    """Refuses an index that torch has no stream for. Without torch, the core refuses it."""
    if HAVE_TORCH and device >= (count := torch.cuda.device_count()):
        raise MoEEpConfigError(f"device is {device}; pass a GPU's index below {count}.")


def choose_gpu(bootstrap: BootstrapConfig, weights: MoEWeightPack) -> int | None:
    """The GPU that a layer of these weights runs on; None for the CPU."""
    source = _core.gpu_of(weights)
    if source is None or bootstrap.device is None or bootstrap.device == source:
        return source
    if HAVE_TORCH:
        require_gpu(bootstrap.device)
        torch.cuda.current_stream(source).synchronize()  # The core reads them on another stream.
    return int(bootstrap.device)


def dense(tensor: Tensor, alignment: int = 1) -> Tensor:
    """The tensor, or a copy without gaps. The core refuses what is no strided tensor."""
    if not isinstance(tensor, TorchTensor) or tensor.layout is not torch.strided:
        return tensor
    tensor = tensor.contiguous()
    return tensor.clone() if alignment > 1 and tensor.data_ptr() % alignment else tensor


def refuse_oversize(t: MoEEpTensors, params: FleetParams) -> None:
    """Refuses a view that is too large for the layer, which `dense` would first copy."""
    tokens, hidden = params.max_tokens_per_rank, params.token_hidden_size
    widths = ("hidden_states", hidden), ("topk_ids", MAX_TOP_K), ("topk_weights", MAX_TOP_K)
    for name, width in widths:
        x = getattr(t, name)
        if isinstance(x, TorchTensor) and x.numel() > tokens * width and not x.is_contiguous():
            raise MoEEpConfigError(
                f"{name} has shape {list(x.shape)}, but max_tokens_per_rank is {tokens}, and a "
                f"token has at most {width} values there; split the batch, or correct the shape."
            )


def own_stream(bootstrap: BootstrapConfig) -> int:
    """The stream of all this rank's launches; 0 where they follow torch's current stream."""
    if not HAVE_TORCH and isinstance(bootstrap.tcp_store, _core.Bootstrap):
        return int(bootstrap.stream) or bootstrap.tcp_store.stream  # The one from run_ranks.
    return int(bootstrap.stream)


def on_stream(stream: int, gpu: int | None) -> Any:
    """A context in which torch allocates and copies on `stream`; 0 is its current one.

    `stream` first waits for the current one, which may still be writing the inputs.
    """
    if gpu is None or not HAVE_TORCH or stream in (0, current_stream(gpu)):
        return nullcontext()
    own = torch.cuda.ExternalStream(stream, gpu)
    with torch.cuda.stream(own):
        is_captured = torch.cuda.is_current_stream_capturing()
    if not is_captured:  # A capture cannot wait for work outside it.
        own.wait_stream(torch.cuda.current_stream(gpu))
    return torch.cuda.stream(own)


def await_current_stream(gpu: int | None) -> None:
    """For tensors that torch made there, and that the core will use on another stream."""
    if gpu is not None:
        _core.synchronize(gpu, current_stream(gpu))


def refuse_capture(action: str, gpu: int | None) -> None:
    """Refuses an `action` that allocates or waits while torch captures a CUDA graph."""
    if gpu is not None and HAVE_TORCH and torch.cuda.is_current_stream_capturing():
        raise MoEEpConfigError(
            f"{action} cannot be captured in a CUDA graph. Build the layer and call warmup() "
            "before the capture, and capture only forward."
        )
