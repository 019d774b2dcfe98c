"""What makes a layer a torch module: tracing by the compiler, and its place in autograd."""

from __future__ import annotations

from moe_ep.core.comm.fault_tolerance import FaultTolerance
from moe_ep.core.custom_op import call_operator, register_layer
from moe_ep.core.torch_support import HAVE_TORCH, Module, torch
from moe_ep.modes.balancing import Balancing
from moe_ep.tensors import MoEEpTensors, Tensor

if HAVE_TORCH:
    _is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled


def needs_operator(t: MoEEpTensors) -> bool:
    """Whether torch must see the call. Otherwise it skips the dispatcher, which is slow."""
    if not HAVE_TORCH or not isinstance(t, MoEEpTensors):
        return False
    if _is_compiling():
        return True
    return _is_grad_enabled() and (
        getattr(t.hidden_states, "requires_grad", False)
        or getattr(t.topk_weights, "requires_grad", False)
    )


class LayerBase(Module, FaultTolerance, Balancing):
    """A subclass implements `_forward`, `_masking` and `_held_experts`, and sets `_hidden_size`."""

    _hidden_size: int

    def __init__(self) -> None:
        super().__init__()
        self._number = register_layer(self)

    def forward(self, t: MoEEpTensors) -> Tensor:
        """The experts' weighted sum for each token, as a new [T, H] tensor. Collective."""
        if needs_operator(t):
            return call_operator(self._number, t, self._hidden_size)
        return self._forward(t)

    def _forward(self, t: MoEEpTensors) -> Tensor:
        raise NotImplementedError
