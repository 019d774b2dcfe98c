"""Batches that the built-in kernels do not read as they are: fp16 tokens, 16-bit routing weights,
rows that need padding, and routing without the shared expert. Torch converts them, in launches of
its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from moe_ep.config import FleetParams
from moe_ep.core.calls import refuse_oversize
from moe_ep.core.torch_support import HAVE_TORCH, TorchTensor, require_torch, torch
from moe_ep.errors import MoEEpConfigError
from moe_ep.tensors import MoEEpTensors, Tensor

WIDTH_MULTIPLE = 32


@dataclass(frozen=True)
class Conversion:
    """For one layer's calls."""

    params: FleetParams
    padding: int
    top_k: int
    shared_slots: int

    @classmethod
    def of(cls, params: FleetParams, top_k: int = 0, shared_slots: int = 0) -> Conversion | None:
        """None without torch."""
        if padding := -int(params.token_hidden_size) % WIDTH_MULTIPLE:
            require_torch(f"A token_hidden_size that is no multiple of {WIDTH_MULTIPLE}")
        return cls(params, padding, top_k, shared_slots) if HAVE_TORCH else None

    def is_needed(self, t: MoEEpTensors) -> bool:
        """The core refuses whatever else it does not read."""
        if self.padding or (self.shared_slots and self._lacks_shared_routes(t)):
            return True
        x = t.hidden_states
        return isinstance(x, TorchTensor) and (
            x.dtype is torch.float16 or _is_narrow(t.topk_weights)
        )

    def run(self, launch: Callable[[MoEEpTensors], Tensor], t: MoEEpTensors) -> Tensor:
        """The result has the tokens' dtype and width."""
        refuse_oversize(t, self.params)
        x, hidden, weights = t.hidden_states, int(self.params.token_hidden_size), t.topk_weights
        _require_tensor("hidden_states", x)
        if x.dim() != 2 or x.shape[1] != hidden:
            raise MoEEpConfigError(
                f"hidden_states has shape {list(x.shape)}, but token_hidden_size is {hidden}. Pass "
                f"a tensor of shape [tokens, {hidden}]."
            )
        rows = x.bfloat16() if x.dtype is torch.float16 else x
        if self.padding:
            rows = torch.nn.functional.pad(rows, (0, self.padding))
        weights = weights.float() if _is_narrow(weights) else weights
        ids = t.topk_ids
        if self.shared_slots and self._lacks_shared_routes(t):
            _require_tensor("topk_ids", ids)
            _require_tensor("topk_weights", weights)
            if ids.shape[1:] != (self.top_k,) or weights.shape != ids.shape:
                raise MoEEpConfigError(
                    f"topk_ids has shape {list(ids.shape)} and topk_weights {list(weights.shape)}, "
                    f"but top_k is {self.top_k}. Give both that many columns, or "
                    f"{self.shared_slots} more for the routes to the shared expert."
                )
            first = int(self.params.num_experts)
            end = first + self.shared_slots
            # An id past the routed experts stays out of range, and is not taken for a piece.
            ids = torch.where(ids < first, ids, ids.clamp(min=end))
            pieces = torch.arange(first, end, dtype=ids.dtype, device=ids.device)
            ids = torch.cat([ids, pieces.expand(len(ids), -1)], dim=1)
            weights = torch.nn.functional.pad(weights, (0, self.shared_slots), value=1)
        y = launch(replace(t, hidden_states=rows, topk_ids=ids, topk_weights=weights))
        return y[:, :hidden].to(x.dtype).contiguous()

    def _lacks_shared_routes(self, t: MoEEpTensors) -> bool:
        return tuple(getattr(t.topk_ids, "shape", ()))[1:] != (self.top_k + self.shared_slots,)


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, TorchTensor):
        raise MoEEpConfigError(
            f"{name} is a {type(value).__name__}, but torch has to pad this layer's tokens or add "
            "the routes to its shared expert; pass a torch tensor."
        )


def _is_narrow(weights: Tensor) -> bool:
    dtype = getattr(weights, "dtype", None)
    return dtype is torch.bfloat16 or dtype is torch.float16
