"""The layer's arithmetic in float64 PyTorch, and the accuracy that a layer is held to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import silu

if TYPE_CHECKING:
    from moe_ep.weights import MoEWeightPack

__all__ = ["ERROR_BOUNDS", "Accuracy", "compare", "reference_forward"]

ERROR_BOUNDS = {"bf16": 1e-2, "fp8": 7e-2}
"""Relative L2 error by activation format. Any one token may have twice as much."""

_BLOCK = 128


def _dequantize(codes: torch.Tensor, scale: torch.Tensor | None, parts: int) -> torch.Tensor:
    """One expert's matrix. Its rows are `parts` stacked matrices, which may be blocked apart."""
    values = codes.double()
    if scale is None:
        return values
    rows, columns = values.shape
    # Where both ways of blocking give as many rows of scales, a pack's parts are blocked apart.
    if scale.shape[0] != parts * math.ceil(rows / parts / _BLOCK):
        parts = 1
    part_rows = rows // parts
    row = torch.arange(rows, device=values.device)
    block = row // part_rows * (scale.shape[0] // parts) + row % part_rows // _BLOCK
    return values.mul_(scale.double().repeat_interleave(_BLOCK, dim=1)[:, :columns][block])


def reference_forward(
    weights: MoEWeightPack,
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    first_expert: int = 0,
    clamp: float | None = None,
) -> torch.Tensor:
    """What the experts of `weights` add to each token, as float64 `[T, H]` on the tokens' device.

    The pack holds the experts from `first_expert` on, with gate rows before up rows. Slots with
    any other id add nothing, so the results of all ranks' packs sum to the layer's output. One
    expert is dequantised at a time.
    """
    x = hidden_states.double()
    y = torch.zeros_like(x)
    local_ids = topk_ids.long() - first_expert
    for expert in local_ids.unique().tolist():
        if not 0 <= expert < weights.w13.shape[0]:
            continue
        tokens, slots = (local_ids == expert).nonzero(as_tuple=True)
        w13_scale = None if weights.w13_scale is None else weights.w13_scale[expert]
        w2_scale = None if weights.w2_scale is None else weights.w2_scale[expert]
        gate, up = (x[tokens] @ _dequantize(weights.w13[expert], w13_scale, 2).T).chunk(2, dim=1)
        if clamp is not None:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        rows = (silu(gate) * up) @ _dequantize(weights.w2[expert], w2_scale, 1).T
        y.index_add_(0, tokens, rows * topk_weights[tokens, slots].double()[:, None])
    return y


@dataclass(frozen=True)
class Accuracy:
    """Relative L2 errors: of a whole output and of its worst token. NaN fails every bound."""

    overall: float
    worst_token: float

    def meets(self, bound: float) -> bool:
        """Whether the output is within `bound`, and every token within twice that."""
        return self.overall <= bound and self.worst_token <= 2 * bound


def compare(output: torch.Tensor, expected: torch.Tensor) -> Accuracy:
    """The error of `output`. A token that should be zero must be exactly zero."""
    if expected.numel() == 0:
        return Accuracy(0.0, 0.0)
    error = (output.double() - expected).norm(dim=1)
    size = expected.norm(dim=1)
    tiny = torch.finfo(torch.float64).tiny
    return Accuracy(
        float(error.norm() / size.norm().clamp_min(tiny)),
        float((error / size.clamp_min(tiny)).max()),
    )
