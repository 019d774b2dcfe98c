"""What the package takes from torch, which is optional."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from moe_ep.errors import MoEEpNotBuiltError

HAVE_TORCH = find_spec("torch") is not None

torch: Any = import_module("torch") if HAVE_TORCH else None

TorchTensor: Any = torch.Tensor if HAVE_TORCH else ()
"""For `isinstance`."""

# torch.cuda.current_stream() builds a Stream object, which takes microseconds.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) if HAVE_TORCH else None

if TYPE_CHECKING or HAVE_TORCH:
    from torch.nn import Module as Module
else:

    class Module:
        """Makes a layer callable where there is no `torch.nn.Module`."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.forward(*args, **kwargs)


def require_torch(user: str) -> None:
    """Refuses the work of `user` where torch is missing."""
    if not HAVE_TORCH:
        raise MoEEpNotBuiltError(f"{user} needs torch, which is missing; run `pip install torch`.")


def current_stream(gpu: int | None) -> int:
    """torch's current `cudaStream_t` on that GPU; 0 on the CPU, and without torch's CUDA."""
    if gpu is None or _raw_stream is None:
        return 0
    stream: int = _raw_stream(gpu)
    return stream


def device_name(gpu: int | None) -> str:
    """As torch prints it."""
    return "cpu" if gpu is None else f"cuda:{gpu}"


def has_process_group() -> bool:
    """Whether torch's default process group exists."""
    return HAVE_TORCH and torch.distributed.is_available() and torch.distributed.is_initialized()
