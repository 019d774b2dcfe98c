"""Batches that the built-in kernels do not read as they are: fp16 tokens, 16-bit routing weights,
and rows that need padding. Torch converts them, in launches of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from moe_ep.config import FleetParams
from moe_ep.core.calls import refuse_oversize
from moe_ep.core.torch_support import HAVE_TORCH, TorchTensor, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import MoEEpTensors, Tensor

_WIDTH_MULTIPLE = 32


@dataclass(frozen=True)
class Conversion:
    """For one layer's calls."""

    params: FleetParams
    padding: int

    @classmethod
    def of(cls, params: FleetParams) -> Conversion | None:
        """None without torch."""
        return cls(params, -int(params.token_hidden_size) % _WIDTH_MULTIPLE) if HAVE_TORCH else None

    def is_needed(self, t: MoEEpTensors) -> bool:
        """The core refuses whatever else it does not read."""
        x = t.hidden_states
        return isinstance(x, TorchTensor) and (
            x.dtype is torch.float16 or self.padding > 0 or _is_narrow(t.topk_weights)
        )

    def run(self, launch: Callable[[MoEEpTensors], Tensor], t: MoEEpTensors) -> Tensor:
        """The result has the tokens' dtype and width."""
        refuse_oversize(t, self.params)
        x, hidden, weights = t.hidden_states, int(self.params.token_hidden_size), t.topk_weights
        if x.dim() != 2 or x.shape[1] != hidden:
            raise MoEEpConfigError(
                f"hidden_states has shape {list(x.shape)}, but token_hidden_size is {hidden}. Pass "
                f"a tensor of shape [tokens, {hidden}]."
            )
        rows = x.bfloat16() if x.dtype is torch.float16 else x
        if self.padding:
            rows = torch.nn.functional.pad(rows, (0, self.padding))
        weights = weights.float() if _is_narrow(weights) else weights
        y = launch(replace(t, hidden_states=rows, topk_weights=weights))
        return y[:, :hidden].to(x.dtype).contiguous()


def _is_narrow(weights: Tensor) -> bool:
    dtype = getattr(weights, "dtype", None)
    return dtype is torch.bfloat16 or dtype is torch.float16
